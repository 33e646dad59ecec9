"""Reads and checks a run's demonstrations, and says what is left out of them."""

import logging
from collections.abc import Iterator, Mapping

from env_runners.prompts.chat import Chat
from learner.data.demonstration_layouts import DemonstrationReader
from learner.data.demonstrations import KEY, Demonstrations, prompts_of
from learner.data.held_out import held_out_among
from learner.data.rows import read_rows
from learner.data.task_stream import TaskSource
from learner.settings.validation import Settings
from learner.storage.passing_rollouts import passing_rollouts
from rewards.base.errors import InputError


def check_keys(settings: Settings) -> None:
    """Refuses keys under which a run, or its demonstrations, would train on nothing."""
    if settings.demonstrations is None:
        if settings.iterations == 0:
            raise InputError("iterations is 0, but demonstrations isn't set. Change either.")
    elif not settings.demonstration_epochs and not (
        settings.demonstration_weight and settings.iterations != 0
    ):
        raise InputError(
            "demonstration_epochs is 0, so the demonstrations would never be trained on. Raise it, "
            "or set demonstration_weight for the iterations that sample."
        )


def load(
    settings: Settings, chat: Chat, limit: int, sets: Mapping[str, TaskSource]
) -> Demonstrations:
    """Reads the demonstrations. Those of a held-out set's prompts are passed over."""
    rows = read_rows(settings.demonstrations, KEY, DemonstrationReader, read_run=passing_rollouts)
    held_out = held_out_among(prompts_of(rows, chat), sets)
    if len(held_out) == len(rows):
        raise InputError(
            f"{KEY}: all of their prompts are in eval_dataset, whose scores would then not be held "
            "out. Give eval_dataset rows of its own."
        )
    return Demonstrations(rows, chat, settings, limit, held_out)


def notes(demonstrations: Demonstrations, settings: Settings) -> Iterator[tuple[int, str]]:
    """Yields a log level and a message for each thing that the user may not expect."""
    rows = demonstrations.rows
    if too_long := demonstrations.too_long:
        examples = ", ".join(rows[index].origin for index in too_long[:3])
        message = (
            f"{KEY}: {len(too_long):,} of {len(rows):,} have over {demonstrations.limit:,} tokens, "
            f"and are passed over, such as {examples}. The limit is max_prompt_length plus "
            "max_completion_length, or by default the model's context."
        )
        yield logging.WARNING, message
    if count := demonstrations.held_out:
        yield logging.INFO, f"{KEY}: {count:,} have a prompt of eval_dataset. Training skips them."
    limit = max(keys.max_completion_length for _, keys in settings.parts().values())
    cut = int((demonstrations.longest_replies > limit).sum())
    if settings.needs_engine and 10 * cut > len(demonstrations.usable):
        message = (
            f"{KEY}: {cut:,} of {len(demonstrations.usable):,} have a reply of over "
            f"max_completion_length ({limit}) tokens. They are trained on whole, but the model's "
            "own replies of that length will be cut off. Raise it."
        )
        yield logging.WARNING, message
