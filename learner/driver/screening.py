"""Samples a few completions for doubtful rows ahead of training, to fill in their records."""

from collections.abc import Mapping

from learner.data.mixture import Draw
from learner.data.prompt_selection import Selection
from learner.data.row_history import RowHistory
from learner.driver.dispatcher import Dispatcher
from learner.driver.task_window import Outcome
from learner.plan.plan import Plan
from learner.records import Progress, RowResult, SampledGroup

BATCHES_AHEAD = 1.5  # beyond `max_staleness`. The half is for rounds in which few rows pass.


class Screener:
    """Screens for later batches while this one is sampled, so that no iteration has two rounds.

    A screen's completions are never trained on, so they can't bias the group that follows them.
    """

    def __init__(self, plan: Plan, dispatcher: Dispatcher, history: RowHistory) -> None:
        self._plan, self._dispatcher, self._history = plan, dispatcher, history
        self._running: dict[int, Draw] = {}  # by task id

    def selections(self, progress: Progress) -> dict[str, Selection]:
        """Returns a selection for each part whose rows are to be chosen among."""
        settings, training = self._plan.settings, self._plan.training
        if settings.prompt_selection == "shuffle":
            return {}
        cursors = training.cursors(progress)
        made = {
            part: Selection.at(training.sources[part], records, cursors[part])
            for part, records in self._history.records.items()
        }
        return {part: selection for part, selection in made.items() if selection}

    def issue(self, selections: Mapping[str, Selection], front: Progress, iteration: int) -> None:
        """Issues screens for the rows that come after `front`."""
        settings, training = self._plan.settings, self._plan.training
        groups = (settings.max_staleness + BATCHES_AHEAD) * settings.prompts_per_iteration
        for part, selection in selections.items():
            running = {draw.row for draw in self._running.values() if draw.task.part == part}
            start = training.cursors(front)[part]
            tasks = list(selection.screens(start, groups * training.share(part), running))
            timed = (self._plan.at_iteration(task, iteration) for task in tasks)
            draws = (Draw.of(selection.source, task) for task in tasks)
            self._running |= zip(self._dispatcher.submit(timed), draws, strict=True)

    def collect(self) -> list[tuple[Draw, Outcome]]:
        """Returns the finished screens. At staleness 0 it waits for all, so that runs repeat."""
        task_ids = list(self._running)
        if self._plan.settings.max_staleness:
            task_ids = self._dispatcher.finished(task_ids)
        outcomes = self._dispatcher.collect(task_ids) if task_ids else []
        return list(zip(map(self._running.pop, task_ids), outcomes, strict=True))

    def results(self, sampled: list[tuple[Draw, Outcome]], iteration: int) -> list[RowResult]:
        """Returns what groups and screens add to their rows' records."""
        with_rows = (one for one in sampled if one[0].task.part in self._history.records)
        return [self._result(*one, iteration) for one in with_rows]

    def _result(self, draw: Draw, outcome: Outcome, iteration: int) -> RowResult:
        part = self._plan.parts[draw.task.part]
        row = part.name, draw.row, part.training.epoch(draw.position), iteration
        if not isinstance(outcome, SampledGroup):
            return RowResult(*row)
        group = outcome.summary
        tries = sum(score is not None for score in part.graded(group))
        length = sum(group.lengths) / len(group.lengths)
        return RowResult(*row, part.compared(group), tries, part.passes(group), length)
