"""Samples to micro-batches: as prefix trees, or padded for models that can't share a prefix."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from env_runners.models.expert_routing import OWN_CHOICE
from env_runners.prompts.image_inputs import model_inputs
from env_runners.shared_prefixes import depth_first, new_tokens, tree_size
from learner.core.forward import compiling, flex_attention, prefix_tree, tree_attention
from learner.core.forward.token_split import UNSPLIT, TokenSplit
from learner.core.samples import MicroBatch, Sample

# Tokens that keep a device busy. Beyond them a tree grows only for the sake of a shared prefix.
# On a CPU, twice as many are barely faster, and take a tenth more memory in all.
BUSY_TOKENS = {"cpu": 512, "cuda": math.inf}
WORTH_SHARING = 1 / 8  # of a group's tokens


class Packer(NamedTuple):
    # A sample longer than the token budget gets a micro-batch to itself.
    split: Callable[[Sequence[Sample], int, torch.device], list[list[Sample]]]
    pack: Callable[[Sequence[Sample], torch.device], MicroBatch]


def _split_trees(
    samples: Sequence[Sample], budget: int, device: torch.device
) -> list[list[Sample]]:
    ordered = [samples[index] for index in depth_first([s.keys for s in samples])]
    parts: list[list[Sample]] = []
    used = 0

    def cost(run: list[Sample]) -> int:
        """The tokens that a run adds to the current part."""
        sequences = [sample.keys for sample in [parts[-1][-1], *run]]
        return sum(new_tokens(sequences)[1:])

    for _, members in groupby(ordered, key=lambda sample: sample.group):
        group = list(members)
        # A group that fits is kept together, so that its prompt is computed once.
        fits = tree_size([sample.keys for sample in group]) <= budget
        for run in [group] if fits else [[sample] for sample in group]:
            alone = tree_size([sample.keys for sample in run])
            added = cost(run) if parts else alone
            wanted = used < BUSY_TOKENS[device.type] or alone - added >= WORTH_SHARING * alone
            if parts and wanted and used + added <= budget:
                parts[-1] += run
                used += added
            else:
                parts.append(run)
                used = alone
    return parts


def _pack_tree(split: TokenSplit, samples: Sequence[Sample], device: torch.device) -> MicroBatch:
    layout = prefix_tree.lay_out([sample.keys for sample in samples])
    if compiling.compiles_on(device):
        layout = flex_attention.in_whole_blocks(layout, split.size)
    else:
        layout = prefix_tree.padded(layout, len(layout.ends) + -len(layout.ends) % split.size)
    obs = {
        "position_ids": torch.from_numpy(layout.positions)[None],
        "prefix_tree": tree_attention.plan(layout, device, split),
    }
    return _assemble(samples, layout.paths, (1, len(layout.positions)), obs)


def _split_padded(
    samples: Sequence[Sample], budget: int, device: torch.device
) -> list[list[Sample]]:
    parts: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.ids)):
        if parts and (len(parts[-1]) + 1) * len(parts[-1][0].inputs) <= budget:
            parts[-1].append(sample)
        else:
            parts.append([sample])
    return parts


def _pack_padded(samples: Sequence[Sample], device: torch.device) -> MicroBatch:
    # Padding goes on the right, where a causal model can't see it and positions stay as they are.
    shape = len(samples), max(len(sample.inputs) for sample in samples)
    paths = [row * shape[1] + np.arange(len(sample.inputs)) for row, sample in enumerate(samples)]
    return _assemble(samples, paths, shape, {})


def _assemble(
    samples: Sequence[Sample], paths: list[np.ndarray], shape: tuple[int, int], obs: dict[str, Any]
) -> MicroBatch:
    """Builds the columns. `paths` say where each sample's inputs go among the flattened ids."""
    ids = np.zeros(shape, dtype=np.int64)
    for member, path in zip(samples, paths, strict=True):
        ids.flat[path] = member.inputs
    images = model_inputs([member.visual for member in samples], paths, shape)

    def joined(arrays: list[np.ndarray], dtype: torch.dtype) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(dtype)

    rows = [path[s.trained - 1] for s, path in zip(samples, paths, strict=True)]
    batch = MicroBatch(
        rewards=torch.tensor([s.reward for s in samples], dtype=torch.float32),
        obs={"input_ids": torch.from_numpy(ids), **obs, **images},
        rows=joined(rows, torch.int64),
        targets=joined([s.ids[s.trained] for s in samples], torch.int64),
        sample=torch.repeat_interleave(torch.tensor([len(s.trained) for s in samples])),
        advantages=joined([s.advantages for s in samples], torch.float32),
        weights=joined([s.weights for s in samples], torch.float32),
        sampler_logprobs=joined([s.sampler_logprobs for s in samples], torch.float32),
        fresh=joined([s.fresh for s in samples], torch.bool),
        shares=torch.tensor([s.share for s in samples], dtype=torch.float32),
    )
    if routed := [(s.routes, path) for s, path in zip(samples, paths, strict=True) if s.routes]:
        routes = np.full((ids.size, *routed[0][0][0].shape[1:]), OWN_CHOICE, dtype=np.int16)
        for pieces, path in routed:
            routes[path] = np.concatenate(pieces)
        batch["routes"] = torch.from_numpy(routes)
    return batch


def trees(split: TokenSplit = UNSPLIT) -> Packer:
    return Packer(_split_trees, partial(_pack_tree, split))


PADDED = Packer(_split_padded, _pack_padded)
