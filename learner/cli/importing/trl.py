"""TRL's `GRPOConfig`, with the model and script arguments that `trl grpo` reads beside it."""

import math
from typing import Any

from learner.cli.importing.porting import Porting
from learner.data.rows import Rows
from learner.settings.keys import Count, Float, Int, NonNegative, Several
from learner.settings.validation import Settings
from rewards.errors import InputError

ALIKE = """
    model_name_or_path model_revision trust_remote_code system_prompt chat_template
    chat_template_kwargs max_prompt_length max_completion_length temperature top_p top_k min_p
    learning_rate weight_decay adam_beta1 adam_beta2 beta epsilon epsilon_high scale_rewards
    importance_sampling_level multi_objective_aggregation mask_truncated_completions entropy_coef
    off_policy_mask_threshold gradient_checkpointing seed output_dir save_total_limit
"""
SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
} | dict.fromkeys(("constant", "constant_with_warmup"), "constant")
OPTIMIZERS = dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw")
OPTIMIZERS |= dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit")
LOSSES = {name: name for name in ("dapo", "grpo", "dr_grpo", "cispo", "sapo")}
LOSSES["bnpo"] = "dapo"  # which it is on one micro-batch
REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {"fn": "math_answer"},
    "reasoning_accuracy_reward": {"fn": "math_answer"},
    "think_format_reward": {"fn": "think_format"},
    "get_soft_overlong_punishment": {
        "fn": "soft_length_penalty",
        "args": {"max_length": 1280, "buffer": 256},
    },
}


def convert(theirs: Porting) -> None:
    theirs.carry(*ALIKE.split(), max_completion_length=512, seed=42, save_total_limit=None)
    theirs.keys["grad_clip"] = theirs.take("max_grad_norm", 1.0, Float) or None
    theirs.keys["optim"] = theirs.choose("optim", "adamw_torch_fused", OPTIMIZERS)
    theirs.keys["loss_type"] = theirs.choose("loss_type", "dapo", LOSSES)
    if theirs.keys["loss_type"] == "cispo" and "epsilon_high" not in theirs.keys:
        theirs.notes.append("cispo caps the ratio at 5. TRL would have capped it at epsilon.")
    if not (theirs.take("bf16", True, bool) | theirs.take("fp16", False, bool)):
        theirs.keys["precision"] = "fp32"
    theirs.report_to(theirs.take("report_to", [], Several[str]))
    _adapter(theirs)
    _sampler(theirs)
    steps = _batches(theirs)
    _schedule(theirs, steps, _data(theirs))


def _adapter(theirs: Porting) -> None:
    if not theirs.take("use_peft", False, bool):
        for name in ("lora_r", "lora_alpha", "lora_target_modules"):
            theirs.leave_out(name, "use_peft is off")
        return
    theirs.carry("lora_r", "lora_alpha", "lora_target_modules", "load_in_4bit")
    theirs.carry(lora_rank=16, lora_alpha=32)
    if "lora_target_modules" not in theirs.keys:
        theirs.keys["lora_target_modules"] = ["q_proj", "v_proj"]
        theirs.notes.append(
            "lora_target_modules is peft's choice for most models. Remove it for all."
        )
    if theirs.take("lora_dropout", 0.05, Float):
        theirs.left_out["lora_dropout"] = "dropout is always off"


def _sampler(theirs: Porting) -> None:
    keys = theirs.keys
    if theirs.take("use_vllm", False, bool):
        theirs.carry(*(f"vllm_importance_sampling_{name}" for name in ("mode", "cap", "clip_max")))
        keys["sampler_correction"] = theirs.take("vllm_importance_sampling_correction", True, bool)
        if keys["sampler_correction"]:
            keys.setdefault("sampler_correction_mode", "sequence_mask")
    elif Settings.parse({key: keys[key] for key in {"top_p", "top_k", "min_p"} & {*keys}}).filters:
        keys["sampler_correction"] = False  # Without a filter it only makes up for rounding.


def _batches(theirs: Porting) -> int:
    """Returns the optimizer steps in an iteration. TRL counts completions, for each device."""
    size = theirs.keys["num_generations"] = theirs.take("num_generations", 8, Count)
    if (devices := theirs.take("num_processes", None, Count)) is None:
        theirs.notes.append("The batch is that of one GPU. For more, import with num_processes=N.")
    elif devices > 1:
        theirs.keys["total_gpus"] = devices
    micro = theirs.take("per_device_train_batch_size", 8, Count) * (devices or 1)
    step = micro * (accumulated := theirs.take("gradient_accumulation_steps", 1, Count))
    sampled = micro * theirs.take("steps_per_generation", accumulated, Count)
    sampled = theirs.take("generation_batch_size", sampled, Count)
    passes = theirs.take("num_iterations", 1, Count)
    if sampled % size:
        raise InputError(
            f"TRL would sample {sampled} completions at a time, which num_generations ({size}) "
            "doesn't divide. If the run had several GPUs, add num_processes=N."
        )
    # A step that spans several samplings has seen each `passes` times, on the same weights.
    groups = max(sampled, step // passes) // size
    per_step = next(n for n in range(min(groups, -(-step // size)), groups + 1) if groups % n == 0)
    passes = max(1, round(passes * per_step * size / step)) if step > per_step * size else passes
    if per_step * size != step:
        theirs.notes.append(
            f"A step has {per_step * size} completions, in whole groups, where TRL's had {step}."
        )
    theirs.keys |= {"prompts_per_iteration": groups, "num_epochs": passes}
    if per_step < groups:
        theirs.keys["minibatch_size"] = per_step * size
    return int(passes * groups // per_step)


def _data(theirs: Porting) -> Rows | None:
    keys = theirs.keys
    source = {"source": theirs.take("dataset_name", None, str)}
    source |= {"subset": subset} if (subset := theirs.take("dataset_config")) else {}
    if source["source"]:
        keys["dataset"] = source | {"split": theirs.take("dataset_train_split", "train")}
    rows, names = theirs.rows(), theirs.take("reward_funcs", [], Several[str])
    entries = [*map(_reward, names)]
    if model := theirs.take("reward_model_name_or_path"):
        entries.insert(0, {"fn": "reward_model", "args": {"model_id": model}})
    weights = theirs.take("reward_weights", [1.0] * len(entries), list[Float])
    if not entries:
        theirs.notes.append(
            f"Set rewards: the file names none.{f' Its weights: {weights}.' * bool(weights)}"
        )
    elif len(weights) != len(entries):
        raise InputError(f"reward_weights has {len(weights)} weights for {len(entries)} rewards.")
    keys["rewards"] = [
        entry | ({"weight": weight} if weight != 1 else {})
        for entry, weight in zip(entries, weights, strict=False)
    ]
    columns = rows.column_names if rows else ["solution"]
    if {"fn": "math_answer"} in entries and source["source"] and "solution" in columns:
        aside = {"other_answer": "answer"} if "answer" in columns else {}
        keys["dataset"]["columns"] = {"answer": "solution", **aside}  # TRL's gold
    return rows


def _reward(name: str) -> dict[str, Any]:
    module, _, function = name.rpartition(".")
    return REWARDS.get(name) or {"fn": f"{module.replace('.', '/') or 'my_rewards'}.py:{function}"}


def _schedule(theirs: Porting, steps: int, rows: Rows | None) -> None:
    keys, epochs = theirs.keys, theirs.take("num_train_epochs", 3, NonNegative)
    if (length := theirs.take("max_steps", -1, Int)) > 0:
        keys["iterations"] = math.ceil(length / steps)
    else:
        theirs.set_length("num_train_epochs", epochs, rows)

    def in_steps(name: str, amount: float) -> int:
        """Below 1 it is a share of the run."""
        if 0 < amount < 1 and "iterations" not in keys:
            theirs.left_out[name] = "it is a share of the run, whose length isn't known"
            return 0
        return math.ceil(amount * keys["iterations"] * steps if 0 < amount < 1 else amount)

    def interval(kind: str, strategy: str, default: float) -> int | None:
        amount = theirs.take(f"{kind}_steps", default, NonNegative)
        if strategy == "epoch" and rows:
            return max(1, len(rows) // keys["prompts_per_iteration"])
        if strategy == "epoch":
            theirs.left_out[f"{kind}_strategy"] = "an epoch's length isn't known"
        return (
            math.ceil(in_steps(f"{kind}_steps", amount) / steps) or None
            if strategy == "steps"
            else None
        )

    cold = (schedule := theirs.take("lr_scheduler_type", "linear", str)) == "constant"
    keys["lr_scheduler_type"] = SCHEDULES.get(schedule, "linear")
    if schedule not in SCHEDULES:
        theirs.left_out["lr_scheduler_type"] = f"Cohort has no {schedule!r:.60}, so it is linear"
    ratio = theirs.take("warmup_ratio", 0, NonNegative)
    warmup = in_steps("warmup_steps", theirs.take("warmup_steps", 0, NonNegative) or ratio)
    keys["warmup_steps"] = 0 if cold else warmup  # TRL's `constant` never warms up.
    keys["checkpoint_interval"] = interval("save", theirs.take("save_strategy", "steps"), 500)

    if (strategy := theirs.take("eval_strategy", "no")) in ("no", False) or "dataset" not in keys:
        return
    keys["eval_dataset"] = keys["dataset"] | {"split": theirs.take("dataset_test_split", "test")}
    keys["evaluation_interval"] = interval(
        "eval", strategy, theirs.take("logging_steps", 10, Float)
    )
    theirs.carry(
        "eval_on_start", "num_generations_eval", "metric_for_best_model", "greater_is_better"
    )
    theirs.carry(num_generations_eval=keys["num_generations"])
    keys["eval_temperature"] = keys.get("temperature", 1.0)
    if theirs.take("load_best_model_at_end", False, bool):
        keys.setdefault("metric_for_best_model", "reward")
