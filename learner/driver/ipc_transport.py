"""Hands weights from each learner to the vLLM worker on the same GPU."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from env_runners.engines.base import Engine
from env_runners.engines.vllm_engine import VllmEngine
from env_runners.runner import GRPOEnvRunner
from env_runners.weight_sync.ipc import Handle
from learner.driver.faults import Failures
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.runner_group import GRPORunnerGroup
from learner.monitoring.logs import activity
from learner.worker.learner import GRPOLearner

T = TypeVar("T")
GpusBySlot = Mapping[int, list[str]]


class IpcUnavailable(Exception):
    """The trial before a first sync failed. No weights have been sent."""


class IpcTransport:
    """Sends weights as CUDA IPC handles, which pass through the driver one chunk at a time.

    A runner's first sync, and the first after any recovery, is verified twice. Its workers compare
    each tensor's checksum with the learner's, and it samples a probe, whose log-probs the next
    update checks before it changes a weight.
    """

    def __init__(self, runners: GRPORunnerGroup, failures: Failures, temperature: float) -> None:
        self._runners, self._failures, self._temperature = runners, failures, temperature
        self._verified: dict[int, list[str]] = {}  # the GPUs of each verified runner, by slot
        self._generation: object = None  # the learners, and the count of failures, at that time

    def send(self, learners: GRPOLearnerGroup, version: int, slots: list[int]) -> None:
        activity.info("sending weights")
        runners = self._runners
        if self._generation != (generation := (learners, self._failures.total)):
            self._generation, self._verified = generation, {}
        # A replacement starts awake, and the chunks need the memory that its cache takes.
        runners.on_engines(slots, Engine.sleep)
        gpus = {slot: self._verified[slot] for slot in slots if slot in self._verified}
        if new := runners.on_engines([s for s in slots if s not in gpus], VllmEngine.gpu_ids):
            self._trial(learners, new)
        # These weights supersede any probe that no update has checked yet.
        verify = bool(new or runners.probes.keys() & gpus)
        gpus |= new
        learners.call(GRPOLearner.open_ipc, runners.info.dtype, self._living(gpus))
        first = True
        while any(handles := learners.call(GRPOLearner.next_handle, self._living(gpus), verify)):
            self._hand_over(gpus, VllmEngine.take_handles, handles, first)
            first = False
        learners.call(GRPOLearner.close_ipc)  # before the engines' caches need the memory
        runners.finish_weights(slots, version, self._temperature if verify else None)
        self._verified |= new

    def _trial(self, learners: GRPOLearnerGroup, gpus: GpusBySlot) -> None:
        """Sends a few bytes the way that weights would go. Raises IpcUnavailable if that fails."""
        answers = learners.call(GRPOLearner.trial_handle, self._living(gpus))
        errors = [answer for answer in answers if isinstance(answer, str)]
        handles = [answer for answer in answers if isinstance(answer, Handle)]
        theirs, ours = sorted(self._living(gpus)), sorted(handle.gpu for handle in handles)
        if not errors and (ours != theirs or len(set(ours)) < len(ours)):
            errors = ["the engines' GPUs don't each have exactly one learner"]
        if not errors:
            opened = self._hand_over(gpus, VllmEngine.try_handles, handles)
            errors = [error for error in opened.values() if error is not None]
        if errors:
            raise IpcUnavailable(errors[0].partition("\n")[0])

    def _living(self, gpus: GpusBySlot) -> list[str]:
        """The living runners' GPUs. On a lost one's, further chunks would never be freed."""
        return [gpu for slot, own in gpus.items() if slot not in self._runners.lost for gpu in own]

    def _hand_over(
        self,
        gpus: GpusBySlot,
        method: Callable[..., T],
        handles: Iterable[Handle | None],
        *args: Any,
    ) -> dict[int, T]:
        """Calls each living engine with the handles on its own GPUs."""
        by_gpu = {handle.gpu: handle for handle in handles if handle}
        arguments: dict[int, Any] = {
            slot: (method, {gpu: by_gpu[gpu] for gpu in own}, *args)
            for slot, own in gpus.items()
            if slot not in self._runners.lost
        }
        return self._runners.call(GRPOEnvRunner.on_engine, arguments)
