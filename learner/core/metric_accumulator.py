"""Statistics that add up over micro-batches and ranks, and that NaNs can't spoil."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import inf, isfinite
from typing import NamedTuple, cast

import torch
from torch import Tensor


class Stats(NamedTuple):
    """The sum, count and range of the finite values, and a count of the others."""

    total: float
    finite: float
    non_finite: float
    low: float
    high: float

    @property
    def mean(self) -> float:
        return self.total / self.finite


def merge_stats(stats: Iterable[Mapping[str, Stats]]) -> dict[str, Stats]:
    """Combines the statistics of several micro-batches or ranks, by name."""
    by_name: dict[str, list[Stats]] = {}
    for one in stats:
        for name, summary in one.items():
            by_name.setdefault(name, []).append(summary)
    summaries = {}
    for name, rows in by_name.items():
        total, finite, non_finite, low, high = zip(*rows, strict=True)
        summaries[name] = Stats(sum(total), sum(finite), sum(non_finite), min(low), max(high))
    return summaries


class MetricAccumulator:
    """Collects statistics on the device until they are read, so that adding never waits."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, Tensor | Stats]] = []

    def add(self, name: str, values: Tensor, where: Tensor | None = None) -> None:
        if values.numel():
            self._rows.append((name, _stats_tensor(values, where)))

    def note(self, name: str, value: float) -> None:
        """Adds a number that the host has already."""
        finite = Stats(value, 1, 0, value, value)
        self._rows.append((name, finite if isfinite(value) else Stats(0, 0, 1, inf, -inf)))

    def read(self, values: Tensor) -> Stats:
        """Returns the statistics of `values`, and fetches all pending ones in the same wait."""
        self._rows.append(("", _stats_tensor(values, None)))
        self._fetch()
        return cast(Stats, self._rows.pop()[1])

    @contextmanager
    def discard_on_error(self) -> Iterator[None]:
        before = len(self._rows)
        try:
            yield
        except BaseException:
            del self._rows[before:]
            raise

    def _fetch(self) -> None:
        if pending := [row for _, row in self._rows if isinstance(row, Tensor)]:
            fetched = (Stats(*fields) for fields in torch.stack(pending).tolist())
            self._rows = [(n, next(fetched) if isinstance(r, Tensor) else r) for n, r in self._rows]

    def summaries(self) -> dict[str, Stats]:
        self._fetch()
        return merge_stats({name: cast(Stats, row)} for name, row in self._rows)


def _stats_tensor(values: Tensor, where: Tensor | None) -> Tensor:
    values = values.detach().double().flatten()
    where = torch.ones_like(values, dtype=torch.bool) if where is None else where
    finite = values.isfinite() & where
    fields = [
        values.where(finite, 0.0).sum(),
        finite.sum(),
        (where & ~finite).sum(),
        values.where(finite, inf).min(),
        values.where(finite, -inf).max(),
    ]
    return torch.stack(fields)
