"""Issues tasks, and gathers their groups into each iteration's train batch."""

from collections import deque
from dataclasses import replace
from itertools import count, islice

from env_runners.records import Dropped
from learner.driver.advantages import AdvantageEstimator
from learner.driver.dispatcher import Dispatcher
from learner.driver.failure_monitor import FailureMonitor
from learner.plan.plan import Plan
from learner.records import PartCursors, Progress, SampledGroup, TrainBatch


class BatchBuilder:
    """Trains tasks in the order of their numbers, so a `Progress` says where a run stands.

    Tasks are issued up to `max_staleness` batches ahead, which bounds both staleness and memory.
    """

    def __init__(
        self, plan: Plan, estimator: AdvantageEstimator, dispatcher: Dispatcher, start: Progress
    ) -> None:
        self._plan, self._estimator, self._dispatcher = plan, estimator, dispatcher
        self._tasks, self._monitor = plan.training.tasks(start), FailureMonitor(plan, dispatcher)
        # Each task's id, and where a mixture's parts stand after it.
        self._issued: deque[tuple[int, PartCursors | None]] = deque()

    def take(self, progress: Progress) -> TrainBatch:
        settings, total, dispatcher = self._plan.settings, self._plan.iterations, self._dispatcher
        size, (iteration, cursor, tokens, cursors) = settings.prompts_per_iteration, progress
        ahead = size * max(0, min(settings.max_staleness, total - iteration - 1))
        kept: list[SampledGroup] = []
        flat: list[SampledGroup] = []  # with equal rewards
        for rounds in count():
            # A prompt that is too long is always replaced, a flat group while rounds are left.
            needed = size - len(kept if rounds <= settings.dynamic_sampling_rounds else kept + flat)
            if needed <= 0:
                break
            new = list(islice(self._tasks, max(0, needed + ahead - len(self._issued))))
            tasks = (replace(task, step=iteration, max_steps=total) for task, _ in new)
            self._issued += zip(dispatcher.submit(tasks), (then for _, then in new), strict=True)
            due = [self._issued.popleft() for _ in range(needed)]
            cursors = due[-1][1]
            for outcome in dispatcher.collect([task_id for task_id, _ in due], self._monitor.add):
                cursor = outcome.task.number + 1
                if not isinstance(outcome, Dropped):
                    has_signal = self._plan.parts[outcome.task.part].has_signal(outcome.summary)
                    (kept if has_signal else flat).append(outcome)
                    tokens += outcome.summary.tokens
        after = Progress(iteration + 1, cursor, tokens, cursors)
        self._monitor.end_iteration(after)
        # Out of tries, groups with nothing to teach keep the batch at its size.
        filling = size - len(kept)
        groups = sorted(kept + flat[:filling], key=lambda group: group.task.number)
        advantages = self._estimator([g.task for g in groups], [g.summary for g in groups])
        passed_over = cursor - progress.cursor - len(kept) - len(flat)
        too_long = passed_over - self._plan.training.skips(progress, after)
        replaced = [group.summary for group in flat[filling:]]
        return TrainBatch(groups, advantages, after, too_long, replaced)
