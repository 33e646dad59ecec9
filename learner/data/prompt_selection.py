"""`prompt_selection: adaptive`: which rows get a group, and which are screened or skipped.

Rows still come in shuffled passes. What decides is the variance to expect in a row's rewards, by
its own record and by those of rows with like prompts. docs/data.md describes the method.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from env_runners.records import Task, derive_seed
from learner.data.prompt_regression import Ridge, trigram_counts
from learner.data.task_stream import TaskSource

RECENT_TASKS = 2048  # The prior is fitted on the latest rows among these that have rewards.
MIN_FITTED_ROWS, MAX_FITTED_ROWS = 4, 128
MIN_PRIOR_SHARE = 0.1  # of the mean variance, so that no kind of prompt is written off
MAX_PRIOR_SAMPLES = 100
DRIFT_ITERATIONS = 20  # What like rows showed this long ago counts 1/e as much.

THRESHOLD = 0.7  # of the variance that is typical of the rows with signal
MIN_CHANCE = 1 / 64  # that a row gets a group in a pass
SCREEN_SHARE, MIN_SCREEN = 1 / 4, 2  # of a group's completions
MIN_YIELD = 1 / 16  # to count on from a screen, which bounds the screening for one batch
MIN_SCREENED_SHARE = 0.9  # of the mean promise of the rows around it
ROWS_AT_ONCE = 64
GOLDEN = (5**0.5 - 1) / 2  # Its multiples' fractions spread evenly, as draws that need no state.


class Prior(NamedTuple):
    """What to expect of a row before its own rewards. For 0 and 1, it is a beta distribution."""

    by_prompt: Ridge  # gives the mean and the variance of a row's rewards
    min_variance: float
    samples: float  # how many of a row's own rewards it counts as: few, if like rows differ much

    @classmethod
    def fit(cls, features: np.ndarray, records: np.ndarray, group_size: int) -> "Prior":
        samples, means, variances = _moments(records)
        ages = (records["iteration"].max() - records["iteration"]) / DRIFT_ITERATIONS
        weights = np.minimum(samples / group_size, 1)
        by_prompt = Ridge.fit(features, np.stack([means, variances], 1), weights, ages)
        within = np.average(variances, weights=weights)
        between = by_prompt.errors[0] - np.average(variances / samples, weights=weights)
        weight = within / max(between, within / MAX_PRIOR_SAMPLES)
        return cls(by_prompt, MIN_PRIOR_SHARE * within, weight)

    def expected_variance(self, features: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Returns the posterior mean of each row's variance of rewards."""
        samples, means, variances = _moments(records)
        mean, variance = self.by_prompt(features).T
        both = samples + self.samples
        before = (self.samples + 1) * np.maximum(variance, self.min_variance)
        apart = samples * self.samples / both * (means - mean) ** 2
        return (before + np.maximum(samples - 1, 0) * variances + apart) / (both + 1)


def _moments(records: np.ndarray) -> list[np.ndarray]:
    return [records[name].astype(float) for name in ("samples", "mean", "variance")]


class Candidate(NamedTuple):
    number: int  # of its task
    row: int
    promise: float  # its expected variance, as a share of the typical one
    doubtful: bool  # It is to be screened first.


@dataclass(frozen=True)
class Selection:
    """One iteration's choice among a part's rows. It follows from the records and the cursor."""

    source: TaskSource
    records: np.ndarray
    prior: Prior
    typical: float  # the expected variance of recent rows, each weighted by its own
    _blocks: dict[int, list[Candidate]] = field(default_factory=dict)

    @classmethod
    def at(cls, source: TaskSource, records: np.ndarray, cursor: int) -> "Selection | None":
        """Returns None while too few rows have rewards, or if none of theirs differ."""
        recent = source.indices(max(0, cursor - min(RECENT_TASKS, 2 * len(records))), cursor)
        recent = np.unique(recent[records["samples"][recent] > 1])
        own = recent[np.argsort(records["iteration"][recent], kind="stable")[-MAX_FITTED_ROWS:]]
        if len(own) < MIN_FITTED_ROWS or not records["variance"][own].any():
            return None
        features = trigram_counts([source.rows[index] for index in own.tolist()])
        prior = Prior.fit(features, records[own], source.group_size)
        variances = prior.expected_variance(features, records[own])
        return cls(source, records, prior, np.average(variances, weights=variances))

    @property
    def _screen_size(self) -> int:
        return max(MIN_SCREEN, int(SCREEN_SHARE * self.source.group_size))

    def _candidates(self, start: int) -> Iterator[Candidate]:
        for block in count(start // ROWS_AT_ONCE):
            if block not in self._blocks:
                self._blocks[block] = self._judge(block * ROWS_AT_ONCE)
            yield from (one for one in self._blocks[block] if one.number >= start)

    def _judge(self, first: int) -> list[Candidate]:
        """Keeps a block's promising rows, and each of the others by a chance that is never 0."""
        source, numbers = self.source, first + np.arange(ROWS_AT_ONCE)
        own = self.records[indices := source.indices(first, first + ROWS_AT_ONCE)]
        features = trigram_counts([source.rows[index] for index in indices.tolist()])
        promise = self.prior.expected_variance(features, own) / self.typical
        chance = np.maximum(MIN_CHANCE, (promise / THRESHOLD) ** 3)
        saving = source.group_size / self._screen_size
        # Where the prompt alone marks a row as worse than others, a screen would add little.
        unknown = (own["epoch"] == 0) & (promise >= MIN_SCREENED_SHARE * promise.mean())
        doubtful = unknown & (promise < THRESHOLD) & (saving >= 2)
        drawn = numbers * GOLDEN % 1 < np.where(doubtful, saving * chance, chance)
        kept = (promise >= THRESHOLD) | (drawn & (own["epoch"] < source.epoch(numbers)))
        columns = (column[kept].tolist() for column in (numbers, indices, promise, doubtful))
        return list(map(Candidate, *columns))

    def chosen(self, start: int) -> Iterator[int]:
        """Yields the numbers of the tasks to train on. A row that screening missed is one."""
        return (one.number for one in self._candidates(start))

    def screens(self, start: int, groups: float, running: Collection[int]) -> Iterator[Task]:
        """Yields small tasks for the doubtful rows ahead, until about `groups` rows should pass.

        `running` has the indices of the rows that are being screened already.
        """
        covered = {*running, *self.source.skipped}
        for one in self._candidates(start):
            if groups <= 0:
                return
            groups -= max(MIN_YIELD, one.promise / 2) if one.doubtful else 1
            if one.doubtful and one.row not in covered:
                covered.add(one.row)
                # With the group's own seed, the completions that got it chosen would be in it.
                task = self.source.task(one.number)
                yield replace(task, size=self._screen_size, seed=derive_seed(task.seed))
