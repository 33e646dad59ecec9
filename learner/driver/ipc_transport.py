"""Hands weights from each learner to the vLLM worker on the same GPU."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from env_runners.engines.base import Engine
from env_runners.engines.vllm_engine import VllmEngine
from env_runners.runner import GRPOEnvRunner
from env_runners.weight_sync.ipc import Handle, by_slot
from learner.driver.faults import Failures
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.runner_group import GRPORunnerGroup
from learner.worker.learner import GRPOLearner

GpusBySlot = Mapping[int, list[str]]


class IpcUnavailable(Exception):
    """The trial before a first sync failed. No weights have been sent."""


class IpcTransport:
    """Sends weights as CUDA IPC handles, which the first learner passes on one chunk at a time.

    A runner's first sync, and the first after any recovery, is verified twice. Its workers compare
    each tensor's checksum with the learner's, and it samples a probe, whose log-probs the next
    update checks before it changes a weight.
    """

    def __init__(self, runners: GRPORunnerGroup, failures: Failures) -> None:
        self._runners, self._failures = runners, failures
        self._verified: dict[int, list[str]] = {}  # the GPUs of each verified runner, by slot
        self._generation: object = None  # the learners, and the count of failures, at that time

    def send(self, learners: GRPOLearnerGroup, version: int, slots: list[int]) -> None:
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
        arguments = runners.info.dtype, self._living(gpus), version, verify
        runners.end_sync(learners.push(runners.handles, GRPOLearner.push_handles, *arguments))
        self._verified |= new

    def _trial(self, learners: GRPOLearnerGroup, gpus: GpusBySlot) -> None:
        """Sends a few bytes the way that weights would go. Raises IpcUnavailable if that fails."""
        gpus = self._living(gpus)
        answers = learners.call(GRPOLearner.trial_handle, theirs := sorted(chain(*gpus.values())))
        errors = [answer for answer in answers if isinstance(answer, str)]
        handles = [answer for answer in answers if isinstance(answer, Handle)]
        ours = sorted(handle.gpu for handle in handles)
        if not errors and (ours != theirs or len(set(ours)) < len(ours)):
            errors = ["the engines' GPUs don't each have exactly one learner"]
        if not errors:
            each = by_slot(handles, gpus).items()
            trials: dict[int, Any] = {slot: (VllmEngine.try_handles, own) for slot, own in each}
            opened = self._runners.call(GRPOEnvRunner.on_engine, trials)
            errors = [error for error in opened.values() if error is not None]
        if errors:
            raise IpcUnavailable(errors[0].partition("\n")[0])

    def _living(self, gpus: GpusBySlot) -> GpusBySlot:
        return {slot: own for slot, own in gpus.items() if slot not in self._runners.lost}
