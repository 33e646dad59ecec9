"""The RLlib EnvRunner: an engine, envs and reward workers around one event loop."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import ray
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.

from env_runners.engines.base import Engine
from env_runners.engines.openmp_pool import dismiss_workers
from env_runners.engines.selection import ENGINES, choose_engine
from env_runners.engines.spec import EngineSpec
from env_runners.episodes.env_thread import PromptEnv
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.group_rollout import RolloutWorker
from env_runners.episodes.task_queue import TaskQueue
from env_runners.group_summary import RunnerReport, summarise
from env_runners.prompts.row_records import Row
from env_runners.quiet_logging import quiet_libraries
from env_runners.records import Dropped, Group, Task, TaskBatch
from env_runners.rollout_json import Rollout, rollout
from env_runners.secret_masking import masked_outcome, masked_rollout
from rewards.base.errors import masking_errors
from rewards.base.output_masking import flush_output, mask_secrets
from rewards.scorer import Pools

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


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
    """Turns tasks into scored groups, on an event loop whose thread samples between calls.

    It loads nothing before `start`, so the driver decides who loads first on a shared GPU.
    """

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self._has_secrets = mask_secrets(config.secrets())  # Its children inherit its output.
        self.engine: Engine
        self._workers: dict[str, RolloutWorker] = {}
        self._tasks = TaskQueue(self._run_task)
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
        for sandbox in {config.sandbox for config in spec.parts.values() if config.sandbox}:
            sandbox.check()  # This node may lack what the driver's has.
        with quiet_libraries(self.config.log_level):
            name, reason = choose_engine(spec.engine)
            self._on_loop(set_num_threads, spec.threads)
            self.engine = self._on_loop(ENGINES[name], spec.engine)
        self._parts = spec.parts
        pools: Pools = {}
        for part, config in spec.parts.items():
            self._workers[part] = RolloutWorker(config, self.engine, pools)
        return EngineInfo(name, reason, self.engine.dtype, self.engine.takes_checkpoint_names)

    def begin(self, task_batches: list[TaskBatch]) -> None:
        dismiss_workers()  # A learner in this process computes on the calling thread.
        # In one turn of the loop, so that the engine's batches don't depend on timing.
        self._on_loop(self._tasks.start, task_batches)

    @masking_errors()
    def sample(
        self, wait_s: float = 0.0
    ) -> tuple[RunnerReport, dict[int, Group], dict[int, Rollout]]:
        """Return the next batch to finish within `wait_s`, if any. Other calls may run meanwhile.

        The driver reads the report. Groups and rollouts, by task id, stay in the object store.
        """
        outcomes = self._tasks.next_finished(wait_s)
        groups = {task_id: one for task_id, one in outcomes.items() if isinstance(one, Group)}
        summaries = {task_id: summarise(one) for task_id, one in outcomes.items()}
        rollouts = {task_id: rollout(group) for task_id, group in groups.items()}
        if self._has_secrets:  # The groups stay as they were sampled: they are trained on.
            summaries = {task_id: masked_outcome(one) for task_id, one in summaries.items()}
            rollouts = {task_id: masked_rollout(one) for task_id, one in rollouts.items()}
        before, self._reported = self._reported, (self._busy_s, self.engine.compute_s)
        busy_s, engine_s = (now - then for now, then in zip(self._reported, before, strict=True))
        waiting = any(worker.deadline > time.monotonic() for worker in self._workers.values())
        advanced = bool(outcomes or engine_s or waiting)
        return RunnerReport(advanced, busy_s, engine_s, self._node, summaries), groups, rollouts

    async def _run_task(self, task: Task) -> Group | Dropped:
        self._count_active(+1)
        try:
            return await self._workers[task.part].rollout_group(task)
        finally:
            self._count_active(-1)

    def _count_active(self, change: int) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._busy_s += self._clock - before if self._active else 0.0
        self._active += change
        if not self._active:
            dismiss_workers()

    def prompt_lengths(self, part: str, rows: list[Row]) -> list[int | None]:
        return self._on_loop(list, map(self._parts[part].prompt_length, rows))

    def cancel(self) -> None:
        """Drop all tasks, and end a `sample` that is waiting."""
        self._on_loop(self._tasks.cancel)

    def on_engine(self, method: Callable[[Any, *Ts], T], *args: *Ts) -> T:
        """Call one of `Engine`'s methods, between two decoding steps."""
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
        """Return no metrics: the driver measures the groups that it trains on."""
        return {}
