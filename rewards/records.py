"""What goes into scoring and what comes out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """One completion, in each form that a function may ask for."""

    text: str
    messages: list[dict]
    replies: list[list[int]]  # the sampled ids of each turn
    cut: bool = False  # A reply reached `max_completion_length`.


@dataclass(frozen=True)
class RewardRequest:
    """One group: a dataset row and its completions."""

    origin: str  # such as "train.jsonl line 12"
    prompt: str  # the plain prompt, or a chat prompt's last user message
    prompt_messages: list[dict]
    completions: list[Answer]
    columns: dict[str, Any]  # the row's other columns, one value each
    step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    max_completion_length: int = 0


@dataclass(frozen=True)
class Scores:
    """A group's rewards, in the order of its completions."""

    totals: list[float | None]  # weighted sum; None only where every function gave None
    by_function: dict[str, list[float | None]]
    failures: dict[str, int]  # completions that timed out, crashed or raised, by function
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from log_metric
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from log_extra, JSON-safe
    notes: list[str] = field(default_factory=list)  # things to tell the user
