"""Statistics that add up over micro-batches and ranks, and that NaNs can't spoil."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Summary(NamedTuple):
    """Of the finite values, but for `non_finite`, which counts the others."""

    total: float
    finite: float
    non_finite: float
    low: float
    high: float

    @property
    def mean(self) -> float:
        return self.total / self.finite


class Tally:
    """Keeps its figures on the device, so that adding never waits for it."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = {}

    def add(self, name: str, values: Tensor, where: Tensor | None = None) -> None:
        values = values.detach().double().flatten()
        if not len(values):
            return
        where = torch.ones_like(values, dtype=torch.bool) if where is None else where
        finite = values.isfinite() & where
        figures = [
            values.where(finite, 0.0).sum(),
            finite.sum(),
            (where & ~finite).sum(),
            values.where(finite, torch.inf).min(),
            values.where(finite, -torch.inf).max(),
        ]
        self._parts.setdefault(name, []).append(torch.stack(figures))

    def summaries(self) -> dict[str, Summary]:
        return {
            name: _combine(Summary(*row) for row in torch.stack(parts).tolist())
            for name, parts in self._parts.items()
        }


def _combine(parts: Iterable[Summary]) -> Summary:
    total, finite, non_finite, low, high = zip(*parts, strict=True)
    return Summary(sum(total), sum(finite), sum(non_finite), min(low), max(high))


def merge(ranks: list[dict[str, Summary]]) -> dict[str, Summary]:
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return {name: _combine(rank[name] for rank in ranks if name in rank) for name in names}
