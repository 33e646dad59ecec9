"""The training stream: which groups make up each iteration."""

from collections import Counter, deque
from dataclasses import replace
from itertools import count, islice
from math import inf

from env_runners.records import Dropped
from learner.driver.sampler import Sampler
from learner.plan.parts import within
from learner.plan.plan import Plan
from learner.records import PartPlaces, Progress, Sampled, TrainBatch
from rewards.errors import InputError

MAX_FAILED_IN_A_ROW = 16  # groups
MAX_AGENTS_TOO_LONG = 100  # in a row; each group of those has started its processes to find out


class Batches:
    """Trains tasks in the order of their numbers, so a `Progress` says where a run stands.

    Tasks are issued up to `max_staleness` batches ahead, which bounds both staleness and memory.
    """

    def __init__(self, plan: Plan, sampler: Sampler, start: Progress) -> None:
        self._plan, self._sampler = plan, sampler
        self._tasks = plan.training.tasks(start)
        self._issued: deque[tuple[int, PartPlaces | None]] = deque()  # tickets, and what follows
        self._streaks: dict[str, Counter[str]] = {name: Counter() for name in plan.parts}

    def take(self, progress: Progress) -> TrainBatch:
        settings, total = self._plan.settings, self._plan.recipe.iterations
        size, (iteration, cursor, tokens, places) = settings.prompts_per_iteration, progress
        ahead = size * max(0, min(settings.max_staleness, total - iteration - 1))
        kept: list[Sampled] = []
        flat: list[Sampled] = []
        failed: list[Dropped] = []
        for rounds in count():
            # A dropped task is always replaced. A flat group is only while rounds are left.
            needed = size - len(kept if rounds <= settings.dynamic_sampling_rounds else kept + flat)
            if needed <= 0:
                break
            new = list(islice(self._tasks, max(0, needed + ahead - len(self._issued))))
            tasks = (replace(task, step=iteration, max_steps=total) for task, _ in new)
            self._issued += zip(self._sampler.submit(tasks), (then for _, then in new), strict=True)
            due = [self._issued.popleft() for _ in range(needed)]
            places = due[-1][1]
            for outcome in self._sampler.collect([ticket for ticket, _ in due]):
                cursor = outcome.task.number + 1
                self._watch(outcome)
                if isinstance(outcome, Sampled):
                    teaches = self._plan.parts[outcome.task.part].teaches(outcome.outline)
                    (kept if teaches else flat).append(outcome)
                    tokens += outcome.outline.tokens
                elif outcome.reason == "failed":
                    failed.append(outcome)
        # Out of tries, groups with nothing to teach keep the batch at its size.
        filling = size - len(kept)
        groups = sorted(kept + flat[:filling], key=lambda group: group.task.number)
        advantages = self._plan.credit([g.task for g in groups], [g.outline for g in groups])
        too_long = cursor - progress.cursor - len(kept) - len(flat) - len(failed)
        after = Progress(iteration + 1, cursor, tokens, places)
        replaced = [group.outline for group in flat[filling:]]
        return TrainBatch(groups, advantages, after, too_long, replaced, failed)

    def _watch(self, outcome: Sampled | Dropped) -> None:
        """Stops a run that would otherwise replace a part's tasks for ever."""
        part = self._plan.parts[outcome.task.part]
        streak = self._streaks[part.name]
        if isinstance(outcome, Sampled):
            streak.clear()
            return
        streak[outcome.reason] += 1
        with within(part.name, part.mixed):
            if streak["failed"] >= MAX_FAILED_IN_A_ROW:
                what = "agent" if part.rules.agent else "env"
                raise InputError(f"The {what} keeps failing. The latest: {outcome.detail}")
            patience = part.training.patience
            if streak["too_long"] >= min(
                patience, MAX_AGENTS_TOO_LONG if part.rules.agent else inf
            ):
                raise part.training.nothing_fits(outcome.detail)
