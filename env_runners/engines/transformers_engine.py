"""An engine made of a transformers model and a decoding loop."""

from collections.abc import Iterable

import numpy as np
import torch

from env_runners.engines import cpu_linear, decode_attention
from env_runners.engines.base import Engine
from env_runners.engines.decoding import DecodingBatch, has_plain_cache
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
STATE_TOKENS = 512  # whose keys and values take about as much as a recurrent state


def _distribution(sampling: Sampling) -> tuple[float, ...]:
    """Return the settings that requests must share to be in one batch."""
    return sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p


class TransformersEngine(Engine):
    """Decodes one batch at a time. Requests that arrive meanwhile form the next."""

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
        self._batch: DecodingBatch | None = None
        self._awaited: dict[str, torch.Tensor] = {}

    def _add(self, key: str, request: Request) -> None:
        self._queue[key] = request

    @torch.inference_mode()
    def _step(self) -> Iterable[tuple[str, int, float]]:
        if self._batch is None and self._queue:
            self._batch = DecodingBatch(self._run, self._admit(), self._kept)
        return self._batch.step() if self._batch else []

    def _admit(self) -> dict[str, Request]:
        first = next(iter(self._queue.values()))
        keys: list[str] = []
        free = self._cache_tokens - (self._kept.tokens if self._kept else 0)
        # Half, since the cache is copied when rows leave it.
        longest, budget = self._min_tokens, min(MAX_BATCH_TOKENS, free / 2)
        for key, request in self._queue.items():
            if _distribution(request.sampling) == _distribution(first.sampling):
                longest = max(longest, len(request.prompt) + request.sampling.max_tokens)
                if keys and (len(keys) + 1) * longest > budget:
                    break
                keys.append(key)
        return {key: self._queue.pop(key) for key in keys}

    def _routes(self, key: str) -> list[np.ndarray]:
        return self._batch.routes(key) if self._batch else []

    @torch.inference_mode()
    def _remove(self, keys: list[str]) -> None:
        for key in keys:
            self._queue.pop(key, None)
        if self._batch is not None:
            self._batch.drop(set(keys))
            self._batch = self._batch or None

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
