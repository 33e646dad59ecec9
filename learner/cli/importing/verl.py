"""verl's overrides of its `ppo_trainer` config."""

from typing import Any

from learner.cli.importing.porting import Porting
from learner.settings.keys import Count, Float, Int, Natural, NonNegative, Several
from rewards.errors import InputError

ALIKE = """
    actor_rollout_ref.model.path model.trust_remote_code model.custom_chat_template
    data.max_prompt_length data.max_response_length data.seed rollout.temperature rollout.top_p
    actor.optim.lr actor.optim.weight_decay actor.grad_clip actor.optim.clip_grad
    actor.entropy_coeff actor.freeze_vision_tower trainer.default_local_dir
    trainer.max_actor_ckpt_to_keep
"""
DEFAULTS = {"max_prompt_length": 512, "max_completion_length": 512, "weight_decay": 0.01}
AGGREGATIONS = {
    "token-mean": "dapo",
    "seq-mean-token-mean": "grpo",
    "seq-mean-token-sum-norm": "dr_grpo",
    "seq-mean-token-sum": "dr_grpo",  # but for a constant factor, which Adam doesn't see
}
LOSS_MODES: dict[str, dict[str, Any]] = {
    "vanilla": {},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo"},
    "sapo": {"loss_type": "sapo"},
}


def convert(theirs: Porting) -> None:
    if (estimator := theirs.take("algorithm.adv_estimator", "gae")) != "grpo":
        raise InputError(
            f"algorithm.adv_estimator is {estimator!r:.60}, and Cohort's is GRPO. To convert the "
            "rest, add algorithm.adv_estimator=grpo."
        )
    theirs.leave_out("critic", "GRPO has no critic")
    theirs.carry(*ALIKE.split(), **DEFAULTS, save_total_limit=None)
    keys = theirs.keys
    keys["top_k"] = max(0, theirs.take("rollout.top_k", -1, Int))
    keys["chat_template_kwargs"] = theirs.take_all("apply_chat_template_kwargs")
    keys["adam_beta1"], keys["adam_beta2"] = theirs.take(
        "actor.optim.betas", (0.9, 0.999), tuple[float, float]
    )
    nodes = theirs.take("trainer.nnodes", 1, Count)
    keys["total_gpus"] = nodes * theirs.take("trainer.n_gpus_per_node", 8, Count)
    theirs.report_to(theirs.take("trainer.logger", ["wandb"], Several[str]))
    if rank := theirs.take("model.lora_rank", 0, Natural):
        theirs.carry("model.lora_alpha", "model.target_modules", lora_rank=rank, lora_alpha=16)
    if adapter := theirs.take("model.lora_adapter_path"):
        keys["model_id"] = adapter
        keys |= dict.fromkeys(("lora_rank", "lora_alpha", "lora_target_modules"))
    steps = _batches(theirs)
    _loss(theirs, steps)
    _rewards(theirs)
    _data(theirs)
    _schedule(theirs, steps)


def _batches(theirs: Porting) -> int:
    """Returns the optimizer steps in an iteration. verl counts prompts."""
    size, prompts = theirs.take("rollout.n", 1, Count), theirs.take("train_batch_size", 1024, Count)
    per_step = min(prompts, theirs.take("actor.ppo_mini_batch_size", 256, Count))
    passes = theirs.take("actor.ppo_epochs", 1, Count)
    theirs.keys |= {"prompts_per_iteration": prompts, "num_generations": size, "num_epochs": passes}
    if per_step < prompts:
        theirs.keys["minibatch_size"] = per_step * size
    if theirs.take("filter_groups.enable", False, bool):
        batches = theirs.take("filter_groups.max_num_gen_batches", 0, Int)
        theirs.keys["dynamic_sampling_rounds"] = batches - 1 if batches > 0 else 100
    return int(passes * prompts // per_step)


def _loss(theirs: Porting, steps: int) -> None:
    keys = theirs.keys
    keys["loss_type"] = theirs.choose("loss_agg_mode", "token-mean", AGGREGATIONS)
    keys |= theirs.choose("policy_loss.loss_mode", "vanilla", LOSS_MODES)
    low, high = (theirs.take(f"clip_ratio_{end}", 0.2, NonNegative) for end in ("low", "high"))
    if keys["loss_type"] == "cispo":
        keys["epsilon_high"] = 1 + high
    elif keys["loss_type"] != "sapo":
        keys |= {"epsilon": low, "epsilon_high": high if high != low else None}
    if theirs.take("actor.clip_ratio", low, Float) != low:
        theirs.left_out["clip_ratio"] = "verl goes by clip_ratio_low and clip_ratio_high instead"
    if theirs.take("clip_ratio_c") or (steps > 1 and "importance_sampling_level" not in keys):
        theirs.left_out["clip_ratio_c"] = "there is no second clip under a negative advantage"
    if not theirs.take("norm_adv_by_std_in_grpo", True, bool):
        keys["scale_rewards"] = "none"

    weight, estimate = theirs.take("kl_loss_coef", 0.001), theirs.take("kl_loss_type", "k3")
    if theirs.take("use_kl_loss", False, bool):
        keys["beta"] = weight
        theirs.notes.append(
            "The KL is k3 times the policy ratio, whose gradient is that of the KL itself. "
            f"verl's was {estimate!r:.60}, without the ratio."
        )
    if theirs.take("use_kl_in_reward", False, bool):
        theirs.left_out["use_kl_in_reward"] = "the KL goes into the loss, with beta, or nowhere"

    level = theirs.take("rollout_correction.rollout_is")
    keys["sampler_correction"] = level is not None
    if level is not None:
        keys["sampler_correction_mode"] = f"{level}_truncate"
        theirs.carry("rollout_is_threshold", sampler_correction_cap=2.0)


def _rewards(theirs: Porting) -> None:
    entry: dict[str, Any] = {"fn": "math_answer"}
    name = theirs.take("custom_reward_function.name", "compute_score")
    if path := theirs.take("custom_reward_function.path"):
        entry = {"fn": f"{path}:{name}", "format": "verl"}
        if options := theirs.take_all("custom_reward_function.reward_kwargs"):
            entry["args"] = options
    else:
        theirs.notes.append(
            "verl picks a built-in reward by data_source. math_answer stands in for those of GSM8K "
            "and MATH, and also accepts an answer that has no #### or \\boxed{}."
        )
    theirs.keys["rewards"] = [entry]
    if theirs.take("overlong_buffer.enable", False, bool):
        options = {"buffer": theirs.take("overlong_buffer.len", None, Count)}
        weight = theirs.take("overlong_buffer.penalty_factor", 1.0, Float)
        theirs.keys["rewards"] += [{"fn": "soft_length_penalty", "weight": weight, "args": options}]


def _data(theirs: Porting) -> None:
    keys, column = theirs.keys, theirs.take("data.prompt_key", "prompt")
    for key, name in (("dataset", "data.train_files"), ("eval_dataset", "data.val_files")):
        if files := theirs.take(name, None, Several[str]):
            keys[key] = source = files if len(files) > 1 else files[0]
            if column != "prompt":
                keys[key] = {"source": source, "columns": {"prompt": column}}
    if "eval_dataset" in keys:
        theirs.carry("trainer.val_before_train", "val_kwargs.n", eval_on_start=True)
        keys["evaluation_interval"] = max(0, theirs.take("trainer.test_freq", -1, Int))
        temperature = theirs.take("val_kwargs.temperature", 0)
        sampled = theirs.take("val_kwargs.do_sample", False, bool)
        keys["eval_temperature"] = temperature if sampled else 0


def _schedule(theirs: Porting, steps: int) -> None:
    """verl's steps are iterations, and its schedule moves once in each."""
    keys, epochs = theirs.keys, theirs.take("trainer.total_epochs", 30, Count)
    theirs.set_length("trainer.total_epochs", epochs, theirs.rows())
    if limit := theirs.take("trainer.total_training_steps", None, Count):  # whichever ends first
        keys["iterations"] = min(limit, keys.get("iterations", limit))
        theirs.left_out.pop("trainer.total_epochs", None)
    keys["checkpoint_interval"] = max(0, theirs.take("trainer.save_freq", -1, Int))
    style = theirs.take("optim.lr_scheduler_type", "constant")
    keys["lr_scheduler_type"] = theirs.take("optim.warmup_style", style)
    ratio = theirs.take("optim.lr_warmup_steps_ratio", 0, NonNegative)
    if (warmup := theirs.take("optim.lr_warmup_steps", -1, Int)) < 0:
        warmup = int(ratio * keys.get("iterations", 0))
        if ratio and "iterations" not in keys:
            theirs.left_out["lr_warmup_steps_ratio"] = "the run's length isn't known"
    keys["warmup_steps"] = warmup * steps
