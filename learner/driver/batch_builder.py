"""The training stream: which groups make up each iteration."""

from collections import Counter, deque
from dataclasses import replace
from itertools import count, islice
from math import inf

from env_runners.records import Dropped
from learner.driver.dispatcher import Dispatcher
from learner.driver.failure_streak import FailureStreak
from learner.plan.plan import Plan
from learner.plan.task_parts import within
from learner.records import PartPlaces, Progress, SampledGroup, TrainBatch

MAX_AGENTS_TOO_LONG = 100  # in a row; each group of those has started its processes to find out


class BatchBuilder:
    """Trains tasks in the order of their numbers, so a `Progress` says where a run stands.

    Tasks are issued up to `max_staleness` batches ahead, which bounds both staleness and memory.
    """

    def __init__(self, plan: Plan, dispatcher: Dispatcher, start: Progress) -> None:
        self._plan, self._dispatcher = plan, dispatcher
        self._tasks = plan.training.tasks(start)
        self._issued: deque[tuple[int, PartPlaces | None]] = deque()  # tickets, and what follows
        self._too_long: Counter[str] = Counter()  # in a row, by part
        self._streaks = {
            name: FailureStreak(part.episode_config) for name, part in plan.parts.items()
        }

    def take(self, progress: Progress) -> TrainBatch:
        settings, total = self._plan.settings, self._plan.recipe.iterations
        size, (iteration, cursor, tokens, places) = settings.prompts_per_iteration, progress
        ahead = size * max(0, min(settings.max_staleness, total - iteration - 1))
        kept: list[SampledGroup] = []
        flat: list[SampledGroup] = []
        for rounds in count():
            # A prompt that is too long is always replaced, a flat group while rounds are left.
            needed = size - len(kept if rounds <= settings.dynamic_sampling_rounds else kept + flat)
            if needed <= 0:
                break
            new = list(islice(self._tasks, max(0, needed + ahead - len(self._issued))))
            tasks = (replace(task, step=iteration, max_steps=total) for task, _ in new)
            self._issued += zip(
                self._dispatcher.submit(tasks), (then for _, then in new), strict=True
            )
            due = [self._issued.popleft() for _ in range(needed)]
            places = due[-1][1]
            for outcome in self._dispatcher.collect([task_id for task_id, _ in due], self._watch):
                cursor = outcome.task.number + 1
                if isinstance(outcome, SampledGroup):
                    teaches = self._plan.parts[outcome.task.part].has_signal(outcome.summary)
                    (kept if teaches else flat).append(outcome)
                    tokens += outcome.summary.tokens
        for name, streak in self._streaks.items():
            if streak.end_iteration():
                self._probe(name, places[name]["cursor"] if places else cursor, iteration)
        # Out of tries, groups with nothing to teach keep the batch at its size.
        filling = size - len(kept)
        groups = sorted(kept + flat[:filling], key=lambda group: group.task.number)
        advantages = self._plan.credit([g.task for g in groups], [g.summary for g in groups])
        after = Progress(iteration + 1, cursor, tokens, places)
        passed_over = cursor - progress.cursor - len(kept) - len(flat)
        too_long = passed_over - self._plan.training.skips(progress, after)
        replaced = [group.summary for group in flat[filling:]]
        return TrainBatch(groups, advantages, after, too_long, replaced)

    def _probe(self, name: str, start: int, step: int) -> None:
        """Plays a part's next tasks until a completion works, or `_watch` stops the run.

        Their groups are thrown away, so that failures never change which prompts a batch has.
        """
        source, total = self._plan.training.sources[name], self._plan.recipe.iterations
        tasks = (replace(task, step=step, max_steps=total) for task in source.tasks(start))
        while more := self._streaks[name].to_try(source.group_size):
            self._dispatcher.collect(self._dispatcher.submit(islice(tasks, more)), self._watch)

    def _watch(self, outcome: SampledGroup | Dropped) -> None:
        """Stops a run in which none of a part's prompts fits, or none of its completions works."""
        part = self._plan.parts[outcome.task.part]
        with within(part.name, part.mixed):
            if isinstance(outcome, SampledGroup):
                self._too_long[part.name] = 0
                self._streaks[part.name].add(outcome.summary)
                return
            self._too_long[part.name] += 1
            patience = min(
                part.training.patience, MAX_AGENTS_TOO_LONG if part.episode_config.agent else inf
            )
            if self._too_long[part.name] >= patience:
                raise part.training.too_long_error(outcome.detail)
