"""Issues tasks, and gathers their groups into each iteration's train batch."""

from itertools import count

from learner.data.row_history import RowHistory
from learner.driver.advantages import AdvantageEstimator
from learner.driver.dispatcher import Dispatcher
from learner.driver.failure_monitor import FailureMonitor
from learner.driver.screening import Screener
from learner.driver.task_window import TaskWindow
from learner.plan.plan import Plan
from learner.records import Progress, SampledGroup, TrainBatch


class BatchBuilder:
    """Keeps up to `max_staleness` batches of tasks ahead, which bounds staleness and memory."""

    def __init__(
        self,
        plan: Plan,
        estimator: AdvantageEstimator,
        dispatcher: Dispatcher,
        history: RowHistory,
        start: Progress,
    ) -> None:
        self._plan, self._estimator = plan, estimator
        self._window = TaskWindow(plan, dispatcher, history, start)
        self._screener = Screener(plan, dispatcher, history)
        self._monitor = FailureMonitor(plan, dispatcher)

    def take(self, progress: Progress) -> TrainBatch:
        plan, window, screener = self._plan, self._window, self._screener
        settings, iteration = plan.settings, progress.iteration
        size = settings.prompts_per_iteration
        ahead = size * max(0, min(settings.max_staleness, plan.iterations - iteration - 1))
        selections, sampled = screener.selections(progress), []
        kept: list[SampledGroup] = []
        flat: list[SampledGroup] = []  # with equal rewards
        for rounds in count():
            # A prompt that is too long is always replaced, a flat group while rounds are left.
            needed = size - len(kept if rounds <= settings.dynamic_sampling_rounds else kept + flat)
            if needed <= 0:
                break
            window.fill(needed + ahead, iteration, selections)
            screener.issue(selections, window.front, iteration)
            sampled += (taken := window.take(needed, iteration, self._monitor.add))
            for group in (one for _, one in taken if isinstance(one, SampledGroup)):
                has_signal = plan.parts[group.task.part].has_signal(group.summary)
                (kept if has_signal else flat).append(group)
        sampled += (screened := screener.collect())
        screens = [one.summary for _, one in screened if isinstance(one, SampledGroup)]
        after, too_long, skipped = window.advance(progress)
        too_long += len(sampled) - len(kept) - len(flat) - len(screens)
        tokens = sum(one.tokens for one in (*screens, *(group.summary for group in kept + flat)))
        after = after._replace(iteration=iteration + 1, num_tokens=progress.num_tokens + tokens)
        self._monitor.end_iteration(after)
        # Out of tries, groups with nothing to teach keep the batch at its size.
        filling = size - len(kept)
        groups = sorted(kept + flat[:filling], key=lambda group: group.task.number)
        advantages = self._estimator([g.task for g in groups], [g.summary for g in groups])
        replaced = [group.summary for group in flat[filling:]]
        results = screener.results(sampled, iteration)
        return TrainBatch(groups, advantages, after, too_long, replaced, skipped, screens, results)
