"""The interface to an engine, and all that the two engines have in common."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import ClassVar, Literal, Protocol

import numpy as np

from env_runners.engines import weight_probe
from env_runners.engines.spec import EngineSpec
from env_runners.models.expert_routing import NO_ROUTES, Routes
from env_runners.prompts.image_inputs import ImageInputs
from env_runners.records import Sampling, TokenPath, derive_seed
from env_runners.weight_sync.chunks import Chunk


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    cut: bool = False  # at the token limit, rather than ended by the model or a stop string
    routes: Routes = NO_ROUTES  # of the prompt and of all but the last id, if the engine tells


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    base_seed: int
    done: asyncio.Future[Completion]
    visual: ImageInputs | None = None
    completion: Completion = field(default_factory=Completion)
    owner: object = None

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.completion.ids

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - len(self.completion.ids)

    @property
    def seed(self) -> int:
        """Differs once a request is taken up again, or it would draw the same noise twice."""
        return derive_seed(self.base_seed, len(self.completion.ids))


class Generating(Protocol):
    """All of an engine that an episode needs."""

    async def generate(
        self,
        ids: list[int],
        sampling: Sampling,
        seed: int,
        visual: ImageInputs | None,
        routes: Routes,
        owner: object,
    ) -> Completion: ...


class Engine(ABC):
    """Samples token ids for many requests at once, one decoding step per turn of the event loop.

    All methods run on that loop, so weights can only change between steps. An engine starts out
    paused, and samples nothing until it has been given a whole version of the weights.
    """

    # Whether weights should arrive under their names on disk, or those in transformers' memory.
    takes_checkpoint_names: ClassVar[bool]

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.dtype = spec.model.dtype(spec.device)
        self.version: int | None = None
        self.compute_s = 0.0
        self._waiting: list[Request] = []
        self._running: dict[str, Request] = {}
        self._latest_prompt: list[int] = []
        self._keys = map(str, count())
        self._paused, self._asleep, self._scheduled = True, False, False

    async def generate(
        self,
        ids: list[int],
        sampling: Sampling,
        seed: int,
        visual: ImageInputs | None = None,
        routes: Routes = NO_ROUTES,
        owner: object = None,
    ) -> Completion:
        """`routes` are those already known, of the first `ids`.

        For as long as `owner` lives, it may come back to go on from these ids.
        """
        done = asyncio.get_running_loop().create_future()
        request = Request(ids, sampling, seed, done, visual, Completion(routes=routes), owner)
        self._waiting.append(request)
        self._latest_prompt = ids
        self._schedule()
        return await request.done

    def pause(self) -> None:
        """Takes requests back. They go on from their ids so far, with no stale cache."""
        self._paused = True
        for key in self._running:
            self._keep_routes(key)
        self._remove(list(self._running))
        self._waiting[:0] = self._running.values()
        self._running.clear()

    def resume(self) -> None:
        self._paused = False
        self._schedule()

    def sleep(self) -> None:
        """Gives up the GPU until the next weights arrive."""
        self.pause()
        if not self._asleep:
            self._sleep()
        self._asleep, self.version = True, None

    def keep_weights(self) -> None:
        """Samples from the weights that were loaded at the start, for when nothing trains."""
        self.version = 0
        self.resume()

    def begin_weights(self) -> None:
        self.pause()
        self.version = None
        if self._asleep:
            self._wake("weights")
        self._begin_weights()

    def take_weights(self, chunk: Chunk, first: bool) -> None:
        if first:
            self.begin_weights()
        self.load_weights(chunk)

    def finish_weights(self, version: int, temperature: float | None = None) -> list[TokenPath]:
        """Returns a probe of them, if the spec or a `temperature` asks for one."""
        if missing := sorted(self._finish_weights()):
            raise RuntimeError(f"The engine got no new weights for {', '.join(missing[:5])}.")
        if self._asleep:
            self._wake("kv_cache")
        self._asleep, self.version = False, version
        temperature = self.spec.probe_temperature if temperature is None else temperature
        paths = [] if temperature is None else self._probe(version, temperature)
        self.resume()
        return paths

    def _probe(self, version: int, temperature: float) -> list[TokenPath]:
        """Samples ahead of all other requests, and with no filter, which would magnify rounding."""
        prompt, length = weight_probe.request(
            self.spec.chat, self._latest_prompt, self.spec.context
        )
        sampling, loop = Sampling(length, temperature), asyncio.get_running_loop()
        seeds = (derive_seed(version, number) for number in range(weight_probe.COMPLETIONS))
        requests = [Request(prompt, sampling, seed, loop.create_future()) for seed in seeds]
        held, self._waiting = self._waiting, list(requests)
        try:
            while self._waiting or self._running:
                self._advance(version)
        finally:
            unfinished, self._waiting, self._running = list(self._running), held, {}
            self._remove(unfinished)
        return [
            TokenPath(
                np.array(request.ids),
                np.arange(len(prompt), len(request.ids)),
                np.array(request.completion.logprobs, np.float32),
                np.array(request.completion.versions),
                routes=request.completion.routes,
            )
            for request in requests
        ]

    def _schedule(self) -> None:
        if not self._scheduled and (self._waiting or self._running):
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._tick)

    def _tick(self) -> None:
        self._scheduled = False
        if self._paused or self.version is None:
            return
        start = time.perf_counter()
        try:
            self._advance(self.version)
        except Exception as error:
            for request in [*self._waiting, *self._running.values()]:
                if not request.done.done():
                    request.done.set_exception(error)
            failed, self._waiting, self._running = list(self._running), [], {}
            self._remove(failed)  # or their next tokens would arrive with nobody to take them
        self.compute_s += time.perf_counter() - start
        self._schedule()

    def _advance(self, version: int) -> None:
        arrivals = {next(self._keys): r for r in self._waiting if not r.done.cancelled()}
        self._waiting = []
        self._running |= arrivals
        for key, request in arrivals.items():
            self._add(key, request)
        for key, token, logprob in self._step():
            if (request := self._running[key]).done.done():
                continue
            request.completion.ids.append(token)
            request.completion.logprobs.append(logprob)
            request.completion.versions.append(version)
            if (ended := self._has_ended(request)) or not request.tokens_left:
                request.completion.cut = not ended
                self._keep_routes(key)
                request.done.set_result(request.completion)
        if finished := [key for key, request in self._running.items() if request.done.done()]:
            self._remove(finished)
            for key in finished:
                del self._running[key]

    def _keep_routes(self, key: str) -> None:
        completion = self._running[key].completion
        completion.routes = completion.routes.then(self._routes(key))

    def _has_ended(self, request: Request) -> bool:
        ids, stops = request.completion.ids, request.sampling.stop
        if ids[-1] in self.spec.chat.stop_ids:
            return True
        if not stops:
            return False
        # A token holds at least a byte. One more, as decoders trim the first one's space.
        reach = max(len(stop.encode()) for stop in stops) + 1
        tail = self.spec.chat.tokenizer.decode(ids[-reach:])
        return any(stop in tail for stop in stops)

    @abstractmethod
    def _add(self, key: str, request: Request) -> None: ...

    @abstractmethod
    def _step(self) -> Iterable[tuple[str, int, float]]:
        """Decodes once: the key, id and log-prob of each new token."""

    @abstractmethod
    def _routes(self, key: str) -> list[np.ndarray]:
        """Of the ids that were read for a request, after those that it had when it was added."""

    @abstractmethod
    def _remove(self, keys: list[str]) -> None: ...

    @abstractmethod
    def _begin_weights(self) -> None: ...

    @abstractmethod
    def load_weights(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def _finish_weights(self) -> set[str]:
        """Returns the names of the tensors that should have arrived and didn't."""

    @abstractmethod
    def _sleep(self) -> None: ...

    @abstractmethod
    def _wake(self, part: Literal["weights", "kv_cache"]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
