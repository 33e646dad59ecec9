"""`Engine`: decodes requests on the event loop, and pauses them for new weights."""

import asyncio
import time
from itertools import count

from env_runners.engines.backend import Backend
from env_runners.engines.requests import Completion, Request
from env_runners.engines.spec import EngineSpec
from env_runners.engines.weight_probe import probe_path, probe_requests
from env_runners.models.expert_routing import NO_ROUTES, Routes
from env_runners.prompts.image_inputs import ImageInputs
from env_runners.records import Sampling, TokenPath
from env_runners.weight_sync.chunks import Chunk, chunked
from env_runners.weight_sync.deltas import HeldWeights, Patch


class Engine(Backend):
    """Samples token ids for many requests at once, one decoding step per turn of the event loop.

    All methods run on that loop, so weights can only change between steps. An engine starts out
    paused, and samples nothing until it has been given a whole version of the weights.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.dtype = spec.model.dtype(spec.device)
        self.version: int | None = None
        self.compute_s = 0.0
        self._waiting: list[Request] = []
        self._running: dict[str, Request] = {}
        self._latest_prompt: list[int] = []
        self._keys, self._held = map(str, count()), HeldWeights()
        self._paused, self._asleep, self._scheduled = True, False, False

    async def generate(
        self,
        ids: list[int],
        sampling: Sampling,
        seed: int,
        visual: ImageInputs | None = None,
        routes: Routes = NO_ROUTES,
        owner: object = None,
        into: Completion | None = None,
    ) -> Completion:
        """Sample a completion of `ids`. `routes` are the known expert routes of the first ids.

        The engine may keep their KV cache for `owner`'s next request, while `owner` lives. A
        caller that wants the tokens as they come gives the completion to sample `into`.
        """
        done, completion = asyncio.get_running_loop().create_future(), into or Completion()
        completion.routes = routes
        request = Request(ids, sampling, seed, done, visual, completion, owner)
        self._waiting.append(request)
        self._latest_prompt = ids
        self._schedule()
        return await request.done

    def pause(self) -> None:
        """Requeue the running requests. They resume from their ids so far, with no stale cache."""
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
        """Release the GPU until the next weights arrive."""
        self.pause()
        if not self._asleep:
            self._sleep()
        self._asleep, self.version = True, None

    def keep_weights(self) -> None:
        """Sample from the weights that were loaded at the start, in a run that doesn't train."""
        self.version = 0
        self.resume()

    def begin_weights(self) -> None:
        self.pause()
        self.version = None
        if self._asleep:
            self._wake("weights")
        self._begin_weights()

    def take_weights(self, chunk: Chunk | Patch, first: bool) -> None:
        if first:
            self.begin_weights()
        for part in (
            chunked(self._held.apply(chunk).items()) if isinstance(chunk, Patch) else [chunk]
        ):
            self.load_weights(part)

    def finish_weights(self, version: int, temperature: float | None = None) -> list[TokenPath]:
        """Resume on the new weights. Return a probe, if the spec or `temperature` asks for one."""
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
        """Sample a few tokens ahead of all other requests, for the learner to check."""
        requests = probe_requests(self.spec, self._latest_prompt, version, temperature)
        held, self._waiting = self._waiting, list(requests)
        try:
            while self._waiting or self._running:
                self._advance(version)
        finally:
            unfinished, self._waiting, self._running = list(self._running), held, {}
            self._remove(unfinished)
        return list(map(probe_path, requests))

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
        """Admit the waiting requests, decode one step, and answer those that have finished."""
        arrivals = {next(self._keys): r for r in self._waiting if not r.done.cancelled()}
        self._waiting = []
        self._running |= arrivals
        for key, request in arrivals.items():
            request.begin()
            self._add(key, request)
        for key, token, logprob in self._step():
            request = self._running[key]
            if not request.done.done() and request.add(token, logprob, version, self.spec.chat):
                self._keep_routes(key)
                request.done.set_result(request.completion)
        if finished := [key for key, request in self._running.items() if request.done.done()]:
            self._remove(finished)
            for key in finished:
                del self._running[key]

    def _keep_routes(self, key: str) -> None:
        completion = self._running[key].completion
        completion.routes = completion.routes.then(self._routes(key))
