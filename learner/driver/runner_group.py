"""The driver's side of the runners."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, TypeVarTuple

import ray
from ray.exceptions import GetTimeoutError
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from env_runners.engines.base import Engine
from env_runners.runner import EngineInfo, GRPOEnvRunner, RunnerSpec
from env_runners.weights.chunks import Chunk
from learner.config import GRPOConfig
from learner.driver.cluster import Reservation
from learner.driver.faults import raise_if_final, refusal, unwrap
from learner.monitoring.logs import activity
from rewards.errors import InputError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class GRPORunnerGroup(EnvRunnerGroup):
    """Runners by slot. One that dies, hangs or fails is set aside in `lost` until replaced."""

    def __init__(self, config: GRPOConfig, spec: RunnerSpec, reservation: Reservation) -> None:
        self._spec, self._reservation = spec, reservation
        self._call_timeout_s = config.stall_timeout_s
        self._runners: dict[int, Any] = {}
        self.lost: dict[int, str] = {}  # and why
        role = reservation.placement.runners
        super().__init__(
            config=config.replaced(num_env_runners=role.actors), local_env_runner=False
        )

    def _make_worker(self, *, worker_index: int, config: Any, **kwargs: Any) -> Any:
        """RLlib's own can place a runner only in the group that the driver itself runs in."""
        slot = max(0, worker_index - 1)
        if worker_index == 0:
            self._runners[slot] = self.env_runner_cls(config=config, worker_index=0)
        else:
            extras = dict(self._reservation.placement.runners.request)
            variables = self._reservation.runner_environment(slot)
            actor = ray.remote(self.env_runner_cls).options(
                num_cpus=extras.pop("CPU"),
                num_gpus=extras.pop("GPU", 0),
                resources=extras,
                runtime_env={"env_vars": variables} if variables else None,
                scheduling_strategy=self._reservation.bundle(slot),
            )
            self._runners[slot] = actor.remote(config=config, worker_index=worker_index)
        return self._runners[slot]

    @property
    def slots(self) -> list[int]:
        """Of the runners that are in working order, as far as is known."""
        return [slot for slot in self._runners if slot not in self.lost]

    def start(self, slots: Iterable[int]) -> EngineInfo | None:
        """Loads the engines, which stay paused until they get weights."""
        activity.info("starting the engines")
        timeout_s = self._reservation.timeout_s
        infos = self.call(GRPOEnvRunner.start, dict.fromkeys(slots, (self._spec,)), timeout_s)
        if len({info.name for info in infos.values()}) > 1:
            raise InputError("engine: auto chose differently on different nodes. Name one engine.")
        return next(iter(infos.values()), None)

    def replace_lost(self) -> list[int]:
        self._reservation.wait()
        slots = list(self.lost)
        for slot in slots:
            actors = self._worker_manager.actors()
            self._worker_manager.remove_actor(
                next(key for key in actors if actors[key] is self._runners[slot])
            )
            runner = self._make_worker(worker_index=slot + 1, config=self._remote_config_obj_ref)
            self._worker_manager.add_actors([runner])
        self.lost.clear()
        self.start(slots)
        return slots

    def lose(self, slot: int, reason: str, cause: Exception | None = None) -> None:
        if self.local_env_runner is not None:
            raise RuntimeError(f"The runner {reason}.")
        ray.kill(self._runners[slot])
        self.lost[slot], self._cause = f"runner {slot + 1} {reason}", cause

    def loss(self) -> Exception:
        """What became of the lost runners, with the latest one's traceback."""
        error = RuntimeError("; ".join(self.lost.values()))
        error.__cause__ = self._cause
        return error

    def call(
        self,
        method: Callable[[GRPOEnvRunner, *Ts], T],
        arguments: Mapping[int, tuple[*Ts]],
        timeout_s: float | None = None,
    ) -> dict[int, T]:
        """Calls the given slots at once. Those that are lost on the way are left out."""
        timeout_s, local = timeout_s or self._call_timeout_s, self.local_env_runner is not None
        living = (slot for slot in arguments if slot not in self.lost)
        methods = {slot: getattr(self._runners[slot], method.__name__) for slot in living}
        pending = {} if local else {s: m.remote(*arguments[s]) for s, m in methods.items()}
        if pending:
            ray.wait(list(pending.values()), num_returns=len(pending), timeout=timeout_s)
        answers = {}
        for s, bound in methods.items():
            try:
                answers[s] = bound(*arguments[s]) if local else ray.get(pending[s], timeout=1)
            except GetTimeoutError:
                self.lose(s, f"didn't answer for {timeout_s:g} s")
            except Exception as error:
                raise_if_final(error, "runner")
                if local:
                    raise
                self.lose(s, f"failed: {unwrap(error)}", error)
        return answers

    def on_engines(
        self, slots: Iterable[int], method: Callable[[Any, *Ts], None], *args: *Ts
    ) -> None:
        self.call(GRPOEnvRunner.on_engine, dict.fromkeys(slots, (method, *args)))

    def send_weights(self, chunks: Iterable[Any], version: int, slots: list[int]) -> None:
        """Engines pause at the first call, and sample again only once the last has gone through."""
        activity.info("sending weights")
        self.on_engines(slots, Engine.begin_weights)
        for chunk in chunks:
            if self.local_env_runner is not None:
                chunk = chunk if isinstance(chunk, Chunk) else ray.get(chunk)
            elif isinstance(chunk, Chunk):
                chunk = ray.put(chunk)
            self.on_engines(slots, Engine.load_weights, chunk)
        self.on_engines(slots, Engine.finish_weights, version)

    sync_weights = sync_env_runner_states = refusal("the driver sends weights after each update")

    def stop(self) -> None:
        try:
            self.call(GRPOEnvRunner.stop, dict.fromkeys(self.slots, ()), timeout_s=10)
        finally:
            self._worker_manager.clear()
            self._runners.clear()
