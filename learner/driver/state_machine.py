"""The driver's state machine: what learners and engines hold, and the one place that recovers.

    LOST ─ start ─▶ UNLOADED ─ load ─▶ UNSYNCED ─ send weights ─▶ READY ─ update ─▶ UPDATING

An update that finishes leads to UNSYNCED, and so does any error in READY. One that breaks off
leads there too if it changed no weight, and else to LOST, as a learner's death does from anywhere.
A warm-up on demonstrations updates from UNSYNCED too, since only its evaluations sample.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, TypeVar

from learner.core import metrics as update_metrics
from learner.driver.actor_lifecycle import Workers
from learner.driver.advantages import AdvantageEstimator
from learner.driver.batch_builder import BatchBuilder
from learner.driver.faults import GroupsLost, LearnerLost, holding_ctrl_c
from learner.driver.minibatches import Minibatcher
from learner.driver.run_outputs import RunOutputs
from learner.models.stochastic_rounding import precision_name
from learner.monitoring.diagnoses import Diagnoses
from learner.monitoring.group_metrics import batch_metrics, logged_metrics
from learner.monitoring.iteration_metrics import Metrics
from learner.monitoring.logs import logger
from learner.plan.plan import Plan
from learner.records import LearnerAssignment, Progress, TrainBatch
from learner.storage.snapshot import Snapshot
from rewards.base.errors import InputError

T = TypeVar("T")


class State(Enum):
    LOST = auto()  # There are no learners, or none whose weights can be trusted.
    UNLOADED = auto()  # The learners are up, and have yet to load the last stored state.
    UNSYNCED = auto()  # They hold `progress`. The engines and the issued tasks may not agree.
    READY = auto()  # All agree.
    UPDATING = auto()  # Only the learners know whether their weights have changed.
    STOPPED = auto()


class Driver:
    """Runs each action in the state that it needs, and holds the three steps of an iteration.

    `iteration` is what the user has been told, and moves only by an update or a restore.
    `progress` is what the learners hold. It falls behind when they go back to a checkpoint, and
    until the next update nothing but training may use their weights.
    """

    def __init__(
        self,
        plan: Plan,
        estimator: AdvantageEstimator,
        workers: Workers,
        outputs: RunOutputs,
        metrics: Metrics,
    ) -> None:
        self._plan, self.workers, self._outputs, self._metrics = plan, workers, outputs, metrics
        self._estimator = estimator
        self._minibatcher = Minibatcher(
            plan.settings, plan.policy_iterations, plan.objective, plan.demonstrations
        )
        self.state = State.LOST
        self.progress, self.iteration = Progress(), 0
        self.diagnoses = Diagnoses()
        self._unrecorded: TrainBatch | None = None

    def start(self) -> None:
        """Starts the learners, and loads the latest checkpoint that proves undamaged."""
        self.run(self._load, State.UNLOADED)
        self.iteration = self.progress.iteration
        self.run(self._outputs.begin)

    def _load(self) -> None:
        self._outputs.use_precision(precision_name(self.workers.policy_dtype))
        self.progress = self._outputs.load(self.workers.learners)
        self.state = State.UNSYNCED

    def run(self, action: Callable[[], T], needs: State = State.READY, trains: bool = False) -> T:
        """Recovers, then acts. If a learner or a batch is lost on the way, both start again."""
        while True:
            try:
                self._recover(needs, trains)
                return action()
            except LearnerLost as error:
                self.state = State.LOST
                self.workers.failures.record(error)
            except BaseException as error:
                if self.state is needs is State.READY:
                    self.state = State.UNSYNCED
                if not isinstance(error, GroupsLost):
                    raise
                self.workers.failures.record(error)

    def _recover(self, needs: State, trains: bool) -> None:
        if self.state is State.STOPPED:
            raise RuntimeError("This algorithm has been stopped. Build another to go on.")
        self._resolve_update()
        if self.state is State.LOST:
            self.workers.start_learners()
            self.state = State.UNLOADED
        if needs is State.UNLOADED:
            return
        if self.state is State.UNLOADED:
            self._load()
        if self.progress.iteration != self.iteration:
            lost = (
                f"The weights of iteration {self.iteration} were lost with the learners. train() "
                f"goes on from iteration {self.progress.iteration}, the last that was stored."
            )
            if not trains:
                raise RuntimeError(lost)
            logger.warning(lost)
        if needs is State.READY and not self.warms_up:
            self.sync()

    @property
    def warms_up(self) -> bool:
        """Whether the next update is on demonstrations alone."""
        return self.progress.iteration < self._plan.warm_up

    def sync(self) -> None:
        """Brings the engines and the issued tasks in line with the learners, unless they are."""
        if self.state is State.UNSYNCED:
            (dispatcher := self.workers.dispatcher).clear()
            start = self._outputs.row_history, self.progress
            self._batches = BatchBuilder(self._plan, self._estimator, dispatcher, *start)
            self.send_weights()

    def _resolve_update(self) -> None:
        """Asks the learners whether an update that broke off has changed their weights."""
        if self.state is State.UPDATING:
            untouched = self.workers.learners.holds(self.progress.iteration)
            self.state = State.UNSYNCED if untouched else State.LOST

    def sample(self) -> TrainBatch:
        self._outputs.refuse_overwriting(self.progress.iteration)
        if self.warms_up:
            self.workers.supervise()
            return TrainBatch.of_warm_up(self.progress)
        if not self._plan.policy_iterations:
            raise InputError("The warm-up is over, and iterations is 0, so nothing is left to do.")
        self.workers.dispatcher.busy_s = self.workers.dispatcher.engine_s = 0.0
        return self._batches.take(self.progress)

    def update(self, batch: TrainBatch) -> None:
        workers, version = self.workers, self.progress.iteration

        def assign() -> list[LearnerAssignment]:
            ranks = workers.learners.data_ranks
            return self._minibatcher.assignments(batch.groups, batch.advantages, version, ranks)

        rates = (assignments := assign())[0].learning_rates
        self._outputs.before_update(batch)
        workers.learners.receive(assignments)
        workers.yield_gpus()
        with holding_ctrl_c():
            self.state = State.UPDATING
            stats, logged = workers.update(assign, version)
            metrics = update_metrics.report(stats, len(rates))
            if note := update_metrics.retry_note(stats):
                logger.warning(note)
            if self._plan.model.shape.has_experts:
                self.diagnoses.check_routing(metrics)
            self.progress, self.iteration = batch.after, batch.after.iteration
            self._outputs.row_history.add(batch.results)
            self.state, self._unrecorded = State.UNSYNCED, batch
            self._metrics.log(metrics | {"learning_rate": rates[-1]})
            self._metrics.logger.aggregate(logged, key="learners")
            self._outputs.after_update(self.iteration)

    def send_weights(self) -> None:
        self.workers.send_weights(self.progress.iteration)
        self.state = State.READY

    def record(self) -> None:
        """Stores the latest update's rollouts and metrics, whatever went wrong after it."""
        batch, self._unrecorded = self._unrecorded, None
        if batch is None:
            return
        metrics = self._metrics.latest()
        added: dict[str, Any] = {"recoveries": self.workers.failures.total}
        if demonstrations := self._plan.demonstrations:
            added["demonstrations/too_long"] = len(demonstrations.too_long)
        if batch.groups:
            added |= batch_metrics(batch, metrics["step_time"], self._plan.settings)
            added |= self.workers.utilisation(metrics)
        self._metrics.log(added | logged_metrics(batch.summaries, metrics | added))
        metrics = self._metrics.latest()
        self._outputs.add_iteration(batch.after.iteration, metrics)
        self.diagnoses.observe(batch, metrics, self._plan.settings)

    def restore(self, snapshot: Snapshot) -> None:
        self.run(lambda: self._outputs.restore(snapshot, self.workers.learners), State.UNLOADED)
        self.iteration, self.state = snapshot.progress.iteration, State.UNLOADED
        self.run(lambda: None)

    def _has_weights(self) -> bool:
        """Whether the learners hold the iteration that the user was told of."""
        self._resolve_update()
        whole = self.state in (State.UNSYNCED, State.READY)
        return whole and self.progress.iteration == self.iteration

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Writes a checkpoint before an error goes on, since a script may never call `stop`."""
        try:
            yield
        except Exception:
            try:
                if self._has_weights():
                    self._outputs.save_now(self.workers.learners, self.progress)
            except Exception as error:  # The first error is the one to raise.
                self.state = State.LOST if isinstance(error, LearnerLost) else self.state
                logger.warning(f"Iteration {self.iteration} couldn't be saved: {error}")
            raise

    def stop(self) -> None:
        """Saves a checkpoint and the model, or says that the weights are lost."""
        try:
            if self._has_weights():
                self._outputs.finish(self.workers.learners, self.progress)
            elif self.state is not State.STOPPED:
                self._outputs.warn_unsaved(self.iteration)
        finally:
            self.state = State.STOPPED
            self._outputs.checkpoints.writer.close()
