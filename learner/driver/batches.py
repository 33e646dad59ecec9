"""The training stream: which groups make up each iteration."""

from collections import Counter, deque
from dataclasses import replace
from itertools import count, islice

from env_runners.records import Dropped, Group
from learner.driver.sampler import Sampler
from learner.plan.plan import Plan
from learner.records import Progress, TrainBatch
from rewards.errors import InputError

MAX_FAILED_IN_A_ROW = 16  # groups


class Batches:
    """Trains tasks in the order of their numbers, so one number says where a run stands.

    Tasks are issued up to `max_staleness` batches ahead, which bounds both staleness and memory.
    """

    def __init__(self, plan: Plan, sampler: Sampler, start: Progress) -> None:
        self._plan, self._sampler = plan, sampler
        self._tasks = plan.training.tasks(start.cursor)
        self._issued: deque[int] = deque()
        self._streak: Counter[str] = Counter()

    def take(self, progress: Progress) -> TrainBatch:
        settings, total = self._plan.settings, self._plan.recipe.iterations
        size, (iteration, cursor, tokens) = settings.prompts_per_iteration, progress
        ahead = size * max(0, min(settings.max_staleness, total - iteration - 1))
        kept: list[Group] = []
        flat: list[Group] = []
        failed: list[Dropped] = []
        for rounds in count():
            # A dropped task is always replaced. A flat group is only while rounds are left.
            needed = size - len(kept if rounds <= settings.dynamic_sampling_rounds else kept + flat)
            if needed <= 0:
                break
            tasks = islice(self._tasks, max(0, needed + ahead - len(self._issued)))
            timed = (replace(task, step=iteration, max_steps=total) for task in tasks)
            self._issued += self._sampler.submit(timed)
            for outcome in self._sampler.collect([self._issued.popleft() for _ in range(needed)]):
                cursor = outcome.task.number + 1
                self._watch(outcome)
                if isinstance(outcome, Group):
                    (kept if outcome.is_informative else flat).append(outcome)
                    tokens += sum(len(p.ids) for episode in outcome.episodes for p in episode.paths)
                elif outcome.reason == "failed":
                    failed.append(outcome)
        # Out of tries, groups with nothing to teach keep the batch at its size.
        filling = size - len(kept)
        groups = sorted(kept + flat[:filling], key=lambda group: group.task.number)
        advantages = self._plan.recipe.advantages([group.rewards for group in groups])
        too_long = cursor - progress.cursor - len(kept) - len(flat) - len(failed)
        after = Progress(iteration + 1, cursor, tokens)
        return TrainBatch(groups, advantages, after, too_long, flat[filling:], failed)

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
