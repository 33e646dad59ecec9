"""Scoring a group with every reward function, and what happens when one fails."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rewards.errors import InputError
from rewards.records import RewardRequest, Scores
from rewards.specs import Reward
from rewards.workers.calling import Outcome
from rewards.workers.pool import Pool, Worker

WINDOW = 10  # a function that fails on half of this many groups' completions stops the run
MAX_ASYNC_WORKERS = 16


@dataclass
class _Function:
    reward: Reward
    pool: Pool
    format: str
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))  # shares failed
    last_failure: str = ""


class Scorer:
    """Thread-safe. Sync functions share `workers` processes; each async one has its own."""

    def __init__(self, rewards: Sequence[Reward], timeout_s: float, workers: int) -> None:
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        shared = Pool(workers)
        self._functions = [
            _Function(
                reward, Pool(reward.concurrency) if reward.concurrency else shared, reward.format
            )
            for reward in rewards
        ]
        threading.Thread(target=self._warm_up, daemon=True).start()

    def score(self, request: RewardRequest, strict: bool = False) -> Scores:
        """Score one group. With `strict`, the first failure raises InputError."""
        scores = Scores([None] * len(request.completions), {}, {})
        for function in self._functions:
            reward = function.reward
            # The worker is kept through retries, so a hopeless function is found out early.
            with function.pool.borrow(_cost(reward, len(request.completions))) as worker:
                outcomes = self._outcomes(function, worker, request, strict, scores.notes)
            _add(scores, reward, outcomes)
        return scores

    @property
    def due(self) -> float:
        """When the last call that is now open will time out, by `time.monotonic`."""
        return max((w.due for f in self._functions for w in f.pool.workers), default=0.0)

    def close(self) -> None:
        for function in self._functions:
            function.pool.close()

    def _warm_up(self) -> None:
        for function in self._functions:
            # score() meets the same error again, and has someone to tell.
            with contextlib.suppress(InputError, RuntimeError), function.pool.borrow(1) as worker:
                worker.load(function.reward)

    def _outcomes(
        self,
        function: _Function,
        worker: Worker,
        request: RewardRequest,
        strict: bool,
        notes: list[str],
    ) -> list[Outcome]:
        """One outcome for the group or, if that fails, one for each completion."""
        self._stop_if_hopeless(function)
        outcomes = [self._call(function, worker, request)]
        if failure := outcomes[0].failure:
            report = f"Reward {function.reward.name}, on {request.origin}, {failure}"
            if strict:
                raise InputError(report)
            with self._lock:
                if not function.last_failure:
                    notes.append(
                        f"{report}\nCompletions that also fail alone get the group's worst score, "
                        f"and are counted in rewards/{function.reward.name}/failures."
                    )
                function.last_failure = report
            singly = (replace(request, completions=[one]) for one in request.completions)
            outcomes = [self._call(function, worker, one) for one in singly]
        with self._lock:
            function.recent.append(sum(bool(o.failure) for o in outcomes) / len(outcomes))
        self._stop_if_hopeless(function)
        return outcomes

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

    def _stop_if_hopeless(self, function: _Function) -> None:
        with self._lock:
            if sum(function.recent) >= WINDOW / 2:
                raise InputError(
                    f"Reward {function.reward.name} keeps failing: on half or more of the "
                    f"completions in its last {len(function.recent)} groups. The latest failure:\n"
                    f"{function.last_failure}"
                )


def _cost(reward: Reward, size: int) -> int:
    """A sync call takes one worker; an async call takes its completions' share of the limit."""
    if not reward.concurrency:
        return 1
    return min(max(size, math.ceil(reward.concurrency / MAX_ASYNC_WORKERS)), reward.concurrency)


def _add(scores: Scores, reward: Reward, outcomes: list[Outcome]) -> None:
    # With a negative weight the worst score is the highest. With none to go by, all tie at 0.
    given = [score for outcome in outcomes for score in outcome.scores if score is not None]
    worst = (max if reward.weight < 0 else min)(given, default=0.0)
    values = [score for o in outcomes for score in ([worst] if o.failure else o.scores)]
    scores.by_function[reward.name] = values
    scores.failures[reward.name] = sum(bool(outcome.failure) for outcome in outcomes)
    for index, value in enumerate(values):
        if value is not None:
            scores.totals[index] = (scores.totals[index] or 0.0) + reward.weight * value
    for outcome in outcomes:
        for name, logged in outcome.metrics.items():
            scores.metrics.setdefault(name, []).extend(logged)
    for column in dict.fromkeys(column for outcome in outcomes for column in outcome.extras):
        cells: list[Any] = [cell for o in outcomes for cell in o.extras.get(column, [None])]
        scores.extras[f"{reward.name}/{column}" if column in scores.extras else column] = cells
