"""A batch of requests, decoded a token at a time by a transformers model.

Requests with one prompt share a row of the cache. Each step appends a token for each of them to
that row, and a mask keeps them from seeing one another's. So a prompt is computed, stored and
read once for its group. What all prompts start with is computed once for the batch.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicLayer

from env_runners.engines import common_prefix
from env_runners.engines.episode_kv_cache import CachedPrefix, EpisodeKvCache, as_cache
from env_runners.engines.kv_cache import GrowingLayer
from env_runners.engines.requests import Request
from env_runners.engines.sampling import distribution, draw
from env_runners.models import cpu_matmul
from env_runners.models.expert_routing import NO_ROUTES, Recorder, Routes
from env_runners.models.token_masks import TokenMasks
from env_runners.prompts.image_inputs import POSITIONS, model_inputs

# A request's attention also passes over its neighbours' tokens, which costs more in a wider row.
MAX_WIDTH = 8

# Who may see a place in the cache, besides a request's own number.
NOBODY, EVERYBODY, SPARE = -1, -2, -3


def _identity(request: Request) -> tuple[int, ...]:
    pictures = request.visual.pictures if request.visual else ()
    return (*request.ids, *(-picture.key for picture in pictures))


@torch.inference_mode()
def has_plain_cache(model: Any) -> bool:
    """Whether a mask alone decides what a token sees: no sliding window or recurrent state."""
    ids = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    cache = model(input_ids=ids, use_cache=True).past_key_values
    layers = getattr(cache, "layers", [None])
    return model._supports_attention_backend and all(type(x) is DynamicLayer for x in layers)


def _common_prefix(requests: list[Request]) -> list[int]:
    """Return the ids that several text requests all start with, short of any one's last."""
    if len(requests) == 1 or any(request.visual for request in requests):
        return []
    columns = zip(*(request.ids[:-1] for request in requests), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _padded_inputs(requests: list[Request], cached: list[int]) -> dict[str, Any]:
    """Build inputs for each request's ids after its `cached` ones, padded on the left."""
    rests = [request.ids[length:] for request, length in zip(requests, cached, strict=True)]
    width, lengths = max(map(len, rests)), torch.tensor(cached)[:, None]
    ids, mask = torch.zeros(2, len(requests), width, dtype=torch.int64)
    paths = []
    for row, rest in enumerate(rests):
        start = width - len(rest)
        ids[row, start:], mask[row, start:] = torch.tensor(rest), 1
        paths.append(np.arange(start, width) + row * width)
    text = {
        "input_ids": ids,
        "attention_mask": torch.cat([torch.arange(max(cached)) < lengths, mask], 1),
        POSITIONS: lengths + (mask.cumsum(-1) - 1).clamp(min=0),
    }
    return text | model_inputs([request.visual for request in requests], paths, ids.shape)


def _cached_prefixes(
    run: Recorder, requests: list[Request], kept: EpisodeKvCache | None
) -> tuple[list[CachedPrefix], Any]:
    """Return each request's cached prefix (its episode's, or a common one), and their cache."""
    pasts = [kept.find(request) for request in requests] if kept else []
    # A model takes images only with the start of a sequence.
    if any(past.length for past in pasts) and not any(request.visual for request in requests):
        return pasts, as_cache(pasts)
    if not (kept and (common := _common_prefix(requests))):
        return [CachedPrefix()] * len(requests), None
    ids = torch.tensor([common], device=run.model.device)
    positions = torch.arange(len(common), device=ids.device)[None]
    output, routes = run(input_ids=ids, position_ids=positions, logits_to_keep=1)
    output.past_key_values.batch_repeat_interleave(len(requests))
    shared = CachedPrefix(len(common), routes=NO_ROUTES if routes is None else Routes(routes))
    return [shared] * len(requests), output.past_key_values


def _prefill(
    run: Recorder, requests: list[Request], pasts: list[CachedPrefix], cache: Any
) -> tuple[dict[str, Any], Any, list[Routes]]:
    """Run the prompts. Return the uncached inputs, the model's output and the expert routes."""
    inputs = _padded_inputs(requests, [past.length for past in pasts])
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(run.model.device), inputs)
    if cache is not None:
        inputs["past_key_values"] = cache
    output, routes = run(**inputs, logits_to_keep=1)
    if routes is None:
        return inputs, output, [NO_ROUTES] * len(requests)
    rows = zip(requests, pasts, routes, strict=True)
    return inputs, output, [p.routes.then([own[p.length - len(r.ids) :]]) for r, p, own in rows]


def _for_attention(pasts: list[CachedPrefix], device: torch.device) -> dict[str, Any]:
    """Return the keyword that has attention read a common prefix once, where that is faster."""
    length = 0 if any(past.tensors for past in pasts) else pasts[0].length
    faster = (
        cpu_matmul.PREFERS_ONEDNN and device.type == "cpu" and length >= common_prefix.MIN_LENGTH
    )
    return {"common_prefix": common_prefix.CommonPrefix(length)} if faster else {}


def _compacted(viewers: torch.Tensor, seen: torch.Tensor, length: int) -> tuple[torch.Tensor, ...]:
    """Return each row's `seen` places, in order and padded to `length`, and their viewers."""
    order = seen.argsort(dim=1, descending=True, stable=True)[:, :length]
    own = viewers.where(seen, NOBODY).gather(1, order)
    padding = 0, length - order.shape[1]
    return pad(order, padding), pad(own, padding, value=NOBODY)


class DecodingBatch:
    """Decodes requests together. `_rows` has the numbers of those left in each cache row."""

    def __init__(
        self,
        run: Recorder,
        requests: dict[str, Request],
        kept: EpisodeKvCache | None,
        max_width: int,
    ) -> None:
        """Prefill. `kept` is None unless the model has a plain cache, which sharing needs."""
        self._requests, self._kept, plain = requests, kept, kept is not None
        self._run, self._model, model = run, run.model, run.model
        self._keys, members = list(requests), list(requests.values())
        self.sampling = members[0].sampling
        self._noise = [np.random.default_rng(request.seed) for request in members]
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for number, request in enumerate(members):
            by_prompt.setdefault(_identity(request), []).append(number)
        groups = list(by_prompt.values())

        distinct = [members[group[0]] for group in groups]
        pasts, cache = _cached_prefixes(run, distinct, kept)
        inputs, output, routes = _prefill(run, distinct, pasts, cache)
        # By request: the routes of its prompt that it lacks, and those of its steps.
        self._routes = {
            self._keys[n]: (own.split(members[n].completion.routes.length)[1], list[np.ndarray]())
            for group, own in zip(groups, routes, strict=True)
            for n in group
        }
        self._cache, positions = output.past_key_values, inputs[POSITIONS]
        if plain:
            self._cache.layers = [GrowingLayer(layer) for layer in self._cache.layers]
        self._positions = positions.reshape(-1, *positions.shape[-2:]).amax((0, 2))  # the last used
        self._viewers = torch.where(inputs["attention_mask"] > 0, EVERYBODY, NOBODY)
        self._tokens = torch.zeros(len(members), dtype=torch.int64, device=model.device)

        self.width = min(max_width, len(members) // len(groups)) if plain else 1
        self._for_attention = _for_attention(pasts, model.device) if self.width > 1 else {}
        starts = [(i, s) for i, g in enumerate(groups) for s in range(0, len(g), self.width)]
        self._rows = [groups[index][start : start + self.width] for index, start in starts]
        self._select_rows([index for index, _ in starts])
        prompts = [index for (index, _), row in zip(starts, self._rows, strict=True) for _ in row]
        self._first_logits: torch.Tensor | None = output.logits[prompts, -1]

    def __contains__(self, key: str) -> bool:
        return key in self._requests

    def __len__(self) -> int:
        return len(self._requests)

    def step(self) -> Iterable[tuple[str, int, float]]:
        logits = self._forward() if self._first_logits is None else self._first_logits
        self._first_logits = None
        numbers = [number for row in self._rows for number in row]
        keys = [self._keys[number] for number in numbers]
        requests = [self._requests[key] for key in keys]
        if any(states := [request.grammar_state for request in requests]):
            masks = TokenMasks.of(
                [state.mask() if state else None for state in states], logits.shape[1]
            )
            logits = TokenMasks(*(own.to(logits.device) for own in masks)).apply_(logits.float())
        uniforms = torch.tensor([self._noise[n].random() for n in numbers], dtype=torch.float64)
        tokens, logprobs = draw(logits, self.sampling, uniforms.to(logits.device))
        self._tokens[numbers] = tokens
        for row, (request, token) in enumerate(
            zip(requests, drawn := tokens.tolist(), strict=True)
        ):
            if request.grammar_state:
                request.grammar_state.advance(token)
            if count := request.sampling.top_logprobs:
                values, ids = distribution(logits[row : row + 1], self.sampling)[0].topk(count)
                request.completion.alternatives.append(
                    dict(zip(ids.tolist(), values.tolist(), strict=True))
                )
        return list(zip(keys, drawn, logprobs.tolist(), strict=True))

    def absorb(self, other: "DecodingBatch") -> None:
        """Take over the rows of a batch that has drawn its first tokens, as this one has.

        Each row keeps only the places that its requests see, or a batch that calls keep joining
        would grow without end.
        """
        offset = len(self._keys)
        seen = [batch._seen_places() for batch in (self, other)]
        length = max(int(own.sum(1).max()) for own in seen)
        (ours, viewers), (theirs, others) = (
            _compacted(b._viewers, own, length) for b, own in zip((self, other), seen, strict=True)
        )
        for layer, more in zip(self._cache.layers, other._cache.layers, strict=True):
            layer.join(ours, more, theirs)
        self._viewers = torch.cat([viewers, torch.where(others >= 0, others + offset, others)])
        self._positions = torch.cat([self._positions, other._positions])
        self._tokens = torch.cat([self._tokens, other._tokens])
        self._rows += [[number + offset for number in row] for row in other._rows]
        self._keys, self._noise = self._keys + other._keys, self._noise + other._noise
        self._requests |= other._requests
        self._routes |= other._routes
        self._for_attention = {}

    def _seen_places(self) -> torch.Tensor:
        own = self._viewers[:, :, None] == self._slots(filler=EVERYBODY)[:, None]
        return own.any(-1) | (self._viewers == EVERYBODY)

    def _slots(self, filler: int = SPARE) -> torch.Tensor:
        """The requests' numbers: [rows, the most that one row has]."""
        width = max(map(len, self._rows))
        padded = [row + [filler] * (width - len(row)) for row in self._rows]
        return torch.tensor(padded, device=self._model.device)

    def _forward(self) -> torch.Tensor:
        slots, model = self._slots(), self._model
        self._viewers, self._positions = torch.cat([self._viewers, slots], 1), self._positions + 1
        viewers = self._viewers[:, None, None]
        mask = (viewers == EVERYBODY) | (viewers == slots[:, None, :, None])
        hidden = torch.full(mask.shape, -torch.inf, dtype=model.dtype, device=model.device)
        output, routes = self._run(
            input_ids=self._tokens[slots.clamp(min=0)],
            position_ids=self._positions[:, None].expand_as(slots),
            attention_mask=hidden.masked_fill_(mask, 0) if self.width > 1 else mask[:, 0, 0],
            past_key_values=self._cache,
            **self._for_attention,
        )
        for row, steps in zip(self._rows, () if routes is None else routes, strict=False):
            for number, step in zip(row, steps, strict=False):
                self._routes[self._keys[number]][1].append(step)
        if all(len(row) == slots.shape[1] for row in self._rows):
            return output.logits.flatten(0, 1)  # Picking rows would copy them, and wait for a GPU.
        return output.logits[slots != SPARE]

    def routes(self, key: str) -> list[np.ndarray]:
        prompt, steps = self._routes[key]
        return [*prompt, np.array(steps)]

    def drop(self, keys: set[str]) -> None:
        for row, numbers in enumerate(self._rows):
            for number in (number for number in numbers if self._keys[number] in keys):
                del self._routes[self._keys[number]]
                self._save_prefix(self._requests.pop(self._keys[number]), row, number)
        rows = [[n for n in row if self._keys[n] not in keys] for row in self._rows]
        self._rows = [row for row in rows if row]
        if 0 < len(self._rows) < len(rows):
            self._select_rows([index for index, row in enumerate(rows) if row])

    def _save_prefix(self, request: Request, row: int, number: int) -> None:
        answered = request.done.done() and not request.done.cancelled()
        if answered and not request.done.exception() and self._kept and self._kept.fits(request):
            own = (self._viewers[row] == EVERYBODY) | (self._viewers[row] == number)
            places = own.nonzero()[:, 0]
            held = (tensor for layer in self._cache.layers for tensor in (layer.keys, layer.values))
            self._kept.keep(request, tuple(t[row].transpose(0, 1)[places] for t in held))

    def _select_rows(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._model.device)
        self._cache.reorder_cache(index)
        self._viewers, self._positions = self._viewers[index], self._positions[index]
