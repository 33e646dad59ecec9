"""Sends batches of tasks to the least loaded runner, and collects their groups."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import count

from env_runners.group_summary import GroupSummary
from env_runners.records import Dropped, Task, TaskBatch
from learner.driver.prompt_lengths import PromptLengths
from learner.driver.runner_group import GRPORunnerGroup
from learner.monitoring.logs import activity
from learner.records import GroupRefs, SampledGroup
from learner.settings.validation import Settings

POLL_S = 0.1
# A task batch costs the driver a few milliseconds, however many groups it has.
MAX_TASK_BATCHES = 256
# A task batch is as slow as its slowest group, so training what is ready takes smaller ones.
MAX_TASK_BATCHES_IF_STALE = 1024
RETRY_SPLITS = 4  # of a lost task batch, so that no one runner holds up its iteration


class Dispatcher:
    """Calls `supervise` while it waits, which must replace lost runners and may raise to stop."""

    def __init__(
        self, runners: GRPORunnerGroup, supervise: Callable[[], object], settings: Settings
    ) -> None:
        self._runners, self._supervise = runners, supervise
        self.prompt_lengths = PromptLengths(runners)
        self._capacity = settings.max_groups_per_env_runner
        self._stall_timeout_s = settings.stall_timeout_s
        batches = MAX_TASK_BATCHES_IF_STALE if settings.max_staleness else MAX_TASK_BATCHES
        even_share = settings.prompts_per_iteration // max(batches, len(runners.slots))
        self._batch_size = max(1, min(even_share, self._capacity // 4))
        self._task_ids = count()
        self.busy_s = self.engine_s = 0.0  # summed over the runners
        self.unsent: dict[int, TaskBatch] = {}  # by their first task's id
        self._sent: dict[int, dict[int, TaskBatch]] = defaultdict(dict)  # by slot and first id
        self._loads: Counter[int] = Counter()  # groups, by slot
        self._last_progress: dict[int, float] = {}  # the time, by busy slot, latest last
        self._finished: dict[int, SampledGroup | Dropped] = {}
        self.version = 0  # of the engines' weights, or an earlier one
        self._start_versions: dict[int, int] = {}  # by the id of a task that has been sent
        self._losses = 0  # how often tasks have been queued again

    def submit(self, tasks: Iterable[Task]) -> list[int]:
        """Queues tasks for the next `poll`, and returns an id for each."""
        new = [(next(self._task_ids), task) for task in tasks]
        self._queue(new, self._batch_size)
        return [task_id for task_id, _ in new]

    def _queue(self, tasks: list[tuple[int, Task]], size: int) -> None:
        """Deals the tasks out to a batch for each runner in turn, since the first are longest."""
        at_once = size * max(1, len(self._runners.slots))
        for start in range(0, len(tasks), at_once):
            dealt = tasks[start : start + at_once]
            for first in range(batches := -(-len(dealt) // size)):
                self.unsent[dealt[first][0]] = dict(dealt[first::batches])

    def start_version(self, task_id: int) -> int:
        """The oldest weights that a task's tokens can be from."""
        return self._start_versions.get(task_id, self.version)

    def finished(self, task_ids: Iterable[int]) -> list[int]:
        return [task_id for task_id in task_ids if task_id in self._finished]

    def collect(
        self,
        task_ids: list[int],
        watch: Callable[[SampledGroup | Dropped], None] = lambda outcome: None,
    ) -> list[SampledGroup | Dropped]:
        """Waits for the tasks. `watch` gets each outcome early and in order, and may raise."""
        unwatched = deque(task_ids)

        def notify() -> None:
            while unwatched and unwatched[0] in self._finished:
                watch(self._finished[unwatched.popleft()])

        while not self.wait(task_ids, len(task_ids), notify):
            pass
        notify()
        for task_id in task_ids:
            del self._start_versions[task_id]
        return [self._finished.pop(task_id) for task_id in task_ids]

    def wait(
        self, task_ids: list[int], count: int, after_poll: Callable[[], None] = lambda: None
    ) -> bool:
        """Waits until `count` of the tasks are finished. Returns False once a runner is lost."""
        # The stall clocks start again, since no report was read in the meantime.
        self._last_progress = dict.fromkeys(self._last_progress, time.monotonic())
        losses = self._losses
        self._supervise()
        self.poll(0)  # even if there is nothing to wait for, to send the runners their next tasks
        waiting = {task_id for task_id in task_ids if task_id not in self._finished}
        while losses == self._losses and (done := len(task_ids) - len(waiting)) < count:
            activity.info(f"sampling: {done} of {count} groups")
            self._supervise()
            waiting.difference_update(self.poll(POLL_S))
            after_poll()
            self._lose_stalled()
        return losses == self._losses

    def poll(self, wait_s: float) -> list[int]:
        """Sends what the runners can take. Returns the ids of tasks that finish within `wait_s`."""
        self._dispatch()
        finished: list[int] = []
        for slot, report, refs in self._runners.reports(wait_s):
            self.busy_s += report.busy_s
            self.engine_s += report.engine_s
            task_batch = self._sent[slot].pop(min(report.outcomes)) if report.outcomes else {}
            self._loads[slot] -= len(task_batch)
            for task_id, outcome in report.outcomes.items():
                self._finished[task_id] = (
                    SampledGroup(task_batch[task_id], outcome, refs, task_id)
                    if isinstance(outcome, GroupSummary)
                    else outcome
                )
            finished += task_batch
            if report.advanced:
                self._last_progress.pop(slot, None)
            self._listen(slot)
        return finished

    def _dispatch(self) -> None:
        if not self.unsent or not (slots := self._runners.working):
            return
        new: dict[int, list[TaskBatch]] = defaultdict(list)
        for first in sorted(self.unsent):
            least_loaded = min(slots, key=self._loads.__getitem__)
            if self._loads[least_loaded] + len(self.unsent[first]) > self._capacity:
                break
            new[least_loaded].append(task_batch := self.unsent.pop(first))
            self._sent[least_loaded][first] = task_batch
            self._start_versions |= dict.fromkeys(task_batch, self.version)
            self._loads[least_loaded] += len(task_batch)
        for slot, task_batches in new.items():
            self._runners.begin(slot, task_batches)
            self._listen(slot)

    def _listen(self, slot: int) -> None:
        if self._sent[slot]:
            self._last_progress.setdefault(slot, time.monotonic())
            self._runners.listen(slot)

    def _lose_stalled(self) -> None:
        slot = next(iter(self._last_progress), None)
        if (
            slot is not None
            and time.monotonic() - self._last_progress[slot] > self._stall_timeout_s
        ):
            del self._last_progress[slot]
            self._runners.lose(slot, f"made no progress for {self._stall_timeout_s:g} s")

    def requeue(self, slots: Iterable[int], nodes: Collection[str]) -> list[int]:
        """Queues the tasks of lost runners again, and returns each batch's first id.

        Finished groups are sampled again too, unless they lie on one of the living `nodes`.
        """
        suspects: dict[int, TaskBatch] = {}
        for slot in slots:
            suspects |= self._sent.pop(slot, {})
            del self._loads[slot]
            self._last_progress.pop(slot, None)
        gone: dict[GroupRefs, TaskBatch] = defaultdict(dict)
        for task_id, one in list(self._finished.items()):
            if isinstance(one, SampledGroup) and one.refs.node not in nodes:
                gone[one.refs][task_id] = self._finished.pop(task_id).task
        self._losses += 1
        for task_batch in (*suspects.values(), *gone.values()):
            for task_id in task_batch:
                del self._start_versions[task_id]
            self._queue(sorted(task_batch.items()), max(1, self._batch_size // RETRY_SPLITS))
        return list(suspects)

    def clear(self) -> None:
        self._runners.cancel()
        self._start_versions.clear()
        for store in (self.unsent, self._sent, self._loads, self._last_progress, self._finished):
            store.clear()
