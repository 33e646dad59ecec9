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

from env_runners.chatter import hushed
from env_runners.engines.base import Engine
from env_runners.engines.choice import ENGINES, choose_engine
from env_runners.engines.spec import EngineSpec
from env_runners.engines.threads import dismiss_workers
from env_runners.episodes.envs import PromptEnv
from env_runners.episodes.player import Player, players, together
from env_runners.episodes.rules import Rules
from env_runners.masking import masked_outcome, masked_rollout
from env_runners.outlines import Outline, Report
from env_runners.records import Dropped, Group, Lot, Task
from env_runners.rollouts import Rollout, rollout
from rewards.errors import masking_errors
from rewards.output_masking import flush_output, mask_secrets

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Playing = asyncio.Task[dict[int, Group | Dropped]]  # a lot


class RunnerSpec(NamedTuple):
    engine: EngineSpec
    parts: dict[str, Rules]  # by the name that a task gives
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
        self._players: dict[str, Player] = {}
        self._lots: set[Playing] = set()
        self._finished: SimpleQueue[Playing | None] = SimpleQueue()
        self._node = ray.get_runtime_context().get_node_id()
        self._playing = 0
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
        with hushed(self.config.log_level):
            name, reason = choose_engine(spec.engine)
            self._on_loop(set_num_threads, spec.threads)
            self.engine = self._on_loop(ENGINES[name], spec.engine)
        self._players = players(spec.parts, self.engine)
        return EngineInfo(name, reason, self.engine.dtype, self.engine.takes_checkpoint_names)

    def begin(self, lots: list[Lot]) -> None:
        dismiss_workers()  # A learner in this process computes on the calling thread.
        # In one turn of the loop, so that the engine's batches don't depend on timing.
        self._on_loop(self._begin, lots)

    @masking_errors()
    def sample(self, wait_s: float = 0.0) -> tuple[Report, dict[int, Group], dict[int, Rollout]]:
        """The next lot to finish within `wait_s`, if any. Other calls may go on meanwhile.

        The driver reads the report. The other two stay in the object store, by ticket.
        """
        try:
            finished = self._finished.get(timeout=wait_s)
        except Empty:
            finished = None
        outcomes = finished.result() if finished else {}
        groups = {ticket: one for ticket, one in outcomes.items() if isinstance(one, Group)}
        told = {
            t: Outline.of(one) if isinstance(one, Group) else one for t, one in outcomes.items()
        }
        rollouts = {ticket: rollout(group) for ticket, group in groups.items()}
        if self._has_secrets:  # The groups stay as they were sampled: they are trained on.
            told = {ticket: masked_outcome(one) for ticket, one in told.items()}
            rollouts = {ticket: masked_rollout(one) for ticket, one in rollouts.items()}
        before, self._reported = self._reported, (self._busy_s, self.engine.compute_s)
        busy_s, engine_s = (now - then for now, then in zip(self._reported, before, strict=True))
        waiting = any(player.due > time.monotonic() for player in self._players.values())
        report = Report(bool(told or engine_s or waiting), busy_s, engine_s, self._node, told)
        return report, groups, rollouts

    def _begin(self, lots: list[Lot]) -> None:
        for lot in lots:
            self._lots.add(playing := self._loop.create_task(self._play_lot(lot)))
            playing.add_done_callback(self._hand_in)

    def _hand_in(self, playing: Playing) -> None:
        if playing in self._lots:
            self._lots.remove(playing)
            self._finished.put(playing)
        elif not playing.cancelled():
            playing.exception()  # It failed as it was cancelled, which asyncio would complain of.

    async def _play_lot(self, lot: Lot) -> dict[int, Group | Dropped]:
        return dict(zip(lot, await together(map(self._play, lot.values())), strict=True))

    async def _play(self, task: Task) -> Group | Dropped:
        self._count(+1)
        try:
            return await self._players[task.part].play_group(task)
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._busy_s += self._clock - before if self._playing else 0.0
        self._playing += change
        if not self._playing:
            dismiss_workers()

    def cancel(self) -> None:
        """Drops all lots, and ends a `sample` that is waiting."""
        self._on_loop(self._cancel)

    def _cancel(self) -> None:
        while self._lots:
            self._lots.pop().cancel()
        with suppress(Empty):
            while True:
                if dropped := self._finished.get_nowait():
                    self._hand_in(dropped)
        self._finished.put(None)

    def on_engine(self, method: Callable[[Any, *Ts], T], *args: *Ts) -> T:
        """Calls one of `Engine`'s methods, between two decoding steps."""
        return self._on_loop(getattr(self.engine, method.__name__), *args)

    def stop(self) -> None:
        if self._players:
            self.cancel()
            while self._players:
                self._on_loop(self._players.popitem()[1].close)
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
