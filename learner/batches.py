"""The training stream: which groups make up each iteration."""

from collections import deque
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from env_runners.records import Group
from learner.checkpoints import Progress
from learner.plan import Plan
from learner.sampler import Sampler


class Batch(NamedTuple):
    groups: list[Group]
    cursor: int  # the number of the first task after this batch
    too_long: int  # rows passed over
    replaced: list[Group]  # by dynamic sampling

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

    def take(self, iteration: int) -> Batch:
        settings, total = self._plan.settings, self._plan.recipe.iterations
        size = settings.prompts_per_iteration
        ahead = size * max(0, min(settings.max_staleness, total - iteration - 1))
        kept: list[Group] = []
        flat: list[Group] = []
        for _ in range(1 + settings.dynamic_sampling_rounds):
            needed = size - len(kept)
            tasks = islice(self._tasks, max(0, needed + ahead - len(self._issued)))
            self._issued += self._sampler.submit(
                replace(task, step=iteration, max_steps=total) for task in tasks
            )
            for group in self._sampler.collect([self._issued.popleft() for _ in range(needed)]):
                (kept if is_informative(group) else flat).append(group)
            if len(kept) == size:
                break
        # Out of tries, groups with nothing to teach keep the batch at its size.
        filling = size - len(kept)
        groups = sorted(kept + flat[:filling], key=lambda group: group.task.number)
        start, self._cursor = self._cursor, 1 + max(group.task.number for group in kept + flat)
        too_long = self._cursor - start - len(kept) - len(flat)
        return Batch(groups, self._cursor, too_long, flat[filling:])
