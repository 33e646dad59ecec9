"""Moves the learners' weights to the engines."""

from typing import Any

from ray.exceptions import RayError

from env_runners.engines.base import Engine
from env_runners.engines.vllm_engine import VllmEngine
from env_runners.runner import GRPOEnvRunner
from env_runners.weight_sync.chunks import Chunk
from learner.driver.faults import Failures, LearnerLost
from learner.driver.ipc_transport import IpcTransport, IpcUnavailable
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.runner_group import GRPORunnerGroup
from learner.models import lora
from learner.monitoring.logs import activity, logger
from learner.plan.placement import Placement
from learner.plan.plan import Plan
from learner.settings.validation import IPC_NEEDS
from learner.worker.learner import GRPOLearner
from learner.worker.weight_streaming import Select, adapter_in, weights_in
from rewards.base.errors import InputError


class WeightSync:
    """Chooses a transport, and sends each version of the weights over it."""

    learners: GRPOLearnerGroup  # set whenever they start, which they don't if nothing trains

    def __init__(
        self, plan: Plan, placement: Placement, runners: GRPORunnerGroup, failures: Failures
    ) -> None:
        self._plan, self._placement = plan, placement
        self._runners, self._failures = runners, failures
        self._members: object = None  # the NCCL group's members, and the count of failures then
        self._ipc: IpcTransport | None = None
        transport = plan.settings.weight_transport
        applies = placement.shared and runners.info.name == "vllm" and not plan.model.spec.lora
        if transport == "ipc" and plan.trains and not applies:
            raise InputError(IPC_NEEDS)
        # Without actors both sides are in this process, which can't open its own handles. It
        # needs none: the engine is given the learner's tensors themselves, still on the GPU.
        if transport in ("auto", "ipc") and applies and placement.learners.actors:
            self._ipc = IpcTransport(runners, failures)

    def send(self, version: int, slots: list[int] | None = None) -> list[int]:
        """Sends to the runners in `slots`, or to all. Returns the slots that it sent to."""
        nccl = self._plan.settings.weight_transport == "nccl"
        slots = self._runners.slots if slots is None or nccl else slots
        activity.info("sending weights")
        try:
            if nccl:
                self._broadcast(version)
            elif self._plan.trains:
                if not self._send_on_gpu(version, slots):
                    self._send_on_host(version, slots)
            elif (spec := self._plan.model.spec).adapter_id:
                self._runners.send_weights([Chunk(lora.stored_adapter(spec))], 0, slots)
            else:
                self._runners.on_engines(slots, Engine.keep_weights)
        except RayError as error:  # A chunk is gone with the learner that made it.
            raise LearnerLost(f"a learner failed: {error}") from error
        return slots

    def _send_on_gpu(self, version: int, slots: list[int]) -> bool:
        """Sends over IPC if this run can, and returns whether it did."""
        if self._ipc is None:
            return False
        try:
            self._ipc.send(self.learners, version, slots)
        except IpcUnavailable as reason:
            problem = (
                f"CUDA IPC doesn't work here ({reason}). If torch's expandable_segments is on, "
                "turn it off or give the container SYS_PTRACE."
            )
            if self._plan.settings.weight_transport == "ipc":
                raise InputError(f"{problem} Or set weight_transport: object_store.") from None
            logger.warning(f"{problem} Weights go through the object store, which is slower.")
            self._ipc = None
        return self._ipc is not None

    @property
    def _tensors(self) -> Select:
        if self._plan.model.spec.lora:
            return adapter_in(self.learners.info.dtype)
        return weights_in(self._runners.info.dtype, self._runners.info.takes_checkpoint_names)

    def _send_on_host(self, version: int, slots: list[int]) -> None:
        if self._placement.runners.actors:
            self._push(version, slots, broadcast=False)
        else:
            self._runners.send_weights(self.learners.stream(self._tensors), version, slots)

    def _push(self, version: int, slots: list[int], broadcast: bool) -> None:
        runners, arguments = self._runners, (self._tensors, slots, version, broadcast)
        runners.end_sync(self.learners.push(runners.handles, GRPOLearner.push_weights, *arguments))

    def _broadcast(self, version: int) -> None:
        """Sends to all runners over NCCL. A group's members are fixed, so a recovery remakes it."""
        runners = self._runners
        slots, width = runners.slots, max(1, self._placement.runners.gpus)

        def check() -> None:
            if runners.slots != slots:  # A broadcast has no time-out, so the sender is stuck.
                raise LearnerLost(f"NCCL lost a member: {runners.loss()}")

        if self._members != (members := (self.learners, self._failures.total, slots)):
            group = self.learners.call(GRPOLearner.host, 1 + width * len(slots))[0]
            joins: dict[int, Any] = {
                slot: (VllmEngine.join, group, 1 + width * i) for i, slot in enumerate(slots)
            }
            runners.call(GRPOEnvRunner.on_engine, joins)
            check()
            self._members = members
        self._push(version, slots, broadcast=True)
        check()
