"""What to say about a key that Cohort doesn't have."""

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

# Other trainers' names, and what to do here.
_ADVICE = {
    "model model_name model_name_or_path": "use model_id",
    "train_dataset dataset_name": "use dataset",
    "per_device_train_batch_size gradient_accumulation_steps": _BATCH,
    "generation_batch_size train_batch_size": _BATCH,
    "bf16 fp16 dtype torch_dtype": "use precision: bf16 or fp32",
    "use_vllm fast_inference": "use engine: vllm",
    "lora_r use_peft peft_config": "use lora_rank",
    "save_steps save_strategy": "use checkpoint_interval, in iterations",
    "eval_steps eval_strategy": "use evaluation_interval, in iterations",
    "fsdp fsdp_config deepspeed": "use parallelism: fsdp",
    "vllm_mode vllm_enable_sleep_mode": "use share_gpus",
    "vllm_importance_sampling_correction": "use sampler_correction",
    "vllm_importance_sampling_mode": "use sampler_correction_mode",
    "teacher_model teacher_model_name_or_path": "use teacher_model_id",
    "top_entropy_quantile": "write it as your own loss_type, as docs/losses.md shows",
    "vllm_importance_sampling_cap vllm_importance_sampling_clip_max": "use sampler_correction_cap",
    "vllm_max_model_length max_seq_length": "set max_prompt_length and max_completion_length",
    "load_in_8bit quantization_config": "use load_in_4bit, with lora_rank",
    "logging_steps log_completions": "remove it: every iteration is logged in full",
    "lora_dropout disable_dropout": "remove it: dropout is always off",
    "steps_per_generation": _STEPS,
    "num_iterations": "use num_epochs for passes over one batch; `iterations` is the run's length",
    "max_steps": "use iterations: max_steps / the optimizer steps in an iteration, by default 1",
    "num_train_epochs": "use iterations: num_train_epochs * rows / prompts_per_iteration",
    "max_tool_calling_iterations": "use max_turns, which also counts the final answer",
    "environment_factory": "use env, which takes a gymnasium env, or tools",
    "rollout_func": "use agent, which calls the model through an OpenAI client",
    "learning_rate": "use lr",
    "max_grad_norm": "use grad_clip",
    "warmup_ratio": "use warmup_steps: warmup_ratio * the run's optimizer steps",
    "reward_funcs": "use rewards",
    "reward_weights": "give each entry of rewards as {fn: ..., weight: ...}",
    "target_modules": "use lora_target_modules",
    "use_gradient_checkpointing": "use gradient_checkpointing",
    "generation_kwargs": "set temperature, top_p, top_k, min_p and stop",
    "vllm_gpu_memory_utilization": "use engine_args: {gpu_memory_utilization: ...}",
    "vllm_tensor_parallel_size": "use num_gpus_per_env_runner",
    "use_cpu": "set num_gpus_per_learner and num_gpus_per_env_runner to 0",
    "per_device_eval_batch_size": "remove it: the engine batches by itself",
    "resume_from_checkpoint": "remove it: a run resumes when output_dir holds it",
    "remove_unused_columns": "remove it: every column reaches the reward functions",
    "use_liger_kernel": "remove it: logits are never held whole",
}
FOREIGN = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def refuse_unknown(keys: Iterable[object], known: Collection[str]) -> None:
    problems = [
        f"{key} isn't a key here: {FOREIGN[key]}."
        if key in FOREIGN
        else f"Unknown key {key!r}.{suggestion(key, known) or ' docs/config.md lists them all.'}"
        for key in map(str, keys)
        if key not in known
    ]
    if problems:
        raise InputError("\n".join(problems))
