"""The first learner's calls to the runners during a sync, which spare the driver them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from env_runners.engines.base import Engine
from env_runners.records import TokenPath
from env_runners.weight_sync.chunks import CHUNK_BYTES, Chunk
from env_runners.weight_sync.deltas import HeldWeights, Patch


class SyncResult(NamedTuple):
    """What became of each runner in a sync, by slot."""

    failed: dict[int, ray.ObjectRef]  # calls that raised, or ran out of time
    probes: dict[int, list[TokenPath]]  # of those that have resumed


class RunnerFanout:
    """One sync's calls. A runner that fails one gets no more."""

    def __init__(self, runners: Mapping[int, Any], timeout_s: float) -> None:
        self._runners, self._timeout_s = runners, timeout_s
        self._begun: set[int] = set()
        self._pending: dict[int, ray.ObjectRef] = {}
        self.failed: dict[int, ray.ObjectRef] = {}

    @property
    def living(self) -> list[int]:
        return [slot for slot in self._runners if slot not in self.failed]

    def start(self, method: Callable[..., Any], messages: Mapping[int, Any]) -> None:
        """Gives engines their next message once all have taken the last, which bounds memory."""
        self.wait()
        self._pending = {
            slot: self._runners[slot].on_engine.remote(method, message, slot not in self._begun)
            for slot, message in messages.items()
            if slot not in self.failed
        }
        self._begun.update(self._pending)

    def send(self, message: Any, slots: Iterable[int]) -> None:
        """Starts to give some engines the same weights, through the object store."""
        if slots := [slot for slot in slots if slot not in self.failed]:
            self.start(Engine.take_weights, dict.fromkeys(slots, ray.put(message)))

    def finish(self, *args: Any) -> SyncResult:
        """Calls `Engine.finish_weights` on the runners that have taken every message."""
        self.wait()
        calls = ((slot, self._runners[slot].on_engine) for slot in self.living)
        self._pending = {slot: call.remote(Engine.finish_weights, *args) for slot, call in calls}
        return SyncResult(self.failed, self.wait())

    def wait(self) -> dict[int, Any]:
        pending, self._pending, answers = self._pending, {}, {}
        if pending:
            ray.wait([*pending.values()], num_returns=len(pending), timeout=self._timeout_s)
        for slot, answer in pending.items():
            try:
                answers[slot] = ray.get(answer, timeout=1)
            except RayError:  # The driver reads the error.
                self.failed[slot] = answer
        return answers


class DeltaSender:
    """Sends changes to the runners that hold the last sync's weights, and all to the others."""

    def __init__(self) -> None:
        self._held = HeldWeights()
        self.holders: set[int] = set()

    def send(self, chunks: Iterable[Chunk], fanout: RunnerFanout) -> None:
        holders, self.holders = self.holders, set()  # If this breaks off, nobody is known to.
        slots, edits, patch = set(fanout.living), self._held.edits, Patch.empty()
        for chunk in chunks:
            self._held.advance(chunk, patch)
            checksums = {name: patch.checksums[name] for name in chunk}
            fanout.send(Patch(checksums, chunk, {}), slots - holders)
            if patch.nbytes >= CHUNK_BYTES:
                fanout.send(patch, slots & holders)
                patch = Patch.empty()
        fanout.send(patch, slots & holders)
        fanout.wait()
        untouched = holders - slots if edits == self._held.edits else set()
        self.holders = untouched | {*fanout.living}
