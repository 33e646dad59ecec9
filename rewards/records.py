"""The scorer's request and result records."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class ScoredCompletion(NamedTuple):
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
    completions: list[ScoredCompletion]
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
    weights: dict[str, float] = field(default_factory=dict)
    # The completions on which a function failed, by index, with what the other functions gave them.
    failed: dict[int, float] = field(default_factory=dict)
    failure: str = ""  # what went wrong in the function that failed most

    @classmethod
    def empty(cls, weights: dict[str, float], size: int) -> "Scores":
        """Make the scores of a group that no function has scored yet."""
        nothing: list[float | None] = [None] * size
        by_function = {name: [*nothing] for name in weights}
        return cls(nothing, by_function, dict.fromkeys(weights, 0), weights=weights)

    def plus(self, name: str, weight: float, scores: list[float | None]) -> "Scores":
        """Add the scores of one more function, which didn't fail."""
        pairs = zip(self.totals, scores, strict=True)
        return replace(
            self,
            totals=[total if s is None else (total or 0.0) + weight * s for total, s in pairs],
            by_function=self.by_function | {name: scores},
            weights=self.weights | {name: weight},
            failed={n: earned + weight * (scores[n] or 0.0) for n, earned in self.failed.items()},
        )

    def scatter(self, indices: list[int], size: int) -> "Scores":
        """Scatter these scores to `indices` in a group of `size`, with None elsewhere."""

        def spread(values: list[Any]) -> list[Any]:
            given = dict(zip(indices, values, strict=True))
            return [given.get(index) for index in range(size)]

        return replace(
            self,
            totals=spread(self.totals),
            by_function={name: spread(scores) for name, scores in self.by_function.items()},
            extras={name: spread(cells) for name, cells in self.extras.items()},
            failed={indices[index]: earned for index, earned in self.failed.items()},
        )
