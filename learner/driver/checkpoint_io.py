"""Moves the learners' state into a checkpoint's files, and out of them."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from learner.core.parallel.data_parallel import WHOLE
from learner.driver.faults import LearnerLost
from learner.driver.learner_group import GRPOLearnerGroup
from learner.monitoring.logs import activity, logger
from learner.storage.checkpoints import MANIFEST, Checkpoint, PendingCheckpoint
from learner.storage.snapshot import Snapshot
from learner.worker.learner import GRPOLearner


class _Pending(NamedTuple):
    learners: GRPOLearnerGroup
    target: PendingCheckpoint
    done: Callable[[Checkpoint], None]


class CheckpointWriter:
    """Has learner actors write a checkpoint in the background, if they can reach the storage.

    Otherwise whole tensors pass through the driver, a chunk at a time, while training waits. That
    also spares a learner in this process a second copy of its state.
    """

    def __init__(self) -> None:
        self._pending: _Pending | None = None
        self._warned: set[str] = set()

    def save(
        self,
        learners: GRPOLearnerGroup,
        target: PendingCheckpoint,
        done: Callable[[Checkpoint], None],
        prune: Callable[[], None] = lambda: None,
    ) -> None:
        """Starts a save. When it is whole, its writer calls `prune` and the driver calls `done`."""
        activity.info("writing a checkpoint")
        if not learners.is_local and (target.folder / target.own).is_shared(learners.ask):
            if any(learners.call(GRPOLearner.begin_save, target, prune)):
                self._warn("A learner's host has no room for a copy of its state")
            self._pending = _Pending(learners, target, done)
            atexit.register(self.close)  # for a script that ends without `stop`
            return
        if not learners.is_local:
            self._warn(f"The learners can't write to {target.folder.parent}")
        chunks = enumerate(learners.fetch(learners.state()))
        target.finish(target.write(index, 0, chunk, WHOLE) for index, chunk in chunks)
        done(Checkpoint.open(target.folder))
        prune()

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            logger.warning(f"{reason}, so training waits while a checkpoint is written.")

    def wait_for_save(self, wait: bool = True) -> None:
        """Completes the last save, and raises the storage's error if it has failed."""
        if self._pending is None:
            return
        outcomes = self._pending.learners.call(GRPOLearner.saved, None if wait else 0)
        if all(outcomes):
            self.collect_result()
            _raise_any(outcomes)

    def collect_result(self) -> None:
        """Reads from storage whether the last save finished. Nobody may still be writing."""
        pending, self._pending = self._pending, None
        atexit.unregister(self.close)
        if pending and pending.target.is_finished():
            pending.done(Checkpoint.open(pending.target.folder))

    def close(self) -> None:
        with suppress(LearnerLost):
            self.wait_for_save()
        self.collect_result()


def read(learners: GRPOLearnerGroup, snapshot: Snapshot, loads: bool) -> None:
    """Brings the learners to a state, or only makes sure that it is undamaged."""
    if isinstance(snapshot, Checkpoint) and _can_read(learners, snapshot):
        _raise_any(learners.call(GRPOLearner.read_checkpoint, snapshot, loads))
    elif loads:
        learners.load_state(snapshot.chunks())
    elif isinstance(snapshot, Checkpoint):
        snapshot.verify()


def _can_read(learners: GRPOLearnerGroup, checkpoint: Checkpoint) -> bool:
    if learners.is_local or not (folder := checkpoint.folder).travels:
        return False
    manifest = folder.read(MANIFEST)

    def sees() -> bool:
        with suppress(OSError):
            return folder.read(MANIFEST) == manifest
        return False

    if not (seen := all(learners.ask(sees))):
        logger.info(f"The learners can't read {folder}, so it passes through the driver.")
    return seen


def _raise_any(outcomes: list[Any]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
