"""The training stream: which groups make up each iteration."""

from collections import Counter, deque
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from env_runners.records import Dropped, Group
from learner.driver.sampler import Sampler
from learner.plan.plan import Plan
from learner.storage.checkpoints import Progress
from rewards.errors import InputError

MAX_FAILED_IN_A_ROW = 16  # groups


class TrainBatch(NamedTuple):
    groups: list[Group]
    cursor: int  # the number of the first task after this batch
    too_long: int  # rows passed over
    replaced: list[Group]  # by dynamic sampling
    failed: list[Dropped]

    def advance(self, progress: Progress) -> Progress:
        tokens = sum(
            len(t.ids) for group in self.groups + self.replaced for t in group.trajectories
        )
        return Progress(progress.iteration + 1, self.cursor, progress.num_tokens + tokens)


def is_informative(group: Group) -> bool:
    return len({reward for reward in group.rewards if reward is not None}) > 1


class Batches:
    """Trains tasks in the order of their numbers, so one number says where a run stands.

    Tasks are issued up to `max_staleness` batches ahead, which bounds both staleness and memory.
    """

    def __init__(self, plan: Plan, sampler: Sampler, cursor: int) -> None:
        self._plan, self._sampler, self._cursor = plan, sampler, cursor
        self._tasks = plan.training.tasks(cursor)
        self._issued: deque[int] = deque()
        self._streak: Counter[str] = Counter()

    def take(self, iteration: int) -> TrainBatch:
        settings, total = self._plan.settings, self._plan.recipe.iterations
        size = settings.prompts_per_iteration
        ahead = size * max(0, min(settings.max_staleness, total - iteration - 1))
        kept: list[Group] = []
        flat: list[Group] = []
        failed: list[Dropped] = []
        start, rounds = self._cursor, 0
        # A dropped task is always replaced. A flat group is only while rounds are left.
        while len(kept) < size and (
            rounds <= settings.dynamic_sampling_rounds or len(kept + flat) < size
        ):
            needed = (
                size - len(kept) - (len(flat) if rounds > settings.dynamic_sampling_rounds else 0)
            )
            tasks = islice(self._tasks, max(0, needed + ahead - len(self._issued)))
            self._issued += self._sampler.submit(
                replace(task, step=iteration, max_steps=total) for task in tasks
            )
            for outcome in self._sampler.collect([self._issued.popleft() for _ in range(needed)]):
                self._cursor = outcome.task.number + 1
                self._watch(outcome)
                if isinstance(outcome, Group):
                    (kept if is_informative(outcome) else flat).append(outcome)
                elif outcome.reason == "failed":
                    failed.append(outcome)
            rounds += 1
        # Out of tries, groups with nothing to teach keep the batch at its size.
        filling = size - len(kept)
        groups = sorted(kept + flat[:filling], key=lambda group: group.task.number)
        too_long = self._cursor - start - len(kept) - len(flat) - len(failed)
        return TrainBatch(groups, self._cursor, too_long, flat[filling:], failed)

    def _watch(self, outcome: Group | Dropped) -> None:
        """Stops a run that would otherwise replace tasks for ever."""
        if isinstance(outcome, Group):
            self._streak.clear()
            return
        self._streak[outcome.reason] += 1
        if self._streak["failed"] >= MAX_FAILED_IN_A_ROW:
            raise InputError(f"The env keeps failing. The latest: {outcome.detail}")
        if self._streak["too_long"] >= self._plan.training.patience:
            raise self._plan.training.nothing_fits(outcome.detail)
