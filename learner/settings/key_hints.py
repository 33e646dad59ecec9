"""Hints for other trainers' key names, shown for unknown keys and by `cohort import`.

verl's dotted keys are listed by their shortest unambiguous suffix.
"""

from collections.abc import Collection, Iterable

from rewards.base.errors import InputError, suggestion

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
        "mm_processor_kwargs": "processor_kwargs",
        "custom_chat_template chat_template_path": "chat_template",
        "r lora_r max_lora_rank lora.rank": "lora_rank",
        "lora.alpha": "lora_alpha",
        "target_modules": "lora_target_modules",
        "learning_rate optim.lr": "lr",
        "max_grad_norm clip_grad": "grad_clip",
        "ppo_epochs": "num_epochs",
        "entropy_coeff": "entropy_coef",
        "rollout.n": "num_generations",
        "max_response_length max_new_tokens response_length": "max_completion_length",
        "prompt_length": "max_prompt_length",
        "stop_strings": "stop",
        "train_batch_size": "prompts_per_iteration",
        "total_training_steps": "iterations",
        "val_before_train": "eval_on_start",
        "val_kwargs.n": "num_generations_eval",
        "max_eval_samples val_max_samples": "max_eval_prompts",
        "reward.num_workers": "reward_workers",
        "random_state data_seed data_loader_seed": "seed",
        "default_local_dir": "output_dir",
        "max_actor_ckpt_to_keep max_ckpt_to_keep": "save_total_limit",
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
        "datasets dataset_mixture dataset_mixer": "use mixture, or give dataset a list of files",
        "prompt_key": "use dataset: {source: ..., columns: {prompt: ...}}",
        "dataset_prompt_column": "use dataset: {source: ..., columns: {question: ...}}",
        "image_key reward_fn_key": "rename the column, with dataset: {source: ..., columns: ...}",
        "custom_cls train_max_samples max_train_samples": (
            "give dataset a function that returns the rows, as file.py:function"
        ),
        "min_pixels max_pixels": "use processor_kwargs",
        "model_init_kwargs": "use model_revision, precision and trust_remote_code",
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size": _BATCH,
        "steps_per_generation": _STEPS,
        "ppo_mini_batch_size": "use minibatch_size: ppo_mini_batch_size * num_generations",
        "num_iterations": (
            "use num_epochs for passes over one batch; `iterations` is the run's length"
        ),
        "max_steps": "use iterations: max_steps / the optimizer steps in an iteration (usually 1)",
        "num_train_epochs total_epochs": "use iterations: epochs * rows / prompts_per_iteration",
        "save_steps save_strategy save_freq": "use checkpoint_interval, in iterations",
        "eval_steps eval_strategy evaluation_strategy test_freq": (
            "use evaluation_interval, in iterations"
        ),
        "do_eval": "a run evaluates when it has an eval_dataset",
        "val_only": "run `cohort eval`",
        "val_kwargs.do_sample val_kwargs.temperature": "use eval_temperature",
        "val_kwargs.top_p val_kwargs.top_k": "evaluation uses the run's top_p and top_k",
        "default_hdfs_dir": "use checkpoint_dir",
        "remove_previous_ckpt_in_save": "use save_total_limit",
        "load_best_model_at_end": "use metric_for_best_model",
        "warmup_ratio lr_warmup_steps_ratio": (
            "use warmup_steps: the ratio * the run's optimizer steps"
        ),
        "lr_warmup_steps": "use warmup_steps, which counts optimizer steps",
        "warmup_style lr_decay_style": "use lr_scheduler_type",
        "betas": "use adam_beta1 and adam_beta2",
        "use_kl_loss kl_loss_coef kl_coef kl_ctrl kl_penalty use_kl_in_reward": (
            "use beta, for a KL term in the loss"
        ),
        "clip_ratio clip_ratio_low clip_ratio_high": "use epsilon and epsilon_high",
        "loss_agg_mode loss_mode use_token_level_loss": "use loss_type",
        "adv_estimator": "use advantage_fn for any but GRPO's",
        "norm_adv_by_std_in_grpo": "use scale_rewards: group or none",
        "gdpo_reward_keys gdpo_reward_weights": (
            "give each score an entry of rewards, under multi_objective_aggregation"
        ),
        "rollout_is rollout_is_level rollout_is_mode rollout_rs rollout_rs_threshold"
        " rollout_correction tis_imp_ratio_cap": (
            "use sampler_correction, sampler_correction_mode and sampler_correction_cap"
        ),
        "filter_groups gen_batch_size dynamic_sampling": (
            "use dynamic_sampling_rounds; each round replaces only the groups that were dropped"
        ),
        "overlong_buffer overlong_buffer_cfg max_resp_len max_completion_len soft_punish_cache": (
            "use soft_length_penalty in rewards, with the args max_length and buffer"
        ),
        "overlong_filter overlong_filtering": "use mask_truncated_completions",
        "async_training staleness_threshold": "use max_staleness",
        "bf16 fp16 dtype torch_dtype model_dtype mixed_precision": "use precision: bf16 or fp32",
        "use_vllm fast_inference": "use engine: vllm",
        "use_peft peft_config full_finetuning": "use lora_rank for LoRA, or leave that out",
        "exclude_modules lora_target_parameters": "name the layers to adapt in lora_target_modules",
        "use_rslora": "multiply lora_alpha by the root of lora_rank",
        "lora_adapter_path": "give the adapter's folder as model_id",
        "load_in_8bit quantization_config bnb_4bit_quant_type use_bnb_nested_quant": (
            "use load_in_4bit, which is NF4, with lora_rank"
        ),
        "finetune_vision_layers freeze_vision_model": "use freeze_vision_tower",
        "apply_chat_template_kwargs": "use chat_template_kwargs",
        "reward_funcs custom_reward_function reward_model_name_or_path": "use rewards",
        "reward_weights": "give each entry of rewards as {fn: ..., weight: ...}",
        "reward_kwargs": "give a function's options as its args in rewards",
        "top_entropy_quantile delta clip_ratio_c sapo_temperature_pos sapo_temperature_neg"
        " tau_pos tau_neg": "write it as your own loss_type, as docs/losses.md shows",
        "generation_kwargs vllm_sampling_params": "set temperature, top_p, top_k, min_p and stop",
        "vllm_max_model_length max_model_len max_seq_length": (
            "set max_prompt_length and max_completion_length"
        ),
        "max_tool_calling_iterations max_assistant_turns max_user_turns": (
            "use max_turns, which also counts the final answer"
        ),
        "environment_factory tool_config_path function_tool_path interaction_config_path"
        " multi_turn": "use env, which takes a gymnasium env, or tools",
        "rollout_func rollout.agent": "use agent, which calls the model through an API",
        "logger": "use report_to",
        "project_name experiment_name run_name wandb_project wandb_entity wandb_run_group": (
            "set WANDB_PROJECT, WANDB_NAME and the like, or output_dir"
        ),
        "nnodes n_gpus_per_node num_processes": "use total_gpus",
        "use_cpu trainer.device": "set num_gpus_per_learner and num_gpus_per_env_runner to 0",
        "fsdp fsdp_config deepspeed strategy megatron": (
            "use parallelism: fsdp; by default the plan decides"
        ),
        "ulysses_sequence_parallel_size sequence_parallel_size cp_size sp_size": (
            "use context_parallel_size; by default the plan decides"
        ),
        "optimizer_offload offload_policy": "use offload_optimizer; by default the plan decides",
        "vllm_mode vllm_enable_sleep_mode free_cache_engine hybrid_engine": (
            "use share_gpus; by default the plan decides"
        ),
        "vllm_tensor_parallel_size tensor_model_parallel_size": (
            "use num_gpus_per_env_runner; by default the plan decides"
        ),
        "vllm_server_host vllm_server_port vllm_server_base_url vllm_data_parallel_size"
        " rollout.data_parallel_size": "use num_env_runners; by default the plan decides",
        "vllm_server_timeout": "use startup_timeout_s",
        "checkpoint_engine": "use weight_transport",
        "engine_kwargs enforce_eager max_num_seqs max_num_batched_tokens enable_chunked_prefill"
        " enable_prefix_caching cudagraph_capture_sizes vllm_model_impl vllm_enforce_eager": (
            "use engine_args for vLLM's own arguments"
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
        " num_completions_to_print rollout_data_dir validation_data_dir overlong_buffer.log"
        " overlong_buffer_cfg.log calculate_entropy": ("every iteration is logged in full"),
        "lora_dropout lora.dropout disable_dropout attention_dropout": "dropout is always off",
        "shuffle_dataset data.shuffle": "rows are always shuffled, by seed",
        "calculate_log_probs": "the sampler's log-probs are always kept",
        "use_bias_correction_kl": "the KL term is always weighed by the ratio",
        "return_raw_chat": "chats are always kept as messages",
        "reward_manager": "each function in rewards is called as its format says",
        "balance_batch": "learners always get even shares of tokens",
        "per_device_eval_batch_size val_batch_size": "the engine batches by itself",
        "resume_from_checkpoint resume_mode resume_from_path overwrite_output_dir": (
            "a run resumes when output_dir holds it"
        ),
        "remove_unused_columns": "every column reaches the reward functions",
        "use_liger_kernel use_liger use_fused_kernels": "logits are never held whole",
        "ppo_micro_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz"
        " ppo_max_token_len_per_gpu log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu"
        " log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu auto_find_batch_size": (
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

KEY_HINTS = (
    {name: f"use {key}" for name, key in RENAMED.items()}
    | CONVERTED
    | {name: f"remove it: {reason}" for name, reason in NEEDLESS.items()}
)


def longest_suffix(names: Collection[str], key: str) -> str | None:
    """The longest of the names that a dotted key ends in."""
    parts = key.split(".")[-4:]
    return next((end for i in range(len(parts)) if (end := ".".join(parts[i:])) in names), None)


def refuse_unknown(keys: Iterable[object], known: Collection[str]) -> None:
    """Refuses unknown keys, each with a hint or the nearest known key."""
    problems = [
        f"{key} isn't a key here: {KEY_HINTS[name]}."
        if (name := longest_suffix(KEY_HINTS, key))
        else f"Unknown key {key!r}.{suggestion(key, known) or ' docs/config.md lists them all.'}"
        for key in map(str, keys)
        if key not in known
    ]
    if problems:
        raise InputError("\n".join(problems))
