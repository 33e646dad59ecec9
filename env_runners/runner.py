"""The RLlib EnvRunner: an engine, envs and reward workers around one event loop."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.

from env_runners.engines.base import Engine, EngineSpec
from env_runners.engines.choice import ENGINES, choose_engine
from env_runners.engines.threads import dismiss_workers
from env_runners.engines.vllm_engine import VllmEngine
from env_runners.episodes.envs import PromptEnv
from env_runners.episodes.player import Player, Rules
from env_runners.records import Dropped, Group, Report, Task
from env_runners.weights import nccl
from env_runners.weights.chunks import Chunk
from rewards.scorer import Scorer
from rewards.specs import Reward

T = TypeVar("T")


@dataclass(frozen=True)
class RunnerSpec:
    engine: EngineSpec
    rules: Rules
    rewards: list[Reward]
    reward_timeout_s: float
    reward_workers: int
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
        self.engine: Engine
        self._player: Player | None = None
        self._groups: dict[int, Future[Group | Dropped]] = {}
        self._finished = self._playing = 0
        self._busy_s, self._clock = 0.0, time.monotonic()
        self._reported = 0.0, 0.0  # seconds busy, and in the engine
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="sampling", daemon=True).start()

    def _on_loop(self, function: Callable[..., T], *args: Any) -> T:
        async def call() -> T:
            return function(*args)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def start(self, spec: RunnerSpec) -> EngineInfo:
        name, reason = choose_engine(spec.engine)
        self._on_loop(set_num_threads, spec.threads)
        self.engine = self._on_loop(ENGINES[name], spec.engine)
        scorer = Scorer(spec.rewards, spec.reward_timeout_s, spec.reward_workers)
        self._player = Player(spec.rules, spec.engine.chat, self.engine, scorer)
        return EngineInfo(name, reason, self.engine.dtype, self.engine.takes_checkpoint_names)

    def sample(self, tasks: dict[int, Task] | None = None, wait_s: float = 0.0) -> Report:
        """Starts `tasks`, and returns what has finished, waiting up to `wait_s` for any to."""
        if tasks:
            dismiss_workers()  # A learner in this process computes on the calling thread.
            # In one turn of the loop, so that the engine's batches don't depend on timing.
            self._on_loop(self._begin, tasks)
        wait(self._groups.values(), wait_s, FIRST_COMPLETED)
        done = [ticket for ticket, future in self._groups.items() if future.done()]
        self._finished += len(done)
        groups = {ticket: self._groups.pop(ticket).result() for ticket in done}
        before, self._reported = self._reported, (self._busy_s, self.engine.compute_s)
        busy_s, engine_s = (now - then for now, then in zip(self._reported, before, strict=True))
        return Report(self.engine.steps + self._finished, busy_s, engine_s, groups)

    def _begin(self, tasks: dict[int, Task]) -> None:
        for ticket, task in tasks.items():
            self._groups[ticket] = asyncio.run_coroutine_threadsafe(self._play(task), self._loop)

    async def _play(self, task: Task) -> Group | Dropped:
        assert self._player is not None
        self._count(+1)
        try:
            return await self._player.play_group(task)
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._busy_s += self._clock - before if self._playing else 0.0
        self._playing += change
        if not self._playing:
            dismiss_workers()

    def cancel(self) -> None:
        while self._groups:
            self._groups.popitem()[1].cancel()

    def sleep(self) -> None:
        self._on_loop(self.engine.sleep)

    def join(self, group: nccl.Rendezvous, first_rank: int) -> None:
        assert isinstance(self.engine, VllmEngine)
        self._on_loop(self.engine.join, group, first_rank)

    def keep_weights(self) -> None:
        self._on_loop(self.engine.keep_weights)

    def begin_weights(self) -> None:
        self._on_loop(self.engine.begin_weights)

    def load_weights(self, chunk: Chunk) -> None:
        self._on_loop(self.engine.load_weights, chunk)

    def finish_weights(self, version: int) -> None:
        self._on_loop(self.engine.finish_weights, version)

    def stop(self) -> None:
        self.cancel()
        if self._player is not None:
            self._player.close()
            self._player = None
            self._on_loop(self.engine.pause)
            self._on_loop(self.engine.close)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def assert_healthy(self) -> None:
        if self._loop.is_closed():
            raise RuntimeError("This runner has been stopped.")

    def get_spaces(self) -> dict[str, tuple[Any, Any]]:
        spaces = PromptEnv.observation_space, PromptEnv.action_space
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

    def get_metrics(self) -> dict[str, Any]:
        """Nothing: the driver measures the groups that it trains on."""
        return {}
