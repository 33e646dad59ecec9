"""A batch of requests, decoded a token at a time by a transformers model.

Requests with one prompt share a row of the cache. Each step appends a token for each of them to
that row, and a mask keeps them from seeing one another's. So a prompt is computed, stored and
read once for its group.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicLayer

from env_runners.engines.base import Request
from env_runners.engines.sampling import draw
from env_runners.pictures import POSITIONS, model_inputs

# A request's attention also passes over its neighbours' tokens, which costs more in a wider row.
MAX_WIDTH = 8

# Who may see a place in the cache, besides a request's own number.
NOBODY, EVERYBODY, SPARE = -1, -2, -3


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


class Batch:
    """Requests go by their numbers in `requests`. `_rows` lists those left in each cache row."""

    def __init__(self, model: Any, requests: dict[str, Request]) -> None:
        self._model, self._keys, members = model, list(requests), list(requests.values())
        self._sampling = members[0].sampling
        self._noise = [np.random.default_rng(request.seed) for request in members]
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for number, request in enumerate(members):
            by_prompt.setdefault(_identity(request), []).append(number)
        groups = list(by_prompt.values())

        inputs = _left_padded([members[group[0]] for group in groups])
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(model.device), inputs)
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        self._cache, positions = output.past_key_values, inputs[POSITIONS]
        self._positions = positions.reshape(-1, *positions.shape[-2:]).amax((0, 2))  # the last used
        self._viewers = torch.where(inputs["attention_mask"] > 0, EVERYBODY, NOBODY)
        self._tokens = torch.zeros(len(members), dtype=torch.int64, device=model.device)

        # Windows and recurrent state go by the order of the cache, so there each needs its own row.
        layers = getattr(self._cache, "layers", [None])
        plain = model._supports_attention_backend and all(type(x) is DynamicLayer for x in layers)
        self._width = min(MAX_WIDTH, len(members) // len(groups)) if plain else 1
        starts = [(i, s) for i, g in enumerate(groups) for s in range(0, len(g), self._width)]
        self._rows = [groups[index][start : start + self._width] for index, start in starts]
        self._keep([index for index, _ in starts])
        prompts = [index for (index, _), row in zip(starts, self._rows, strict=True) for _ in row]
        self._first_logits: torch.Tensor | None = output.logits[prompts, -1]

    def __bool__(self) -> bool:
        return bool(self._rows)

    def step(self) -> Iterable[tuple[str, int, float]]:
        logits = self._forward() if self._first_logits is None else self._first_logits
        self._first_logits = None
        numbers = [number for row in self._rows for number in row]
        uniforms = torch.tensor([self._noise[n].random() for n in numbers], dtype=torch.float64)
        tokens, logprobs = draw(logits, self._sampling, uniforms.to(logits.device))
        self._tokens[numbers] = tokens
        keys = (self._keys[number] for number in numbers)
        return list(zip(keys, tokens.tolist(), logprobs.tolist(), strict=True))

    def _forward(self) -> torch.Tensor:
        width, model = max(map(len, self._rows)), self._model
        padded = [row + [SPARE] * (width - len(row)) for row in self._rows]
        slots = torch.tensor(padded, device=model.device)  # [rows, width]
        self._viewers, self._positions = torch.cat([self._viewers, slots], 1), self._positions + 1
        viewers = self._viewers[:, None, None]
        mask = (viewers == EVERYBODY) | (viewers == slots[:, None, :, None])
        hidden = torch.full(mask.shape, -torch.inf, dtype=model.dtype, device=model.device)
        output = model(
            input_ids=self._tokens[slots.clamp(min=0)],
            position_ids=self._positions[:, None].expand_as(slots),
            attention_mask=hidden.masked_fill_(mask, 0) if self._width > 1 else mask[:, 0, 0],
            past_key_values=self._cache,
            use_cache=True,
        )
        return output.logits[slots != SPARE]

    def drop(self, keys: set[str]) -> None:
        rows = [[n for n in row if self._keys[n] not in keys] for row in self._rows]
        self._rows = [row for row in rows if row]
        if 0 < len(self._rows) < len(rows):
            self._keep([index for index, row in enumerate(rows) if row])

    def _keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._model.device)
        self._cache.reorder_cache(index)
        self._viewers, self._positions = self._viewers[index], self._positions[index]
