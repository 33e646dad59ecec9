"""Runs batches of tasks on the event loop, and queues the finished ones for another thread."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from env_runners.records import Dropped, Group, Task, TaskBatch

T = TypeVar("T")
Outcomes = dict[int, Group | Dropped]  # by task id


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure cancels the other tasks."""
    tasks = [*map(asyncio.ensure_future, work)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class TaskQueue:
    """`next_finished` may be called from any thread, and the other methods only on the loop."""

    def __init__(self, run_task: Callable[[Task], Awaitable[Group | Dropped]]) -> None:
        self._run_task = run_task
        self._running: set[asyncio.Task[Outcomes]] = set()
        self._finished: SimpleQueue[asyncio.Task[Outcomes] | None] = SimpleQueue()

    def start(self, batches: list[TaskBatch]) -> None:
        for batch in batches:
            self._running.add(running := asyncio.create_task(self._run_batch(batch)))
            running.add_done_callback(self._on_done)

    def next_finished(self, wait_s: float) -> Outcomes:
        """Return the outcomes of the next batch to finish within `wait_s`, or raise its error."""
        try:
            finished = self._finished.get(timeout=wait_s)
        except Empty:
            return {}
        return finished.result() if finished else {}

    def cancel(self) -> None:
        while self._running:
            self._running.pop().cancel()
        with suppress(Empty):
            while True:
                if dropped := self._finished.get_nowait():
                    self._on_done(dropped)
        self._finished.put(None)  # wakes `next_finished`

    async def _run_batch(self, batch: TaskBatch) -> Outcomes:
        outcomes = await gather_or_cancel(map(self._run_task, batch.values()))
        return dict(zip(batch, outcomes, strict=True))

    def _on_done(self, running: asyncio.Task[Outcomes]) -> None:
        if running in self._running:
            self._running.remove(running)
            self._finished.put(running)
        elif not running.cancelled():
            running.exception()  # It failed as it was cancelled, which asyncio would complain of.
