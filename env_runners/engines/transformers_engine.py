"""An engine made of a transformers model and a decoding loop."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from env_runners.chunks import Chunk
from env_runners.engines.base import Engine, EngineSpec, Request
from env_runners.engines.sampling import draw
from env_runners.models import adapter_tensors, stored_tensors
from env_runners.pictures import POSITIONS, model_inputs

# Rows times their longest final length: what bounds a batch's cache.
MAX_BATCH_TOKENS = 65_536


def _identity(request: Request) -> tuple[int, ...]:
    pictures = request.visual.pictures if request.visual else ()
    return (*request.ids, *(-picture.key for picture in pictures))


def _left_padded(requests: list[Request]) -> dict[str, Any]:
    width = max(len(request.ids) for request in requests)
    ids, mask = torch.zeros(2, len(requests), width, dtype=torch.int64)
    paths = []
    for row, request in enumerate(requests):
        start = width - len(request.ids)
        ids[row, start:], mask[row, start:] = torch.tensor(request.ids), 1
        paths.append(np.arange(start, width) + row * width)
    text = {"input_ids": ids, "attention_mask": mask, POSITIONS: (mask.cumsum(-1) - 1).clamp(min=0)}
    return text | model_inputs([request.visual for request in requests], paths, ids.shape)


class _Batch:
    """Requests that decode together. A prompt that several share is computed once."""

    def __init__(self, model: Any, requests: dict[str, Request]) -> None:
        self.model, self.keys = model, list(requests)
        self.sampling = next(iter(requests.values())).sampling
        self.noise = {key: np.random.default_rng(r.seed) for key, r in requests.items()}
        prompts: dict[Any, tuple[int, Request]] = {}
        rows = [prompts.setdefault(_identity(r), (len(prompts), r))[0] for r in requests.values()]
        inputs = _left_padded([request for _, request in prompts.values()])
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(model.device), inputs)
        self.mask, self.tokens = inputs["attention_mask"], inputs["input_ids"][:, -1]
        positions = inputs[POSITIONS]
        self.positions = positions.reshape(-1, *positions.shape[-2:]).amax((0, 2))  # the last used
        self.cache: Any = None
        self.logits: torch.Tensor | None = self._forward(**inputs)
        self._select(rows)

    def _forward(self, **inputs: Any) -> torch.Tensor:
        output = self.model(**inputs, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = output.past_key_values
        return output.logits[:, -1]

    def _select(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self.mask.device)
        self.cache.reorder_cache(index)
        self.mask, self.tokens = self.mask[index], self.tokens[index]
        self.positions = self.positions[index]
        self.logits = None if self.logits is None else self.logits[index]

    def step(self) -> Iterable[tuple[str, int, float]]:
        if self.logits is None:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
            self.positions = self.positions + 1
            self.logits = self._forward(
                input_ids=self.tokens[:, None],
                position_ids=self.positions[:, None],
                attention_mask=self.mask,
            )
        uniforms = torch.tensor(
            [self.noise[key].random() for key in self.keys], dtype=torch.float64
        )
        self.tokens, logprobs = draw(self.logits, self.sampling, uniforms.to(self.mask.device))
        self.logits = None
        return list(zip(self.keys, self.tokens.tolist(), logprobs.tolist(), strict=True))

    def drop(self, keys: set[str]) -> None:
        rows = [row for row, key in enumerate(self.keys) if key not in keys]
        if 0 < len(rows) < len(self.keys):
            self._select(rows)
        self.keys = [self.keys[row] for row in rows]


class TransformersEngine(Engine):
    """Decodes one batch at a time. Requests that arrive meanwhile form the next."""

    takes_checkpoint_names = False

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self.model = spec.model.load(self.dtype)
        if spec.model.lora:
            spec.model.with_adapter(self.model)
        self.model.to(spec.device)
        self._queue: dict[str, Request] = {}
        self._batch: _Batch | None = None
        self._awaited: dict[str, torch.Tensor] = {}

    def _add(self, key: str, request: Request) -> None:
        self._queue[key] = request

    @torch.inference_mode()
    def _step(self) -> Iterable[tuple[str, int, float]]:
        if self._batch is None and self._queue:
            self._batch = _Batch(self.model, self._admit())
        return self._batch.step() if self._batch else []

    def _admit(self) -> dict[str, Request]:
        first = next(iter(self._queue.values()))
        keys: list[str] = []
        longest = 0
        for key, request in self._queue.items():
            if request.sampling == first.sampling:
                longest = max(longest, len(request.prompt) + request.sampling.max_tokens)
                if keys and (len(keys) + 1) * longest > MAX_BATCH_TOKENS:
                    break
                keys.append(key)
        return {key: self._queue.pop(key) for key in keys}

    @torch.inference_mode()
    def _remove(self, keys: list[str]) -> None:
        for key in keys:
            self._queue.pop(key, None)
        if self._batch is not None:
            self._batch.drop(set(keys))
            self._batch = self._batch if self._batch.keys else None

    def _begin_weights(self) -> None:
        self._awaited = (adapter_tensors if self.spec.model.lora else stored_tensors)(self.model)

    @torch.no_grad()
    def load_weights(self, chunk: Chunk) -> None:
        for name, tensor in chunk.items():
            if name not in self._awaited or self._awaited[name].shape != tensor.shape:
                raise RuntimeError(f"The engine has no place for {name} {list(tensor.shape)}.")
            self._awaited.pop(name).copy_(tensor)

    def _finish_weights(self) -> set[str]:
        return set(self._awaited)

    def _sleep(self) -> None:
        self.model.to("cpu")
        torch.cuda.empty_cache()

    def _wake_weights(self) -> None:
        self.model.to(self.spec.device)

    def _wake_cache(self) -> None:
        """Each batch makes its own."""

    def close(self) -> None:
        del self.model
