"""The tasks that have been issued and not yet trained on, and which of them to train next."""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice

from env_runners.records import Dropped
from learner.data.mixture import Draw
from learner.data.prompt_selection import Selection
from learner.data.row_history import RowHistory
from learner.driver.dispatcher import Dispatcher
from learner.plan.plan import Plan
from learner.records import PendingTask, Progress, SampledGroup

Outcome = SampledGroup | Dropped


class TaskWindow:
    """Issues tasks in the order of their numbers, and hands them out as they finish.

    A task that runs late stays in the window, until its staleness would pass `max_staleness`.
    """

    def __init__(
        self, plan: Plan, dispatcher: Dispatcher, history: RowHistory, start: Progress
    ) -> None:
        self._plan, self._dispatcher, self._history = plan, dispatcher, history
        self._first_iteration = start.iteration
        self._left_over = deque(plan.training.pending(start))  # from before a checkpoint
        self._issued: dict[int, Draw] = {}  # by task id, in the order of their numbers
        self._uncounted: deque[Draw] = deque()  # those at or after the cursor
        self._cursor = start.cursor  # after the latest task that was handed out
        self.front = start  # whose cursors stand after the latest task that was issued

    def fill(self, size: int, iteration: int, selections: Mapping[str, Selection]) -> None:
        """Issues tasks until it holds `size`. The rows known to be long start first."""
        wanted = max(0, size - len(self._issued))
        draws = [self._left_over.popleft() for _ in range(min(wanted, len(self._left_over)))]
        chosen = {part: selection.chosen for part, selection in selections.items()}
        stream = self._plan.training.draws(self.front, chosen, self._dispatcher.prompt_lengths)
        if new := list(islice(stream, wanted - len(draws))):
            self.front = self.front._replace(cursor=new[-1].task.number + 1, parts=new[-1].parts)
            self._uncounted += new
        order = sorted(draws + new, key=self._known_length, reverse=True)
        tasks = (self._plan.at_iteration(draw.task, iteration) for draw in order)
        self._dispatcher.version = iteration
        pairs = zip(self._dispatcher.submit(tasks), order, strict=True)
        self._issued |= sorted(pairs, key=lambda pair: pair[1].task.number)

    def _known_length(self, draw: Draw) -> float:
        """The length of a row's latest completions. One that has had none may be of any."""
        records = self._history.records.get(draw.task.part)
        length = 0.0 if records is None else float(records["length"][draw.row])
        return length or draw.task.sampling.max_tokens

    def take(
        self, count: int, iteration: int, watch: Callable[[Outcome], None]
    ) -> list[tuple[Draw, Outcome]]:
        """Waits for `count` tasks, and removes them. `watch` gets each outcome, and may raise."""
        # The first batch is watched as it comes, so that a run in which nothing works stops early.
        in_order = len(self._issued) == count or iteration == self._first_iteration
        task_ids = list(islice(self._issued, count)) if in_order else self._ready(count, iteration)
        outcomes = self._dispatcher.collect(task_ids, watch)
        draws = [self._issued.pop(task_id) for task_id in task_ids]
        self._cursor = max(self._cursor, *(draw.task.number + 1 for draw in draws))
        return list(zip(draws, outcomes, strict=True))

    def _ready(self, count: int, iteration: int) -> list[int]:
        """Waits until `count` finished tasks can be taken with no other one left to grow too stale.

        The oldest go first. All that are due by a later iteration must fit the batches until then.
        """
        settings, dispatcher = self._plan.settings, self._dispatcher
        while True:
            by_age = sorted(self._issued, key=dispatcher.start_version)
            for later in range(settings.max_staleness + 1):
                oldest = iteration + later - settings.max_staleness
                due = [one for one in by_age if dispatcher.start_version(one) <= oldest]
                last = later == settings.max_staleness
                needed = count if last else len(due) - later * settings.prompts_per_iteration
                if not dispatcher.wait(due, needed):
                    break  # Tasks were lost with a runner, and start again on newer weights.
            else:
                return dispatcher.finished(by_age)[:count]

    def advance(self, before: Progress) -> tuple[Progress, int, int]:
        """Moves the cursor past what was taken, and lists the tasks that are left behind it.

        Also returns how many of the rows on the way were too long, and how many weren't chosen.
        """
        passed, cursor = [], self._cursor
        while self._uncounted and self._uncounted[0].task.number < cursor:
            passed.append(self._uncounted.popleft())
        behind = (d for d in (*self._issued.values(), *self._left_over) if d.task.number < cursor)
        pending = [PendingTask(draw.task.number, draw.task.part, draw.position) for draw in behind]
        parts = passed[-1].parts if passed else before.parts
        after = before._replace(cursor=cursor, parts=parts, pending=pending or None)
        too_long = sum(draw.too_long for draw in passed)
        others = len(passed) + too_long + self._plan.training.skips(before, after)
        return after, too_long, cursor - before.cursor - others
