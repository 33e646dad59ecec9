"""The driver's handle on the runners."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import ray
from ray.exceptions import GetTimeoutError
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from env_runners.engines.base import Engine
from env_runners.group_summary import RunnerReport
from env_runners.records import TaskBatch, TokenPath
from env_runners.runner import EngineInfo, GRPOEnvRunner, RunnerSpec
from env_runners.weight_sync.chunks import Chunk
from learner.config import GRPOConfig
from learner.driver.cluster import Reservation
from learner.driver.faults import raise_if_final, refusal, unwrap
from learner.monitoring.logs import activity
from learner.records import GroupRefs
from learner.worker.runner_fanout import SyncResult
from rewards.base.errors import InputError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

REPORTS = "reports"  # a concurrency group
REPORTS_IN_A_TIMEOUT = 4


class _PendingCall(NamedTuple):
    future: Future[Any]
    others: tuple[Any, ...]  # references to the call's other results, which the driver never reads


class GRPORunnerGroup(EnvRunnerGroup):
    """Runners by slot. One that dies, hangs or fails is set aside in `lost` until replaced.

    Its replacement is `starting` until its engine has loaded, and `idle` until it has weights.
    """

    def __init__(self, config: GRPOConfig, spec: RunnerSpec, reservation: Reservation) -> None:
        # It holds a tokenizer, which takes too long to pickle again for each runner.
        self._spec: Any = ray.put(spec) if reservation.placement.runners.actors else spec
        self._reservation = reservation
        self._call_timeout_s = config.stall_timeout_s
        self._runners: dict[int, Any] = {}
        self.lost: dict[int, str] = {}  # and why
        self.starting: dict[int, float] = {}  # and by when
        self.idle: set[int] = set()
        self.probes: dict[int, list[TokenPath]] = {}  # what each sampled from its latest weights
        self._pending: dict[int, _PendingCall] = {}  # at most one for each runner
        self._done: SimpleQueue[tuple[int, Future[Any]]] = SimpleQueue()
        role = reservation.placement.runners
        super().__init__(
            config=config.replaced(num_env_runners=role.actors), local_env_runner=False
        )

    def _make_worker(self, *, worker_index: int, config: Any, **kwargs: Any) -> Any:
        """Makes a runner in its bundle. RLlib's own can use only the driver's placement group."""
        slot = max(0, worker_index - 1)
        if worker_index == 0:
            self._runners[slot] = self.env_runner_cls(config=config, worker_index=0)
        else:
            extras = dict(self._reservation.placement.runners.request)
            variables = self._reservation.runner_environment(slot)
            actor = self._actor_class.options(
                num_cpus=extras.pop("CPU"),
                num_gpus=extras.pop("GPU", 0),
                resources=extras,
                runtime_env={"env_vars": variables} if variables else None,
                scheduling_strategy=self._reservation.bundle(slot),
            )
            self._runners[slot] = actor.remote(config=config, worker_index=worker_index)
        return self._runners[slot]

    @cached_property
    def _actor_class(self) -> Any:
        return ray.remote(concurrency_groups={REPORTS: 1})(self.env_runner_cls)

    @property
    def slots(self) -> list[int]:
        """The runners whose engines are up, as far as is known."""
        return [s for s in self._runners if s not in self.lost and s not in self.starting]

    @property
    def handles(self) -> Mapping[int, Any]:
        return self._runners

    @property
    def working(self) -> list[int]:
        """The runners that are up and have weights, and so can sample."""
        return [slot for slot in self.slots if slot not in self.idle]

    def start(self) -> EngineInfo:
        """Loads the engines, which stay paused until they get weights."""
        activity.info("starting the engines")
        arguments = dict.fromkeys(self.slots, (self._spec,))
        if not (infos := self.call(GRPOEnvRunner.start, arguments, self._reservation.timeout_s)):
            raise RuntimeError(f"No runner started: {self.loss()}") from self.loss()
        self.info = next(iter(infos.values()))
        for info in infos.values():
            self._check(info)
        return self.info

    def _check(self, info: EngineInfo) -> None:
        if info.name != self.info.name:
            raise InputError("engine: auto chose differently on different nodes. Name one engine.")

    def replace_lost(self) -> None:
        """Starts a runner for each lost one. `reports` notices when they are up."""
        for slot in list(self.lost):
            actors = self._worker_manager.actors()
            for key in [key for key in actors if actors[key] is self._runners[slot]]:
                self._worker_manager.remove_actor(key)
            runner = self._make_worker(worker_index=slot + 1, config=self._remote_config_obj_ref)
            self._worker_manager.add_actors([runner])
            self.starting[slot] = time.monotonic() + self._reservation.timeout_s
            self._watch(slot, runner.start.remote(self._spec))
            del self.lost[slot]

    def lose(self, slot: int, reason: str, cause: Exception | None = None) -> None:
        if self.local_env_runner is not None:
            raise RuntimeError(f"The runner {reason}.")
        ray.kill(self._runners[slot])
        self.lost[slot], self._cause = f"runner {slot + 1} {reason}", cause
        self.starting.pop(slot, None)
        self._pending.pop(slot, None)
        self.idle.discard(slot)
        self.probes.pop(slot, None)

    def _fail(self, slot: int, error: Exception) -> None:
        if slot not in self.starting:  # A runner that raised a final error is still of use.
            raise_if_final(error, "runner")
        if self.local_env_runner is not None:
            raise error
        self.lose(slot, f"failed: {unwrap(error)}", error)
        raise_if_final(error, "runner")

    def loss(self) -> Exception:
        """An error that says why each runner was lost, with the latest one's traceback."""
        error = RuntimeError("; ".join(self.lost.values()))
        error.__cause__ = self._cause
        return error

    def begin(self, slot: int, task_batches: list[TaskBatch]) -> None:
        """Sends tasks without waiting. If the runner has died, its next report shows that."""
        runner = self._runners[slot]
        (runner.begin if self.local_env_runner is not None else runner.begin.remote)(task_batches)

    def listen(self, slot: int) -> None:
        """Requests a runner's next report, on a thread that blocks no other call."""
        if self.local_env_runner is None and slot not in self._pending:
            sample = self._runners[slot].sample.options(concurrency_group=REPORTS, num_returns=3)
            self._watch(slot, *sample.remote(self._call_timeout_s / REPORTS_IN_A_TIMEOUT))

    def _watch(self, slot: int, answer: ray.ObjectRef, *others: ray.ObjectRef) -> None:
        self._pending[slot] = _PendingCall(future := answer.future(), others)
        future.add_done_callback(lambda done, put=self._done.put: put((slot, done)))

    def reports(self, wait_s: float) -> Iterator[tuple[int, RunnerReport, GroupRefs]]:
        """Yields the reports that have come in, and waits up to `wait_s` for the first."""
        if self.local_env_runner is not None:
            yield from self._local_reports(wait_s)
            return
        for slot, pending in self._finished_calls(wait_s):
            try:
                answer = pending.future.result()
                if slot in self.starting:
                    self._check(answer)
            except Exception as error:
                self._fail(slot, error)
                continue
            if self.starting.pop(slot, None):
                self.idle.add(slot)
            else:
                yield slot, answer, GroupRefs(pending.others[0], pending.others[1], answer.node)
        for slot in [slot for slot, due in self.starting.items() if due < time.monotonic()]:
            self.lose(slot, f"didn't start within {self._reservation.timeout_s:g} s")

    def _finished_calls(self, wait_s: float) -> Iterator[tuple[int, _PendingCall]]:
        with suppress(Empty):
            while True:
                slot, future = self._done.get(timeout=wait_s)
                wait_s = 0
                if slot in self._pending and self._pending[slot].future is future:
                    yield slot, self._pending.pop(slot)

    def _local_reports(self, wait_s: float) -> Iterator[tuple[int, RunnerReport, GroupRefs]]:
        while True:
            try:
                report, groups, rollouts = self._runners[0].sample(wait_s)
            except Exception as error:
                self._fail(0, error)
            yield 0, report, GroupRefs(groups, rollouts, report.node)
            if not report.outcomes:
                return
            wait_s = 0

    def cancel(self) -> None:
        """Drops all tasks, and drains pending `sample` calls, which would take later reports."""
        self.call(GRPOEnvRunner.cancel, dict.fromkeys(self.slots, ()))
        asked = [self._pending.pop(slot).future for slot in self.slots if slot in self._pending]
        wait(asked, self._call_timeout_s)

    def call(
        self,
        method: Callable[[GRPOEnvRunner, *Ts], T],
        arguments: Mapping[int, tuple[*Ts]],
        timeout_s: float | None = None,
    ) -> dict[int, T]:
        """Calls the given slots at once. Those that are lost on the way are left out."""
        timeout_s = timeout_s or self._call_timeout_s
        living = (slot for slot in arguments if slot not in self.lost)
        methods = {slot: getattr(self._runners[slot], method.__name__) for slot in living}
        if self.local_env_runner is not None:
            try:
                return {slot: bound(*arguments[slot]) for slot, bound in methods.items()}
            except Exception as error:
                self._fail(0, error)
        if pending := {slot: bound.remote(*arguments[slot]) for slot, bound in methods.items()}:
            ray.wait(list(pending.values()), num_returns=len(pending), timeout=timeout_s)
        return self._settle(pending, timeout_s)

    def _settle(self, calls: Mapping[int, Any], waited_s: float) -> dict[int, Any]:
        """Returns the answers to calls whose time is up, and loses the runners that gave none."""
        answers = {}
        for slot, answer in calls.items():
            try:
                answers[slot] = ray.get(answer, timeout=1)
            except GetTimeoutError:
                self.lose(slot, f"didn't answer for {waited_s:g} s")
            except Exception as error:
                self._fail(slot, error)
        return answers

    def on_engines(
        self, slots: Iterable[int], method: Callable[[Any, *Ts], T], *args: *Ts
    ) -> dict[int, T]:
        return self.call(GRPOEnvRunner.on_engine, dict.fromkeys(slots, (method, *args)))

    def send_weights(self, chunks: Iterable[Any], version: int, slots: list[int]) -> None:
        """Sends weights from this process. The engines pause from the first chunk to the last."""
        for index, chunk in enumerate(chunks):
            if self.local_env_runner is not None:
                chunk = chunk if isinstance(chunk, Chunk) else ray.get(chunk)
            elif isinstance(chunk, Chunk):
                chunk = ray.put(chunk)
            self.on_engines(slots, Engine.take_weights, chunk, not index)
        self.end_sync(SyncResult({}, self.on_engines(slots, Engine.finish_weights, version)))

    def end_sync(self, result: SyncResult) -> None:
        """Keeps the engines' probes for the next update, and deals with the calls that failed."""
        self.probes = {slot: one for slot, one in (self.probes | result.probes).items() if one}
        self._settle(result.failed, self._call_timeout_s)
        for slot in result.failed.keys() - self.lost.keys():  # It answered, but was left behind.
            self.lose(slot, f"didn't answer for {self._call_timeout_s:g} s")

    sync_weights = sync_env_runner_states = refusal("the driver sends weights after each update")

    def stop(self) -> None:
        try:
            self.call(GRPOEnvRunner.stop, dict.fromkeys(self.slots, ()), timeout_s=10)
        finally:
            self._worker_manager.clear()
            self._runners.clear()
