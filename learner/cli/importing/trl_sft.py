"""Converts TRL's `SFTConfig`, and the arguments that `trl sft` adds."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from learner.cli.importing import trl
from learner.cli.importing.converter import Converter
from learner.settings.keys import Count, Int, NonNegative
from learner.settings.validation import Settings

COPIED = """
    model_name_or_path weight_decay adam_beta1 adam_beta2 gradient_checkpointing seed output_dir
    save_total_limit
"""
ONLY_SFT = """
    packing packing_strategy eval_packing padding_free max_length max_seq_length dataset_text_field
    dataset_kwargs completion_only_loss assistant_only_loss eos_token truncation_mode
"""
ONLY_GRPO = re.compile(r"reward_.*|num_generations|max_completion_length|beta|use_vllm|epsilon")


def is_sft_config(path: Path, values: Mapping[str, Any]) -> bool:
    """Goes by the keys. A file with only those that both trainers have goes by its name."""
    if any(ONLY_GRPO.fullmatch(str(key)) for key in values):
        return False
    return bool(values.keys() & ONLY_SFT.split()) or "sft" in path.stem.lower()


def convert(config: Converter) -> None:
    keys = config.keys
    config.copy(*COPIED.split(), seed=42, save_total_limit=None)
    trl.model_and_optimizer(config)
    keys["iterations"] = 0
    config.notes.append(
        "This only fine-tunes. For GRPO after it, set dataset and rewards, and raise iterations."
    )
    keys["demonstration_lr"] = config.take("learning_rate", 2e-5, NonNegative)
    rows = trl.named_dataset(config, "demonstrations")
    epoch = _batch_size(config, len(rows) if rows else None)
    total = _length(config, epoch)
    trl.rate_schedule(config, total)
    keys["checkpoint_interval"] = trl.step_interval(config, *trl.SAVING, total, epoch)
    _tokens(config)
    config.leave_out(
        "eval_strategy evaluation_strategy eval_steps do_eval eval_on_start dataset_test_split "
        "metric_for_best_model greater_is_better load_best_model_at_end",
        "evaluation samples and scores replies, so it needs eval_dataset and rewards",
    )


def _batch_size(config: Converter, rows: int | None) -> int | None:
    """Sets the batch size, and returns the steps in an epoch."""
    if (devices := config.take("num_processes", None, Count)) is None:
        config.notes.append("The batch is that of one GPU. For more, import with num_processes=N.")
    elif devices > 1:
        config.keys["total_gpus"] = devices
    size = config.take("per_device_train_batch_size", 8, Count) * (devices or 1)
    size *= config.take("gradient_accumulation_steps", 1, Count)
    config.keys["demonstration_batch_size"] = size
    return math.ceil(rows / size) if rows else None


def _length(config: Converter, epoch: int | None) -> int | None:
    """Sets the number of epochs, and returns the run's steps."""
    epochs, steps = (
        config.take("num_train_epochs", 3, NonNegative),
        config.take("max_steps", -1, Int),
    )
    if steps > 0 and epoch:
        epochs = math.floor(steps / epoch * 1e6) / 1e6  # or it would round up to a further step
        config.leave_out("num_train_epochs", "max_steps ends the run")
    elif steps > 0:
        config.leave_out("max_steps", "set demonstration_epochs to max_steps * the batch / rows")
    config.keys["demonstration_epochs"] = epochs
    return math.ceil(epochs * epoch) if epoch else None


def _tokens(config: Converter) -> None:
    """Reports where other tokens are trained than in TRL."""
    if limit := config.take("max_length max_seq_length", None, Count):
        reply = min(Settings().max_completion_length, limit // 2)
        config.keys |= {"max_prompt_length": limit - reply, "max_completion_length": reply}
        config.notes.append(
            f"The two lengths add up to max_length. A row of over {limit} tokens is passed over, "
            "where TRL would cut it."
        )
    if not (
        config.take("assistant_only_loss", False, bool)
        | config.take("completion_only_loss", False, bool)
    ):
        config.notes.append("Only replies are trained on. On messages, TRL trained on all tokens.")
    if config.take("packing", False, bool):
        config.leave_out("packing", "a batch counts rows, where TRL's counted packs of several")
    config.leave_out(
        "packing_strategy eval_packing padding_free pad_to_multiple_of pad_token",
        "a batch is never padded",
    )
    config.leave_out(
        "dataset_text_field", "plain text has no reply; give messages, or prompt and completion"
    )
    config.leave_out(
        "eos_token", "a reply ends with the token that the chat template closes it with"
    )
    config.choose("loss_type", "nll", dict.fromkeys(("nll", "chunked_nll")))
