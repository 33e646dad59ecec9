"""Converts TRL's `GRPOConfig`, and the arguments that `trl grpo` and open-r1 add."""

import math
from typing import Any

import rewards
from learner.cli.importing.converter import Converter
from learner.data.rows import Rows
from learner.settings.key_hints import NEEDLESS
from learner.settings.keys import Count, Float, Int, NonNegative, Positive, Several
from rewards.base.errors import InputError
from rewards.base.user_code.loading import is_reference

COPIED = """
    model_name_or_path system_prompt max_prompt_length learning_rate weight_decay adam_beta1
    adam_beta2 beta epsilon epsilon_high scale_rewards importance_sampling_level
    multi_objective_aggregation mask_truncated_completions entropy_coef off_policy_mask_threshold
    gradient_checkpointing seed output_dir save_total_limit
"""
# Our key, and TRL's names for the same value.
SYNONYMS = {
    "model_revision": "model_revision model_init_kwargs.revision",
    "trust_remote_code": "trust_remote_code model_init_kwargs.trust_remote_code",
    "chat_template": "chat_template chat_template_path",
}
# Our key, and its names in `generation_kwargs`, which win.
SAMPLING = {
    **{key: key for key in ("temperature", "top_p", "top_k", "min_p")},
    "max_completion_length": "max_new_tokens max_tokens",
    "stop": "stop stop_strings",
}
SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    **dict.fromkeys(("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr"), "cosine"),
    "linear": "linear",
}
_ADAMW = "hf torch torch_fused torch_xla torch_npu_fused apex_fused anyprecision"
OPTIMIZERS = {
    **{f"adamw_{kind}": "adamw" for kind in _ADAMW.split()},
    **{f"adamw_{kind}8bit": "adamw_8bit" for kind in ("", "bnb_", "torch_")},
    **{"adamw": "adamw", "paged_adamw_32bit": "adamw", "paged_adamw_8bit": "adamw_8bit"},
}
SAVING = ("save_steps", "save_strategy"), (500, "steps")  # TRL's names, and their defaults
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
    # open-r1's
    "accuracy": {"fn": "math_answer"},
    "format": {
        "fn": "regex_match",
        "name": "format",
        "args": {"pattern": r"(?sm)\A<think>\n.*\n</think>\n<answer>\n.*\n</answer>$"},
    },
}


def convert(config: Converter) -> None:
    keys = config.keys
    config.copy(*COPIED.split(), lr=1e-6, seed=42, save_total_limit=None)
    if isinstance(scales := config.keys.get("scale_rewards"), bool):
        config.keys["scale_rewards"] = "group" if scales else "none"
    model_and_optimizer(config)
    keys["chat_template_kwargs"] = config.take_all("chat_template_kwargs")
    keys["loss_type"] = config.choose("loss_type", "dapo", LOSSES)
    if keys["loss_type"] == "cispo" and "epsilon_high" not in keys:
        config.notes.append("cispo caps the ratio at 5. TRL would have capped it at epsilon.")
    _sampler(config)
    steps = _batches(config)
    rows = _data(config)
    _schedule(config, steps, rows)
    _checkpoints_and_evaluation(config, steps, rows)


def model_and_optimizer(config: Converter) -> None:
    """Converts what all of TRL's trainers have."""
    keys = config.keys
    for key, names in SYNONYMS.items():
        keys |= {} if (value := config.take(names)) is None else {key: value}
    keys["grad_clip"] = config.take("max_grad_norm", 1.0, Float) or None
    keys["optim"] = config.choose("optim", "adamw_torch_fused", OPTIMIZERS)
    if config.take("fp16", False, bool):
        config.leave_out("fp16 bf16", "precision is bf16 where the hardware has it, and else fp32")
    elif not config.take("bf16", True, bool):
        keys["precision"] = "fp32"
    config.report_to("report_to", [])
    _lora(config)


def _lora(config: Converter) -> None:
    keys = config.keys
    if not config.take("use_peft", False, bool):
        config.leave_out(
            "lora_r lora_alpha lora_target_modules use_rslora load_in_4bit", "use_peft is off"
        )
        return
    config.copy("lora_target_modules", "load_in_4bit")
    keys["lora_rank"] = config.take("lora_r", 16, Count)
    keys["lora_alpha"] = config.take("lora_alpha", 32, Positive)
    if config.take("use_rslora", False, bool):
        keys["lora_alpha"] *= math.sqrt(keys["lora_rank"])
        config.notes.append(
            "lora_alpha is yours times the rank's root, which is use_rslora's scale."
        )
    if "lora_target_modules" not in keys:
        keys["lora_target_modules"] = ["q_proj", "v_proj"]
        config.notes.append(
            "lora_target_modules is peft's choice for most models. Remove it for all."
        )
    if config.take("lora_dropout", 0.05, Float):
        config.left_out["lora_dropout"] = "dropout is always off"


def _sampler(config: Converter) -> None:
    keys = config.keys
    config.copy(*SAMPLING, max_completion_length=512)
    for key, kwargs in SAMPLING.items():
        value = config.take(" ".join(f"generation_kwargs.{name}" for name in kwargs.split()))
        if value is not None:
            keys[key] = value
            config.leave_out(key, "generation_kwargs has it too")
    if keys.get("top_k") == -1:  # vLLM's way to say none
        keys["top_k"] = 0
    names = [f"vllm_importance_sampling_{name}" for name in ("mode", "cap", "clip_max")]
    if not config.take("use_vllm", False, bool):
        config.leave_out(
            " ".join([*names, "vllm_importance_sampling_correction"]), "use_vllm is off"
        )
    elif config.take("vllm_importance_sampling_correction", True, bool):
        keys["sampler_correction_mode"] = config.take(names[0], "sequence_mask")
        keys["sampler_correction_cap"] = config.take(" ".join(names[1:]), 3.0)
    else:
        keys["sampler_correction"] = False
        config.leave_out(" ".join(names), "the correction is off")


def _batches(config: Converter) -> int:
    """Sets the batch sizes, and returns the optimizer steps in an iteration."""
    size = config.keys["num_generations"] = config.take("num_generations", 8, Count)
    if (devices := config.take("num_processes", None, Count)) is None:
        config.notes.append("The batch is that of one GPU. For more, import with num_processes=N.")
    elif devices > 1:
        config.keys["total_gpus"] = devices
    # TRL's batch sizes count completions, for each device.
    micro = config.take("per_device_train_batch_size", 8, Count) * (devices or 1)
    step = micro * (accumulated := config.take("gradient_accumulation_steps", 1, Count))
    sampled = micro * config.take("steps_per_generation", accumulated, Count)
    if whole := config.take("generation_batch_size", None, Count):
        sampled = whole
        config.leave_out("steps_per_generation", "generation_batch_size is set")
    passes = config.take("num_iterations", 1, Count)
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
        config.notes.append(
            f"A step has {per_step * size} completions, in whole groups, where TRL's had {step}."
        )
    config.keys |= {"prompts_per_iteration": groups, "num_epochs": passes}
    if per_step < groups:
        config.keys["minibatch_size"] = per_step * size
    return int(passes * groups // per_step)


def named_dataset(config: Converter, key: str) -> Rows | None:
    """Sets `key` to the dataset that the file names, and loads its rows."""
    keys = config.keys
    if name := config.take("dataset_name", None, str):
        keys[key] = {"source": name}
        keys[key] |= {"subset": subset} if (subset := config.take("dataset_config")) else {}
        keys[key]["split"] = config.take("dataset_train_split", "train")
    return config.rows(key)


def _data(config: Converter) -> Rows | None:
    keys, rows = config.keys, named_dataset(config, "dataset")
    keys["rewards"] = _rewards(config)
    if "dataset" in keys and (columns := _columns(config, rows)):
        keys["dataset"]["columns"] = columns
    return rows


def _columns(config: Converter, rows: Rows | None) -> dict[str, str]:
    """Renames the prompt's column and the gold's, and moves aside any that have those names."""
    functions = [entry["fn"] for entry in config.keys["rewards"]]
    names, columns = rows.column_names if rows else ["solution"], {}
    prompt = rows[0].prompt if rows else ""
    is_text = isinstance(prompt, str) and bool(prompt)
    # `system_prompt` is open-r1's, which makes a chat of every prompt.
    column = config.take("dataset_prompt_column", None, str)
    column = column or ("prompt" if is_text and "system_prompt" in config.keys else None)
    if column and (column != "prompt" or is_text or not rows):
        columns["question"] = column
        if column != "question" and "question" in names:
            columns["other_question"] = "question"
        made_up = [{"role": "user", "content": rows[0].columns.get("question")}] if rows else []
        if column != "prompt" and prompt and prompt != made_up:
            columns["other_prompt"] = "prompt"
    if "math_answer" in functions and "solution" in names:
        columns |= {"answer": "solution"} | (
            {"other_answer": "answer"} if "answer" in names else {}
        )
    if any(map(is_reference, functions)):  # Users' functions ask for a column by its old name.
        columns |= {n: n for n in (column, columns.get("answer")) if n and n != "prompt"}
    return columns


def _rewards(config: Converter) -> list[dict[str, Any]]:
    entries = [_reward(config, name) for name in config.take("reward_funcs", [], Several[str])]
    if model := config.take("reward_model_name_or_path"):
        entries.insert(0, {"fn": "reward_model", "args": {"model_id": model}})
    weights = config.take("reward_weights", [1.0] * len(entries), list[Float])
    if not entries:
        config.notes.append("Set rewards: the file names none.")
        config.leave_out("reward_weights", f"give your rewards the weights {weights}")
    elif len(weights) != len(entries):
        raise InputError(f"reward_weights has {len(weights)} weights for {len(entries)} rewards.")
    return [
        entry | ({"weight": weight} if weight != 1 else {})
        for entry, weight in zip(entries, weights, strict=False)
    ]


def _reward(config: Converter, name: str) -> dict[str, Any]:
    module, _, function = name.rpartition(".")
    if (not module or module.startswith("trl.rewards")) and function in REWARDS:
        return REWARDS[function]
    if name == "soft_overlong_punishment":  # open-r1's
        options = {"max_length": config.take("max_completion_len", 16384, Count)}
        options["buffer"] = config.take("soft_punish_cache", 4096, Count)
        return {"fn": "soft_length_penalty", "args": options}
    if name in rewards.__all__:
        return {"fn": name}
    if not module:
        config.notes.append(f"Put the reward {name} in my_rewards.py, as a function of that name.")
    return {"fn": f"{module.replace('.', '/') or 'my_rewards'}.py:{function}"}


def in_steps(config: Converter, names: str, amount: float, total: int | None) -> int:
    """An amount as optimizer steps. TRL reads one below 1 as a share of the run's `total`."""
    if not 0 < amount < 1:
        return math.ceil(amount)
    if total is None:
        config.leave_out(names, "it is a share of the run, whose length isn't known")
    return math.ceil(amount * (total or 0))


def _total_steps(config: Converter, steps: int) -> int | None:
    return config.keys["iterations"] * steps if "iterations" in config.keys else None


def _schedule(config: Converter, steps: int, rows: Rows | None) -> None:
    keys, epochs = config.keys, config.take("num_train_epochs", 3, NonNegative)
    if (length := config.take("max_steps", -1, Int)) > 0:
        keys["iterations"] = math.ceil(length / steps)
        config.leave_out("num_train_epochs", "max_steps ends the run")
    else:
        config.set_length("num_train_epochs", epochs, rows)
    rate_schedule(config, _total_steps(config, steps))


def rate_schedule(config: Converter, total: int | None) -> None:
    keys = config.keys
    keys["lr_scheduler_type"] = config.choose("lr_scheduler_type", "linear", SCHEDULES)
    schedule = config.take("lr_scheduler_type", "linear")
    if schedule.endswith("min_lr"):
        config.notes.append(f"lr_scheduler_type is cosine, which falls to 0, for {schedule}.")
    if schedule == "constant":
        config.leave_out("warmup_steps warmup_ratio", "TRL's constant schedule never warms up")
    elif amount := config.take("warmup_steps", 0, NonNegative):
        keys["warmup_steps"] = in_steps(config, "warmup_steps", amount, total)
        config.leave_out("warmup_ratio", "warmup_steps is set")
    else:
        ratio = config.take("warmup_ratio", 0, NonNegative)
        keys["warmup_steps"] = in_steps(config, "warmup_ratio", ratio, total)


def step_interval(
    config: Converter,
    names: tuple[str, str],  # of the amount, and of the strategy
    default: tuple[float, str],
    total: int | None,
    epoch: int | None,
) -> int | None:
    """Reads how many optimizer steps lie between two saves, or two evaluations."""
    strategy = config.take(names[1], default[1])
    if strategy == "steps":
        amount = config.take(names[0], default[0], NonNegative)
        return in_steps(config, names[0], amount, total) or None
    config.leave_out(names[0], "the strategy isn't steps")
    if strategy == "epoch" and epoch:
        return epoch
    if strategy == "epoch":
        config.leave_out(names[1], "an epoch's length isn't known")
    elif strategy not in ("no", False):
        config.leave_out(names[1], "use checkpoint_interval and metric_for_best_model")
    return None


def _checkpoints_and_evaluation(config: Converter, steps: int, rows: Rows | None) -> None:
    keys = config.keys

    def interval(names: tuple[str, str], default: tuple[float, str]) -> int | None:
        epoch = config.epoch_length(rows) * steps if rows else None
        amount = step_interval(config, names, default, _total_steps(config, steps), epoch)
        return amount and math.ceil(amount / steps)

    keys["checkpoint_interval"] = interval(*SAVING)
    alike = "eval_on_start num_generations_eval metric_for_best_model greater_is_better"
    strategy = config.take(names := "eval_strategy evaluation_strategy", "no")
    if strategy in ("no", False):
        config.leave_out(f"{alike} eval_steps load_best_model_at_end", "eval_strategy is no")
        return
    if "dataset" not in keys:
        config.leave_out(f"{alike} {names}", "set eval_dataset first")
        return
    keys["eval_dataset"] = keys["dataset"] | {"split": config.take("dataset_test_split", "test")}
    keys["evaluation_interval"] = interval(
        ("eval_steps", names), (config.take("logging_steps", 10, Float), "no")
    )
    config.leave_out("logging_steps", NEEDLESS["logging_steps"])
    config.copy(*alike.split(), eval_on_start=False, num_generations_eval=keys["num_generations"])
    keys["eval_temperature"] = keys.get("temperature", 1.0)
    if config.take("load_best_model_at_end", False, bool):
        keys.setdefault("metric_for_best_model", "reward")
    if metric := keys.get("metric_for_best_model"):
        keys["metric_for_best_model"] = metric.removeprefix("eval_")
