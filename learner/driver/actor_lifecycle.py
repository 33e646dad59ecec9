"""A run's runners and learners: starting them in turn, moving weights, replacing what is lost."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup

from env_runners.engines.base import Engine
from learner.config import GRPOConfig
from learner.core.metric_accumulator import Stats
from learner.core.oom_errors import CollectiveOOM
from learner.driver import cluster, usable_gpus
from learner.driver.dispatcher import POLL_S, Dispatcher
from learner.driver.faults import Failures, Interrupted
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.runner_group import GRPORunnerGroup
from learner.driver.weight_sync import WeightSync
from learner.import_conflicts import refuse_import_conflicts
from learner.monitoring.logprob_gap import GapCheck
from learner.monitoring.logs import logger
from learner.plan import actor_specs
from learner.plan.memory_budget import budget, within_free_memory
from learner.plan.plan import Plan
from learner.records import LearnerAssignment
from learner.settings.validation import USER_OBJECTS
from rewards.base.errors import InputError

FEW_RUNNERS = 16
YOUNG_OBJECTS = 200_000  # between two garbage collections, in the driver of a larger run


class Workers:
    """Owns a run's reservation, runners and learners. Call `start_runners`, `start_learners`."""

    def __init__(
        self,
        config: GRPOConfig,
        plan: Plan,
        trial: PlacementGroup | None = None,
        on_replaced: Callable[[list[int]], None] = lambda indices: None,
    ) -> None:
        cluster.connect()
        settings = plan.settings
        self.placement = usable_gpus.of_run(config, plan, trial)
        refuse_import_conflicts(InputError, actors=bool(self.placement.bundles))
        self.failures = Failures(settings.max_failures)
        self._on_replaced = on_replaced
        self.interrupted = False
        self._postponed: Exception | None = None
        self._version = 0  # of the weights that the engines should have
        self._plan, self._resources = plan, ExitStack()
        self._config = config.replaced(**dict.fromkeys(USER_OBJECTS))  # Actors get specs instead.
        self._reservation = cluster.Reservation(
            self.placement, trial, config.placement_strategy, settings.startup_timeout_s
        )
        self._resources.callback(self._reservation.release)
        if self.placement.runners.actors > FEW_RUNNERS:
            # Their reports set off a full collection in every iteration, which would spend half a
            # second on all that torch and Ray have imported.
            gc.freeze()
            self._resources.callback(gc.unfreeze)
            # Most of what an iteration allocates is freed within the next, with no collection.
            self._resources.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(YOUNG_OBJECTS)

    def start_runners(self) -> None:
        """Starts the engines. They go first, so that vLLM can size its cache on a shared GPU."""
        plan, settings = self._plan, self._plan.settings
        self._reservation.wait()
        self._budget = budget(plan.workload, self.placement, *self._reservation.gpu_infos())
        logger.info(f"Placement: {self.placement}.")
        if note := usable_gpus.idle_note(
            settings, self.placement, [ray.cluster_resources()], cluster.is_own()
        ):
            logger.warning(note)
        spec = actor_specs.runner_spec(plan, self.placement, self._budget)
        self.runners = GRPORunnerGroup(self._config, spec, self._reservation)
        self._resources.callback(self.runners.stop)
        self.engine = self.runners.start() if settings.needs_engine else None
        if self.engine:
            logger.info(f"Engine: {self.engine.name}, {self.engine.reason}.")
            self._weight_sync = WeightSync(plan, self.placement, self.runners, self.failures)
        self.dispatcher = Dispatcher(self.runners, self.supervise, settings)

    def start_learners(self) -> None:
        """Starts the learners with the initial weights, in place of any that have failed."""
        first = not hasattr(self, "learners")
        if not first:
            self.learners.shutdown()
        self.dispatcher.clear()
        # Learners take any free bundle, so every runner must be in its own before they start.
        self._reservation.wait()
        while self.runners.lost or self.runners.starting:
            self._replace_runners()
            self._await_runners()
        self.yield_gpus()
        if first:
            if self.placement.shared and all(self._budget.gpu_infos):
                self._budget = within_free_memory(self._budget, self._reservation.free_memory())
            logger.info(f"Memory: {self._budget}.")
        spec = actor_specs.learner_spec(self._plan, self.placement, self._budget, self.engine)
        self.learners: GRPOLearnerGroup = GRPOLearnerGroup(self._config, spec, self._reservation)
        self._resources.callback(self.learners.shutdown)
        note, dtype, *_ = self.learners.info
        self.policy_dtype = self.engine.dtype if self.engine else dtype  # in which it is scored
        self.precision = "fp32" if dtype == self.policy_dtype == torch.float32 else "bf16"
        if self.engine:
            self._weight_sync.learners = self.learners
        if first and note:
            logger.warning(note)

    def utilisation(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The last iteration's busy and idle times. Only a side with its own devices can idle."""
        runners, step_time = self.placement.runners.actors, metrics["step_time"]
        usage = {"compute/engine_s": self.dispatcher.engine_s / max(1, runners)}
        if runners and self.placement.learners.actors and not self.placement.shared:
            usage["idle/learners"] = metrics["timing/sampling"] / step_time
            usage["idle/runners"] = max(0.0, 1 - self.dispatcher.busy_s / runners / step_time)
        return usage

    def update(
        self, assign: Callable[[], Sequence[LearnerAssignment]], version: int
    ) -> tuple[dict[str, Stats], list[dict[str, Any]]]:
        """Trains on what the learners have received. Returns their stats and other metrics.

        If a sample doesn't fit, more learners share it, and `assign` splits the batch anew.
        """
        check = GapCheck.of(self._plan.settings, self.precision)
        probes, self.runners.probes = self.runners.probes, {}
        learners = self.learners
        while True:
            try:
                return learners.update(check, probes, self.while_waiting)
            except MemoryError as error:
                on_gpus = type(error.__cause__) is CollectiveOOM
                if not (on_gpus and learners.holds(version) and learners.share_more()):
                    raise
                logger.warning(
                    f"{str(error.__cause__).partition('. ')[0]}, so from now on "
                    f"{learners.context_size} learners share each micro-batch's tokens. The update "
                    "is the same."
                )
            learners.receive(assign())

    def yield_gpus(self) -> None:
        """Puts engines that share the learners' GPUs to sleep. The next weights wake them."""
        if self.placement.shared:
            self._await_runners()
            self.runners.on_engines(self.runners.slots, Engine.sleep)

    def send_weights(self, version: int, slots: list[int] | None = None) -> None:
        if self.engine is None:
            return
        self._version = version
        slots = self._weight_sync.send(version, slots)
        if joined := sorted(self.runners.idle.intersection(slots)):
            self.runners.idle.difference_update(joined)
            self._on_replaced([slot + 1 for slot in joined])

    def supervise(self) -> None:
        """Raises a postponed error or an interrupt, and replaces lost runners."""
        error, self._postponed = self._postponed, None
        if error is not None:
            raise error
        if self.interrupted:
            self.interrupted = False
            raise Interrupted
        self._replace_runners()
        if self.runners.idle and self.dispatcher.unsent:  # Else they wait for the next weights.
            self.send_weights(self._version, sorted(self.runners.idle))

    def while_waiting(self) -> None:
        """Keeps the runners at work during an update, which their errors mustn't break off."""
        actors = self.placement.runners.actors and not self.placement.shared
        if actors and self._postponed is None:
            try:
                self._replace_runners()
                self.dispatcher.poll(0)
            except Exception as error:
                self._postponed = error

    def _replace_runners(self) -> None:
        """Requeues the tasks of lost runners, counts the failure, and starts new runners."""
        if not (lost := list(self.runners.lost)):
            return
        first_ids = self.dispatcher.requeue(lost, cluster.living_nodes())
        suspects = [f"runner {slot}" for slot in lost] + [f"task {first}" for first in first_ids]
        self.failures.record(self.runners.loss(), suspects)
        if self.placement.shared or not self.runners.slots:
            self._reservation.wait()
        self.runners.replace_lost()

    def _await_runners(self) -> None:
        while self.runners.starting:
            self.dispatcher.poll(POLL_S)

    def close(self) -> None:
        self._resources.close()
