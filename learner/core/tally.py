"""Statistics that add up over micro-batches and ranks, and that NaNs can't spoil."""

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


# How the summaries of several ranks add up.
REDUCERS = {"total": "sum", "finite": "sum", "non_finite": "sum", "low": "min", "high": "max"}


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
        summaries = {}
        for name, parts in self._parts.items():
            total, finite, non_finite, low, high = torch.stack(parts).T.tolist()
            summaries[name] = Summary(sum(total), sum(finite), sum(non_finite), min(low), max(high))
        return summaries
