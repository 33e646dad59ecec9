"""The driver's real batch builder and dispatcher, on runners that take made-up time."""

from itertools import count

from env_runners.group_summary import GroupSummary, RunnerReport
from learner.data.row_history import RowHistory
from learner.driver.advantages import AdvantageEstimator
from learner.driver.batch_builder import BatchBuilder
from learner.driver.dispatcher import Dispatcher
from learner.records import GroupRefs, Progress
from rewards.records import Scores


def summary(task, rewards, length, version):
    size = task.size
    return GroupSummary(
        *(task.part, "", Scores(rewards, {"low_ids": rewards}, {"low_ids": 0}), rewards),
        *([None] * size, ["terminated"] * size, [False] * size, [length] * size),
        *([[length]] * size, [()] * size, size, 0, 0, "", length, size * length, 0),
        *([length] * size, version * size * length, version),
    )


class SimulatedRun:
    """`outcome` gives a task's rewards and its length, which is also how long it takes."""

    local_env_runner = object()  # so that prompts are measured in this process

    def __init__(self, plan, outcome, runners=1, update_s=1, dies=lambda: False, start=None):
        self.plan, self._outcome, self._update_s, self._dies = plan, outcome, update_s, dies
        self.slots = self.working = list(range(runners))
        self.now, self.begun, self._running, self._numbers = 0, [], {}, count()
        self.progress = start or Progress()
        self.history = RowHistory(plan.training.sizes, plan.settings.num_generations)
        self._dispatcher = Dispatcher(self, self._supervise, plan.settings)
        parts = AdvantageEstimator.of(plan), self._dispatcher, self.history, self.progress
        self._batches = BatchBuilder(plan, *parts)

    def train(self):
        batch = self._batches.take(self.progress)
        self.now += self._update_s
        self._dispatcher.poll(0)
        self.progress = batch.after
        self.history.add(batch.results)
        return batch

    def _supervise(self):
        if self._dies():
            slot = next(self._numbers) % len(self.slots)
            self._running = {key: one for key, one in self._running.items() if one[1] != slot}
            self._dispatcher.requeue([slot], ["node"])

    def begin(self, slot, task_batches):
        for tasks in task_batches:
            self.begun += [(slot, task) for task in tasks.values()]
            version = self.progress.iteration
            made = {n: summary(task, *self._outcome(task), version) for n, task in tasks.items()}
            end = self.now + max(one.lengths[0] for one in made.values())
            self._running[min(tasks)] = end, slot, made

    def listen(self, slot):
        pass

    def reports(self, wait_s):
        if wait_s:
            self.now = max(self.now, min(end for end, *_ in self._running.values()))
        for key in [key for key, (end, *_) in self._running.items() if end <= self.now]:
            _, slot, made = self._running.pop(key)
            yield slot, RunnerReport(True, 0, 0, "node", made), GroupRefs(None, None, "node")
