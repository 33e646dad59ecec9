"""Stops a run in which none of a part's prompts fits, or none of its completions works."""

from collections import Counter
from itertools import islice
from math import inf

from env_runners.records import Dropped
from learner.driver.dispatcher import Dispatcher
from learner.driver.failure_streak import FailureStreak
from learner.plan.plan import Plan
from learner.plan.task_parts import within
from learner.records import Progress, SampledGroup

MAX_AGENTS_TOO_LONG = 100  # in a row; each group of those has started its processes to find out


class FailureMonitor:
    def __init__(self, plan: Plan, dispatcher: Dispatcher) -> None:
        self._plan, self._dispatcher = plan, dispatcher
        self._too_long: Counter[str] = Counter()  # in a row, by part
        self._streaks = {name: FailureStreak(p.episode_config) for name, p in plan.parts.items()}

    def add(self, outcome: SampledGroup | Dropped) -> None:
        part = self._plan.parts[outcome.task.part]
        with within(part.name, part.mixed):
            if isinstance(outcome, SampledGroup):
                self._too_long[part.name] = 0
                self._streaks[part.name].add(outcome.summary)
                return
            self._too_long[part.name] += 1
            limit = MAX_AGENTS_TOO_LONG if part.episode_config.agent else inf
            if self._too_long[part.name] >= min(part.training.patience, limit):
                raise part.training.too_long_error(outcome.detail)

    def end_iteration(self, after: Progress) -> None:
        """Samples a failing part's next tasks until a completion works, or `add` stops the run.

        Their groups are thrown away, so that failures never change which prompts a batch has.
        """
        plan, dispatcher = self._plan, self._dispatcher
        for name, streak in self._streaks.items():
            if streak.end_iteration():
                source = plan.training.sources[name]
                start = after.parts[name]["cursor"] if after.parts else after.cursor
                tasks = (plan.at_iteration(one, after.iteration - 1) for one in source.tasks(start))
                while more := streak.to_try(source.group_size):
                    dispatcher.collect(dispatcher.submit(islice(tasks, more)), self.add)
