"""Runners and learners that only take time, many to a process, behind handles that act as Ray's.

Their calls, reports and groups go through Ray as real ones do.
"""

import asyncio
import time
from bisect import insort
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import ray
import torch

from env_runners.group_summary import GroupSummary, RunnerReport
from env_runners.records import Task, TaskBatch, TokenPath
from env_runners.runner import EngineInfo
from learner.core.metric_accumulator import Stats
from learner.learner_spec import LearnerInfo
from learner.records import LearnerAssignment
from learner.worker.learner import STATS
from learner.worker.runner_fanout import SyncResult
from rewards.records import Scores

PROMPT, PROBE = 200, 32  # tokens
TICK_S = 0.05


class Pace(NamedTuple):
    """How fast the fake actors are. Rates are in tokens for each second of the simulation."""

    mean_length: int
    sigma: float  # of the lengths' logarithm
    sequence_tokens: float  # the most that one completion grows by
    engine_tokens: float  # and all of a runner's together
    learner_tokens: float
    restart_s: float
    chunks: int  # of weights
    chunk_s: float
    max_sequences: int  # that grow at once, as vLLM's `max_num_seqs`


def _summary(task: Task, pace: Pace, version: int) -> GroupSummary:
    rng, size, limit = np.random.default_rng(task.seed), task.size, task.sampling.max_tokens
    drawn = rng.lognormal(np.log(pace.mean_length) - pace.sigma**2 / 2, pace.sigma, size)
    lengths, rewards = tuple(drawn.clip(1, limit).astype(int).tolist()), rng.random(size).tolist()
    return GroupSummary(
        task.part,
        "",
        Scores(rewards, {"score": rewards}, {"score": 0}),
        rewards=tuple(rewards),
        env_rewards=(None,) * size,
        endings=("terminated",) * size,
        cut=tuple(length == limit for length in lengths),
        lengths=lengths,
        turn_lengths=tuple((length,) for length in lengths),
        turn_rewards=((),) * size,
        turns=size,
        invalid_actions=0,
        tool_errors=0,
        env_failure="",
        token_limit=limit,
        tokens=sum(lengths) + size * PROMPT,
        shared_tokens=PROMPT,
        own_tokens=lengths,
        version_sum=version * sum(lengths),
        oldest_version=version,
    )


@dataclass
class _UnfinishedBatch:
    summaries: dict[int, GroupSummary]
    completions_left: int


class Runner:
    """A fake runner. Its completions grow at one rate, which falls if there are too many.

    Past `max_sequences` they wait, and start in the order that they came, as in vLLM.
    """

    def __init__(self, pace: Pace) -> None:
        self._pace, self._node = pace, ray.get_runtime_context().get_node_id()
        self._grown, self._clock, self._busy_s = 0.0, time.monotonic(), 0.0
        self._waiting: deque[tuple[int, _UnfinishedBatch]] = deque()  # by their lengths
        self._running: list[tuple[float, _UnfinishedBatch]] = []  # by their ends, in `_grown`
        self._finished: asyncio.Queue[Any] = asyncio.Queue()
        self._version, self._paused = 0, True

    def tick(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        if self._running and not self._paused:
            rate = min(self._pace.sequence_tokens, self._pace.engine_tokens / len(self._running))
            self._grown += rate * (self._clock - before)
            self._busy_s += self._clock - before
            while self._running and self._running[0][0] <= self._grown:
                end, batch = self._running.pop(0)
                batch.completions_left -= 1
                if not batch.completions_left:
                    self._finished.put_nowait(batch.summaries)
                self._admit(end)

    def _admit(self, start: float) -> None:
        while self._waiting and len(self._running) < self._pace.max_sequences:
            length, batch = self._waiting.popleft()
            insort(self._running, (start + length, batch), key=itemgetter(0))

    async def start(self, spec: Any) -> EngineInfo:
        await asyncio.sleep(self._pace.restart_s)
        return EngineInfo("stand-in", "which only takes time", torch.float32, True)

    async def begin(self, task_batches: list[TaskBatch]) -> None:
        self.tick()
        for tasks in task_batches:
            summaries = {t: _summary(task, self._pace, self._version) for t, task in tasks.items()}
            lengths = [length for summary in summaries.values() for length in summary.lengths]
            batch = _UnfinishedBatch(summaries, len(lengths))
            self._waiting += ((length, batch) for length in lengths)
        self._admit(self._grown)

    async def sample(self, wait_s: float) -> tuple[RunnerReport, Any, Any]:
        """Returns the next finished batch. A group takes a byte a token, its rollout a quarter."""
        if isinstance(summaries := await self._finished.get(), Exception):
            raise summaries
        busy_s, self._busy_s = self._busy_s, 0.0
        groups = {t: np.zeros(sum(summary.lengths), np.uint8) for t, summary in summaries.items()}
        rollouts = {
            task_id: ({"completions": [{"text": "x" * (n // 4)} for n in summary.lengths]}, {})
            for task_id, summary in summaries.items()
        }
        return RunnerReport(True, busy_s, busy_s, self._node, summaries), groups, rollouts

    async def prompt_lengths(self, part: str, rows: list[Any]) -> list[int]:
        return [PROMPT] * len(rows)

    def hold(self, version: int | None) -> None:
        """Resumes on a version of the weights, or pauses."""
        self.tick()
        self._version, self._paused = self._version if version is None else version, version is None

    async def cancel(self) -> None:
        self._waiting, self._running = deque(), []
        self._finished.put_nowait({})

    stop = cancel

    def die(self) -> None:
        self._finished.put_nowait(RuntimeError("it was killed"))


class Learner:
    def __init__(self, pace: Pace, hosts: list[Any]) -> None:
        """Only the first is given `hosts`."""
        self._pace, self._hosts = pace, hosts
        self._runners: dict[int, int] = {}

    async def describe(self) -> LearnerInfo:
        return LearnerInfo(None, torch.float32, {}, True)

    async def receive(self, assignment: LearnerAssignment) -> None:
        slices = [one for minibatch in assignment.minibatches for one in minibatch]
        groups = {ref: await ref for ref in {one.groups for one in slices}}
        self._tokens = sum(
            len(groups[one.groups][one.task_id]) * len(one.episodes) / len(one.weights)
            for one in slices
        )

    async def update_received(self, check: Any, probes: Any) -> dict[str, Any]:
        await asyncio.sleep(seconds := self._tokens / self._pace.learner_tokens)
        return {STATS: {"seconds": Stats(seconds, 1, 0, seconds, seconds)}}

    async def meet_runners(self, new: dict[int, int]) -> None:
        self._runners |= new

    async def push_weights(self, select: Any, slots: list[int], version: int, _: bool) -> Any:
        """Pauses the runners for as long as the chunks would take, without a call for each."""
        if not self._hosts:
            return None
        numbers = [self._runners[slot] for slot in slots]
        await asyncio.gather(*(host.hold.remote(numbers, None) for host in self._hosts))
        await asyncio.sleep(self._pace.chunks * self._pace.chunk_s)
        await asyncio.gather(*(host.hold.remote(numbers, version) for host in self._hosts))
        probes = {slot: [TokenPath(*(np.arange(PROBE) for _ in range(4)))] for slot in slots}
        return SyncResult({}, probes)


@ray.remote(num_cpus=0, max_concurrency=10_000)
class Host:
    def __init__(self) -> None:
        self._living: dict[int, Any] = {}
        self._born: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._ticker = asyncio.ensure_future(self._tick())

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for one in self._living.values():
                if isinstance(one, Runner):
                    one.tick()

    async def add(self, number: int, kind: type, *args: Any) -> None:
        self._living[number] = kind(*args)
        self._born[number].set()

    async def call(self, number: int, name: str, *args: Any) -> Any:
        await self._born[number].wait()
        if number not in self._living:
            raise RuntimeError("it was killed")
        return await getattr(self._living[number], name)(*args)

    async def hold(self, numbers: list[int], version: int | None) -> None:
        for number in self._living.keys() & numbers:
            self._living[number].hold(version)

    async def kill(self, number: int) -> None:
        if isinstance(one := self._living.pop(number, None), Runner):
            one.die()


@dataclass(frozen=True)
class _Method:
    call: Any
    number: int
    name: str

    def options(self, num_returns: int, **_: Any) -> "_Method":
        return replace(self, call=self.call.options(num_returns=num_returns))

    def remote(self, *args: Any) -> Any:
        if self.name == "start":  # Or a host would unpickle the tokenizer for each of its runners.
            args = ([*args],)
        return self.call.remote(self.number, self.name, *args)


class Handle:
    _numbers = count()

    def __init__(self, hosts: list[Any], kind: type, *args: Any) -> None:
        self._number = next(self._numbers)
        self._host = hosts[self._number % len(hosts)]
        self._host.add.remote(self._number, kind, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self._number,)

    def __getattr__(self, name: str) -> _Method:
        return _Method(self._host.call, self._number, name)

    def kill(self) -> None:
        self._host.kill.remote(self._number)
