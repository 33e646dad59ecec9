"""An engine made of a transformers model and a decoding loop."""

from collections.abc import Iterable

import numpy as np
import torch

from env_runners.engines import cpu_linear, decode_attention
from env_runners.engines.base import Engine
from env_runners.engines.decoding import MAX_WIDTH, DecodingBatch, has_plain_cache
from env_runners.engines.episode_kv_cache import EpisodeKvCache
from env_runners.engines.requests import Request
from env_runners.engines.spec import EngineSpec
from env_runners.models import nf4
from env_runners.models.expert_routing import Recorder
from env_runners.models.introspection import adapter_tensors, is_recurrent, stored_tensors
from env_runners.models.loading import cast_parameters
from env_runners.records import Sampling
from env_runners.weight_sync.chunks import Chunk
from env_runners.weight_sync.pinned_copies import sent_to

# Rows times their longest final length: what bounds a batch's cache.
MAX_BATCH_TOKENS = 65_536
MAX_BATCHES = 4  # that can't be merged, each of which takes a forward pass in every step
MIN_WIDE_BATCH = 16  # requests, from which one that joins others shares its prompts' rows
STATE_TOKENS = 512  # whose keys and values take about as much as a recurrent state


def _distribution(sampling: Sampling) -> tuple[float, ...]:
    """Return the settings that requests must share to be in one batch."""
    return sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p


def _final_length(request: Request) -> int:
    return len(request.prompt) + request.sampling.max_tokens


class TransformersEngine(Engine):
    """Admits requests between decoding steps, and merges their batch into a running one."""

    takes_checkpoint_names = False

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        # To be quantised, the weights must be the stored ones, not rounded first.
        self.model = spec.model.load("auto" if spec.model.four_bit else self.dtype)
        decode_attention.install(self.model)
        if spec.model.lora:
            spec.model.with_adapter(self.model)
        if spec.model.four_bit:
            nf4.quantise(self.model, spec.device)
            cast_parameters(self.model, self.dtype)
        if not spec.gpus:
            cpu_linear.install(self.model)
        self.model.to(spec.device)
        self._cache_tokens = spec.cache_tokens or 3 * MAX_BATCH_TOKENS
        plain = has_plain_cache(self.model)
        self._kept = EpisodeKvCache(self._cache_tokens // 3) if plain else None
        self._min_tokens = STATE_TOKENS if is_recurrent(self.model) else 0
        self._run = Recorder(self.model)
        self._queue: dict[str, Request] = {}
        self._batches: list[DecodingBatch] = []
        self._awaited: dict[str, torch.Tensor] = {}

    def _add(self, key: str, request: Request) -> None:
        self._queue[key] = request

    @torch.inference_mode()
    def _step(self) -> Iterable[tuple[str, int, float]]:
        self._merge()
        if self._queue and len(self._batches) < MAX_BATCHES and (admitted := self._admit()):
            # A row's width is paid for in every step, so only batches of one width are merged.
            width = 1 if self._batches and len(admitted) < MIN_WIDE_BATCH else MAX_WIDTH
            self._batches.append(DecodingBatch(self._run, admitted, self._kept, width))
        return [token for batch in self._batches for token in batch.step()]

    def _merge(self) -> None:
        if self._kept is None or len(self._batches) < 2:  # Only plain caches can be joined.
            return
        merged: dict[tuple[float, ...], DecodingBatch] = {}
        for batch in self._batches:
            first = merged.setdefault((batch.width, *_distribution(batch.sampling)), batch)
            if first is not batch:
                first.absorb(batch)
        self._batches = list(merged.values())

    def _admit(self) -> dict[str, Request]:
        """Take the first requests that fit. While others run, take all or wait for more room."""
        running = [request for key, request in self._running.items() if key not in self._queue]
        wanted = _distribution(next(iter(self._queue.values())).sampling)
        keys: list[str] = []
        free = self._cache_tokens - (self._kept.tokens if self._kept else 0)
        # Half, since the cache is copied when rows leave it.
        budget = min(MAX_BATCH_TOKENS, free / 2)
        longest = max([self._min_tokens, *map(_final_length, running)])
        for key, request in self._queue.items():
            if _distribution(request.sampling) == wanted:
                longest = max(longest, _final_length(request))
                if (keys or running) and (len(running) + len(keys) + 1) * longest > budget:
                    # A few at a time would compute each group's prompt many times.
                    keys = keys if len(keys) >= len(running) else []
                    break
                keys.append(key)
        return {key: self._queue.pop(key) for key in keys}

    def _routes(self, key: str) -> list[np.ndarray]:
        return next((batch.routes(key) for batch in self._batches if key in batch), [])

    @torch.inference_mode()
    def _remove(self, keys: list[str]) -> None:
        for key in keys:
            self._queue.pop(key, None)
        for batch in self._batches:
            batch.drop(set(keys))
        self._batches = [batch for batch in self._batches if batch]

    def pause(self) -> None:
        super().pause()
        if self._kept:
            self._kept.clear()

    def _begin_weights(self) -> None:
        self._awaited = (adapter_tensors if self.spec.model.lora else stored_tensors)(self.model)

    @torch.no_grad()
    def load_weights(self, chunk: Chunk) -> None:
        for name, tensor in chunk.items():
            if name not in self._awaited or self._awaited[name].shape != tensor.shape:
                raise RuntimeError(f"The engine has no place for {name} {list(tensor.shape)}.")
            self._awaited.pop(name).copy_(sent_to(tensor, self.spec.device))

    def _finish_weights(self) -> set[str]:
        if not self.spec.gpus:
            cpu_linear.install(self.model)
        return set(self._awaited)

    def _sleep(self) -> None:
        self.model.to("cpu")
        torch.cuda.empty_cache()

    def _wake(self, part: str) -> None:
        self.model.to(self.spec.device)  # Each batch makes its own cache.

    def close(self) -> None:
        del self.model, self._run
