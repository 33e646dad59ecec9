"""Writes a run's rollouts in the background."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from learner.driver.faults import unwrap
from learner.monitoring.logs import logger
from learner.storage import rollouts
from learner.storage.folder import Folder

PENDING = ".draft"


class RolloutWriter:
    """Writes through a Ray task on the driver's node, which keeps the text out of the driver.

    A thread does if the text is in this process already, or if such a task can't reach the folder.
    """

    def __init__(self, path: Path) -> None:
        self._folder = Folder.at(path)
        self._threads = ThreadPoolExecutor(1, "rollouts")
        self._pending: Future[int] | None = None

    @cached_property
    def _task(self) -> Any:
        node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        task = ray.remote(num_cpus=0, scheduling_strategy=node)(
            lambda function, *arguments: function(*arguments)
        )
        if self._folder.is_shared(lambda answer: [ray.get(task.remote(answer))]):
            return task
        logger.warning(f"Ray's workers can't write to {self._folder}, so the driver has to.")
        return None

    def _start(self, name: str, entries: list[rollouts.Entry]) -> Future[int]:
        job = self._folder, name, entries
        if isinstance(entries[0].rollouts, ray.ObjectRef) and self._task:
            return self._task.remote(rollouts.write, *job).future()
        return self._threads.submit(rollouts.write, *job)

    def _wait(self, name: str, writing: Future[int]) -> None:
        try:
            missing = writing.result()
        except RayError as error:
            raise unwrap(error) from None
        if missing:
            logger.warning(f"rollouts/{name} lacks {missing} groups, which were lost with a node.")

    def write(self, name: str, entries: list[rollouts.Entry]) -> None:
        self._wait(name, self._start(name, entries))

    def begin(self, entries: list[rollouts.Entry]) -> None:
        """Starts to write under a hidden name, since the update may yet fail."""
        self._abandon()
        self._pending = self._start(PENDING, entries)

    def finish(self, name: str) -> None:
        """Waits for the file that `begin` started, and gives it its name."""
        assert self._pending is not None
        self._wait(name, self._pending)
        Path(self._folder.path, PENDING).replace(Path(self._folder.path, name))
        self._pending = None

    def _abandon(self) -> None:
        if self._pending is not None:
            wait([self._pending])
            self._folder.delete(PENDING)
            self._pending = None

    def close(self) -> None:
        self._abandon()
        self._threads.shutdown()
