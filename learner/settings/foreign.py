"""Other trainers' names, for the hints on unknown keys and for `cohort import`.

verl's are given by as much of their end as tells them apart.
"""

from collections.abc import Collection, Iterable

from rewards.errors import InputError, suggestion

_BATCH = (
    "set prompts_per_iteration, which counts prompts over all learners: per_device_train_batch_size"
    " * devices * steps_per_generation (by default gradient_accumulation_steps) / num_generations."
    " Memory is bounded by max_tokens_per_microbatch instead"
)
_STEPS = (
    "use minibatch_size, the completions in one optimizer step: per_device_train_batch_size * "
    "devices * gradient_accumulation_steps"
)


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: value for names, value in table.items() for name in names.split()}


# Our key for the same value.
RENAMED = _by_name(
    {
        "model model_name model_name_or_path model.path": "model_id",
        "teacher_model teacher_model_name_or_path": "teacher_model_id",
        "custom_chat_template": "chat_template",
        "r lora_r max_lora_rank": "lora_rank",
        "target_modules": "lora_target_modules",
        "learning_rate optim.lr": "lr",
        "max_grad_norm clip_grad": "grad_clip",
        "ppo_epochs": "num_epochs",
        "entropy_coeff": "entropy_coef",
        "rollout.n": "num_generations",
        "max_response_length max_new_tokens": "max_completion_length",
        "train_batch_size": "prompts_per_iteration",
        "total_training_steps": "iterations",
        "val_before_train": "eval_on_start",
        "val_kwargs.n": "num_generations_eval",
        "random_state": "seed",
        "default_local_dir": "output_dir",
        "max_actor_ckpt_to_keep": "save_total_limit",
        "use_gradient_checkpointing": "gradient_checkpointing",
        "vllm_importance_sampling_correction": "sampler_correction",
        "vllm_importance_sampling_mode": "sampler_correction_mode",
        "vllm_importance_sampling_cap vllm_importance_sampling_clip_max rollout_is_threshold": (
            "sampler_correction_cap"
        ),
    }
)

# What to do here, where the value has to change too.
CONVERTED = _by_name(
    {
        "train_dataset dataset_name dataset_config dataset_train_split train_files": "use dataset",
        "dataset_test_split val_files": "use eval_dataset",
        "datasets": "use mixture, or give dataset a list of files",
        "prompt_key": "use dataset: {source: ..., columns: {prompt: ...}}",
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size": _BATCH,
        "steps_per_generation": _STEPS,
        "ppo_mini_batch_size": "use minibatch_size: ppo_mini_batch_size * num_generations",
        "num_iterations": (
            "use num_epochs for passes over one batch; `iterations` is the run's length"
        ),
        "max_steps": "use iterations: max_steps / the optimizer steps in an iteration (usually 1)",
        "num_train_epochs total_epochs": "use iterations: epochs * rows / prompts_per_iteration",
        "save_steps save_strategy save_freq": "use checkpoint_interval, in iterations",
        "eval_steps eval_strategy test_freq": "use evaluation_interval, in iterations",
        "load_best_model_at_end": "use metric_for_best_model",
        "warmup_ratio lr_warmup_steps_ratio": (
            "use warmup_steps: the ratio * the run's optimizer steps"
        ),
        "lr_warmup_steps": "use warmup_steps, which counts optimizer steps",
        "warmup_style": "use lr_scheduler_type",
        "betas": "use adam_beta1 and adam_beta2",
        "use_kl_loss kl_loss_coef kl_coef": "use beta, for a KL term in the loss",
        "clip_ratio clip_ratio_low clip_ratio_high": "use epsilon and epsilon_high",
        "loss_agg_mode loss_mode": "use loss_type",
        "adv_estimator": "use advantage_fn for any but GRPO's",
        "norm_adv_by_std_in_grpo": "use scale_rewards: group or none",
        "rollout_is": "use sampler_correction and sampler_correction_mode",
        "bf16 fp16 dtype torch_dtype": "use precision: bf16 or fp32",
        "use_vllm fast_inference": "use engine: vllm",
        "use_peft peft_config full_finetuning": "use lora_rank for LoRA, or leave that out",
        "lora_adapter_path": "give the adapter's folder as model_id",
        "load_in_8bit quantization_config": "use load_in_4bit, with lora_rank",
        "finetune_vision_layers": "use freeze_vision_tower",
        "apply_chat_template_kwargs": "use chat_template_kwargs",
        "reward_funcs custom_reward_function reward_model_name_or_path": "use rewards",
        "reward_weights": "give each entry of rewards as {fn: ..., weight: ...}",
        "top_entropy_quantile": "write it as your own loss_type, as docs/losses.md shows",
        "generation_kwargs vllm_sampling_params": "set temperature, top_p, top_k, min_p and stop",
        "vllm_max_model_length max_model_len max_seq_length": (
            "set max_prompt_length and max_completion_length"
        ),
        "max_tool_calling_iterations max_assistant_turns": (
            "use max_turns, which also counts the final answer"
        ),
        "environment_factory tool_config_path": "use env, which takes a gymnasium env, or tools",
        "rollout_func": "use agent, which calls the model through an OpenAI client",
        "logger": "use report_to",
        "project_name experiment_name run_name": "set WANDB_PROJECT and WANDB_NAME, or output_dir",
        "nnodes n_gpus_per_node num_processes": "use total_gpus",
        "use_cpu": "set num_gpus_per_learner and num_gpus_per_env_runner to 0",
        "fsdp fsdp_config deepspeed strategy": "use parallelism: fsdp; by default the plan decides",
        "optimizer_offload": "use offload_optimizer; by default the plan decides",
        "vllm_mode vllm_enable_sleep_mode free_cache_engine": (
            "use share_gpus; by default the plan decides"
        ),
        "vllm_tensor_parallel_size tensor_model_parallel_size": (
            "use num_gpus_per_env_runner; by default the plan decides"
        ),
        "vllm_gpu_memory_utilization gpu_memory_utilization": (
            "use engine_args: {gpu_memory_utilization: ...}; by default the plan decides"
        ),
    }
)

# Why there is no such key.
NEEDLESS = _by_name(
    {
        "logging_steps logging_strategy logging_first_step log_completions log_val_generations"
        " num_completions_to_print rollout_data_dir validation_data_dir": (
            "every iteration is logged in full"
        ),
        "lora_dropout disable_dropout": "dropout is always off",
        "per_device_eval_batch_size val_batch_size": "the engine batches by itself",
        "resume_from_checkpoint resume_mode resume_from_path": (
            "a run resumes when output_dir holds it"
        ),
        "remove_unused_columns": "every column reaches the reward functions",
        "use_liger_kernel use_liger use_fused_kernels": "logits are never held whole",
        "ppo_micro_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz"
        " ppo_max_token_len_per_gpu log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu"
        " log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu": (
            "micro-batches are sized to fit, and don't change a step"
        ),
        "use_remove_padding attn_implementation": "samples are packed, under Cohort's attention",
        "enable_gradient_checkpointing gradient_checkpointing_kwargs param_offload": (
            "the plan recomputes and offloads where memory is short"
        ),
        "filter_overlong_prompts truncation": "long prompts are always passed over, and never cut",
        "critic_warmup": "GRPO has no critic",
        "rollout.name": "vLLM samples wherever it can run",
        "push_to_hub hub_model_id hub_strategy hub_token": "upload model/ with `hf upload`",
    }
)

FOREIGN = (
    {name: f"use {key}" for name, key in RENAMED.items()}
    | CONVERTED
    | {name: f"remove it: {reason}" for name, reason in NEEDLESS.items()}
)


def ending_in(names: Collection[str], key: str) -> str | None:
    """The longest of the names that a dotted key ends in."""
    parts = key.split(".")[-4:]
    return next((end for i in range(len(parts)) if (end := ".".join(parts[i:])) in names), None)


def refuse_unknown(keys: Iterable[object], known: Collection[str]) -> None:
    problems = [
        f"{key} isn't a key here: {FOREIGN[name]}."
        if (name := ending_in(FOREIGN, key))
        else f"Unknown key {key!r}.{suggestion(key, known) or ' docs/config.md lists them all.'}"
        for key in map(str, keys)
        if key not in known
    ]
    if problems:
        raise InputError("\n".join(problems))
