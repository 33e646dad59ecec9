"""The RLlib EnvRunner: an engine, envs and reward workers around one event loop."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import ray
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.

from env_runners.engines.base import Engine
from env_runners.engines.cpu_threads import dismiss_workers
from env_runners.engines.selection import ENGINES, choose_engine
from env_runners.engines.spec import EngineSpec
from env_runners.episodes.envs import PromptEnv
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.rollout_worker import RolloutWorker, gather_or_cancel, rollout_workers
from env_runners.group_summary import GroupSummary, RunnerReport
from env_runners.quiet_logging import quiet_libraries
from env_runners.records import Dropped, Group, Task, TaskBatch
from env_runners.rollout_format import Rollout, rollout
from env_runners.secret_masking import masked_outcome, masked_rollout
from rewards.base.errors import masking_errors
from rewards.base.output_masking import flush_output, mask_secrets

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
RunningBatch = asyncio.Task[dict[int, Group | Dropped]]  # a lot


class RunnerSpec(NamedTuple):
    engine: EngineSpec
    parts: dict[str, EpisodeConfig]  # by the name that a task gives
    threads: int


class EngineInfo(NamedTuple):
    name: str
    reason: str
    dtype: torch.dtype
    takes_checkpoint_names: bool


class GRPOEnvRunner(EnvRunner):
    """Does nothing until `start`, so that the driver decides who loads first on a shared GPU.

    The loop has a thread of its own, and goes on sampling between calls.
    """

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self._has_secrets = mask_secrets(config.secrets())  # Its children inherit its output.
        self.engine: Engine
        self._workers: dict[str, RolloutWorker] = {}
        self._task_batches: set[RunningBatch] = set()
        self._finished: SimpleQueue[RunningBatch | None] = SimpleQueue()
        self._node = ray.get_runtime_context().get_node_id()
        self._active = 0
        self._busy_s, self._clock = 0.0, time.monotonic()
        self._reported = 0.0, 0.0  # seconds busy, and in the engine
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="sampling", daemon=True).start()

    def _on_loop(self, function: Callable[..., T], *args: Any) -> T:
        async def call() -> T:
            return function(*args)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    @masking_errors()
    def start(self, spec: RunnerSpec) -> EngineInfo:
        with quiet_libraries(self.config.log_level):
            name, reason = choose_engine(spec.engine)
            self._on_loop(set_num_threads, spec.threads)
            self.engine = self._on_loop(ENGINES[name], spec.engine)
        self._workers = rollout_workers(spec.parts, self.engine)
        return EngineInfo(name, reason, self.engine.dtype, self.engine.takes_checkpoint_names)

    def begin(self, task_batches: list[TaskBatch]) -> None:
        dismiss_workers()  # A learner in this process computes on the calling thread.
        # In one turn of the loop, so that the engine's batches don't depend on timing.
        self._on_loop(self._begin, task_batches)

    @masking_errors()
    def sample(
        self, wait_s: float = 0.0
    ) -> tuple[RunnerReport, dict[int, Group], dict[int, Rollout]]:
        """The next lot to finish within `wait_s`, if any. Other calls may go on meanwhile.

        The driver reads the report. The other two stay in the object store, by ticket.
        """
        try:
            finished = self._finished.get(timeout=wait_s)
        except Empty:
            finished = None
        outcomes = finished.result() if finished else {}
        groups = {task_id: one for task_id, one in outcomes.items() if isinstance(one, Group)}
        told = {
            t: GroupSummary.of(one) if isinstance(one, Group) else one
            for t, one in outcomes.items()
        }
        rollouts = {task_id: rollout(group) for task_id, group in groups.items()}
        if self._has_secrets:  # The groups stay as they were sampled: they are trained on.
            told = {task_id: masked_outcome(one) for task_id, one in told.items()}
            rollouts = {task_id: masked_rollout(one) for task_id, one in rollouts.items()}
        before, self._reported = self._reported, (self._busy_s, self.engine.compute_s)
        busy_s, engine_s = (now - then for now, then in zip(self._reported, before, strict=True))
        waiting = any(worker.deadline > time.monotonic() for worker in self._workers.values())
        report = RunnerReport(bool(told or engine_s or waiting), busy_s, engine_s, self._node, told)
        return report, groups, rollouts

    def _begin(self, task_batches: list[TaskBatch]) -> None:
        for task_batch in task_batches:
            self._task_batches.add(running := self._loop.create_task(self._run_batch(task_batch)))
            running.add_done_callback(self._hand_in)

    def _hand_in(self, running: RunningBatch) -> None:
        if running in self._task_batches:
            self._task_batches.remove(running)
            self._finished.put(running)
        elif not running.cancelled():
            running.exception()  # It failed as it was cancelled, which asyncio would complain of.

    async def _run_batch(self, task_batch: TaskBatch) -> dict[int, Group | Dropped]:
        return dict(
            zip(
                task_batch,
                await gather_or_cancel(map(self._run_task, task_batch.values())),
                strict=True,
            )
        )

    async def _run_task(self, task: Task) -> Group | Dropped:
        self._count(+1)
        try:
            return await self._workers[task.part].rollout_group(task)
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._busy_s += self._clock - before if self._active else 0.0
        self._active += change
        if not self._active:
            dismiss_workers()

    def cancel(self) -> None:
        """Drops all lots, and ends a `sample` that is waiting."""
        self._on_loop(self._cancel)

    def _cancel(self) -> None:
        while self._task_batches:
            self._task_batches.pop().cancel()
        with suppress(Empty):
            while True:
                if dropped := self._finished.get_nowait():
                    self._hand_in(dropped)
        self._finished.put(None)

    def on_engine(self, method: Callable[[Any, *Ts], T], *args: *Ts) -> T:
        """Calls one of `Engine`'s methods, between two decoding steps."""
        return self._on_loop(getattr(self.engine, method.__name__), *args)

    def stop(self) -> None:
        if self._workers:
            self.cancel()
            while self._workers:
                self._on_loop(self._workers.popitem()[1].close)
            self.on_engine(Engine.pause)
            self.on_engine(Engine.close)
        self._loop.call_soon_threadsafe(self._loop.stop)
        flush_output()

    def assert_healthy(self) -> None:
        if not self._loop.is_running():
            raise RuntimeError("This runner has been stopped.")

    def get_spaces(self) -> dict[str, tuple[Any, Any]]:
        spaces = PromptEnv.observation_space, PromptEnv.action_space
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

    def get_metrics(self) -> dict[str, Any]:
        """Nothing: the driver measures the groups that it trains on."""
        return {}
