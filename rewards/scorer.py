"""Scores a group with every reward function."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rewards.base.errors import InputError
from rewards.failure_score import with_failure_score
from rewards.records import RewardRequest, Scores
from rewards.specs import Reward
from rewards.workers.function_call import Outcome
from rewards.workers.pool import Pool, Worker

MAX_ASYNC_WORKERS = 16

# By an async function's name, or "" for all sync ones, and by capacity.
Pools = dict[tuple[str, int], Pool]


@dataclass
class _Function:
    reward: Reward
    pool: Pool
    format: str
    has_failed: bool = False


class Scorer:
    """Scores groups in worker processes. It is thread-safe.

    Sync functions share `workers` processes, and each async one has its own. Scorers that are given
    the same `pools` share those processes, and must be closed together.
    """

    def __init__(
        self, rewards: Sequence[Reward], timeout_s: float, workers: int, pools: Pools | None = None
    ) -> None:
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self.weights = {reward.name: reward.weight for reward in rewards}
        pools = {} if pools is None else pools
        self._functions = []
        for reward in rewards:
            name, size = (reward.name, reward.concurrency) if reward.concurrency else ("", workers)
            pool = pools.setdefault((name, size), Pool(size))
            self._functions.append(_Function(reward, pool, reward.format))
        threading.Thread(target=self._warm_up, daemon=True).start()

    def score(self, request: RewardRequest, strict: bool = False) -> Scores:
        """Score one group. With `strict`, the first failure raises InputError."""
        scores = Scores.empty(self.weights, len(request.completions))
        failed: set[int] = set()
        reports = {}
        for function in self._functions:
            reward = function.reward
            with function.pool.borrow(_cost(reward, len(request.completions))) as worker:
                outcomes = self._call_or_split(function, worker, request, strict, scores.notes)
            own = [index for index, outcome in enumerate(outcomes) if outcome.failure]
            _add_scores(scores, reward, outcomes, own)
            if own:
                failed.update(own)
                reports[reward.name] = _report(reward, request, outcomes[own[0]])
        if not failed:
            return scores
        return replace(
            scores,
            totals=with_failure_score(scores.totals, failed),
            failed={index: scores.totals[index] or 0.0 for index in failed},
            failure=reports[max(reports, key=scores.failures.__getitem__)],
        )

    @property
    def deadline(self) -> float:
        """The latest deadline of a running call, by `time.monotonic`."""
        return max((w.deadline for f in self._functions for w in f.pool.workers), default=0.0)

    def close(self) -> None:
        for function in self._functions:
            function.pool.close()

    def _warm_up(self) -> None:
        for function in self._functions:
            function.pool.warm_up(function.reward)

    def _call_or_split(
        self,
        function: _Function,
        worker: Worker,
        request: RewardRequest,
        strict: bool,
        notes: list[str],
    ) -> list[Outcome]:
        """Call a function on the whole group and, if that fails, on each completion alone."""
        whole = self._call(function, worker, request)
        if not whole.failure:
            return [whole]
        report = _report(function.reward, request, whole)
        if strict:
            raise InputError(report)
        with self._lock:
            if not function.has_failed:
                notes.append(
                    f"{report}\nCompletions that also fail alone score 0, or their group's lowest "
                    f"reward if that is negative; see rewards/{function.reward.name}/failures."
                )
            function.has_failed = True
        singles = (replace(request, completions=[one]) for one in request.completions)
        return [self._call(function, worker, one) for one in singles]

    def _call(self, function: _Function, worker: Worker, request: RewardRequest) -> Outcome:
        reward = function.reward
        outcome = worker.call(reward, request, function.format, self._timeout_s)
        if form := outcome.call_again_as:
            if form == "messages":
                function.format = form
            outcome = worker.call(reward, request, form, self._timeout_s)
        if outcome.mistake:
            raise InputError(f"Reward {reward.name}, on {request.origin}, {outcome.mistake}")
        return outcome


def _report(reward: Reward, request: RewardRequest, outcome: Outcome) -> str:
    return f"Reward {reward.name}, on {request.origin}, {outcome.failure}"


def _cost(reward: Reward, size: int) -> int:
    """Return the pool capacity that a call takes: 1 if sync, or its completions if async."""
    if not reward.concurrency:
        return 1
    return min(max(size, math.ceil(reward.concurrency / MAX_ASYNC_WORKERS)), reward.concurrency)


def _add_scores(scores: Scores, reward: Reward, outcomes: list[Outcome], failed: list[int]) -> None:
    values = [score for o in outcomes for score in ([None] if o.failure else o.scores)]
    scores.by_function[reward.name] = with_failure_score(values, failed, reward.weight)
    scores.failures[reward.name] = len(failed)
    for index, value in enumerate(values):
        if value is not None:
            scores.totals[index] = (scores.totals[index] or 0.0) + reward.weight * value
    for outcome in outcomes:
        for name, logged in outcome.metrics.items():
            scores.metrics.setdefault(name, []).extend(logged)
    for column in dict.fromkeys(column for outcome in outcomes for column in outcome.extras):
        cells: list[Any] = [cell for o in outcomes for cell in o.extras.get(column, [None])]
        scores.extras[f"{reward.name}/{column}" if column in scores.extras else column] = cells
