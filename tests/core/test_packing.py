import math
from itertools import groupby

import numpy as np
import pytest
import torch

from env_runners.shared_prefixes import shared_length, tree_size
from learner.core.forward import prefix_tree, tree_attention
from learner.core.forward.packing import PADDED, TREE
from learner.core.parallel import load_balancing
from tests import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(30))
def test_a_token_sees_exactly_its_path(seed):
    rng = np.random.default_rng(seed)
    # Few distinct ids, so that sequences often share, repeat and contain one another.
    sequences = [rng.choice([0, 1, 256], rng.integers(1, 7)) for _ in range(12)]
    layout = prefix_tree.lay_out(sequences)
    prefixes = {tuple(s[: n + 1]) for s in sequences for n in range(len(s))}
    assert len(layout.ends) == tree_size(sequences) == len(prefixes)
    nodes = {}
    for sequence, path in zip(sequences, layout.paths, strict=True):
        for depth, token in enumerate(path):
            assert nodes.setdefault(token, tuple(sequence[: depth + 1])) == tuple(
                sequence[: depth + 1]
            )
            assert layout.positions[token] == depth
            visible = np.flatnonzero(layout.ends[: token + 1] > token)
            assert visible.tolist() == path[: depth + 1].tolist()


@pytest.mark.parametrize("packer", [TREE, PADDED])
@pytest.mark.parametrize("seed", range(10))
def test_a_split_keeps_every_sample_and_the_budget(packer, seed):
    samples, budget = tiny.random_samples(seed, groups=5), 40 + 20 * seed
    parts = packer.split(samples, budget, CPU)
    assert sorted(id(s) for part in parts for s in part) == sorted(map(id, samples))
    for part in parts:
        assert len(part) == 1 or packer.pack(part, CPU)["obs"]["input_ids"].numel() <= budget


@pytest.mark.parametrize(
    ("common", "device", "parts"), [(10, "cpu", 3), (1000, "cpu", 1), (10, "cuda", 1)]
)
def test_a_cpu_fills_the_budget_only_to_share_a_long_prefix(common, device, parts):
    samples = [tiny.sample([9] * common + [group] * 1100, group=group) for group in range(3)]
    assert len(TREE.split(samples, 8192, torch.device(device))) == parts


def test_a_group_that_fits_is_not_split():
    samples = [
        tiny.sample([group] * 10 + [10 + index] * 6, 10, group=group)
        for group in range(3)
        for index in range(4)
    ]
    assert [{s.group for s in part} for part in TREE.split(samples, 50, CPU)] == [{0}, {1}, {2}]


def test_attention_cost_follows_the_path_and_not_the_pack():
    layout = prefix_tree.lay_out([np.full(50, index) for index in range(200)])
    keys = [len(block.keys) for block in tree_attention.plan(layout, CPU).blocks]
    assert max(keys) < 50 + tree_attention.BLOCK_SIZE


def balance(samples, ranks, task_batch=1):
    """Each group's samples are its episodes."""
    groups = [list(own) for _, own in groupby(samples, key=lambda sample: sample.group)]
    slices = []
    for number, own in enumerate(groups):
        shared_tokens = min(shared_length(own[0].keys, sample.keys) for sample in own)
        own_tokens = [len(sample.keys) - shared_tokens for sample in own]
        slices.append(load_balancing.GroupSlice(number, range(len(own)), shared_tokens, own_tokens))
    hands = load_balancing.balance(
        [slices[n : n + task_batch] for n in range(0, len(groups), task_batch)], ranks
    )
    return [[groups[one.group][n] for one in hand for n in one.episodes] for hand in hands]


@pytest.mark.parametrize("seed", range(5))
def test_a_large_batchs_lots_go_whole_to_evenly_loaded_ranks(seed):
    lengths = np.random.default_rng(seed).lognormal(4, 0.5, 128).astype(int)
    samples = [tiny.sample([group] * (2 + n), group=group) for group, n in enumerate(lengths)]
    hands = balance(samples, 4, task_batch=4)
    assert sum(len({sample.group // 4 for sample in hand}) for hand in hands) == 32
    loads = [sum(len(sample.keys) for sample in hand) for hand in hands]
    assert max(loads) < 1.05 * np.mean(loads)


def test_ranks_are_balanced_by_tree_tokens():
    # Group 0 has the most tokens by far, but nearly all of them are shared.
    samples = [tiny.sample([0] * 100 + [i, i], 100, group=0) for i in range(1, 9)]
    samples += [tiny.sample([g] + [i] * 30, group=g) for g in (1, 2, 3) for i in range(4)]
    hands = balance(samples, 2)
    assert [len({s.group for s in hand}) for hand in hands] == [2, 2]


def test_one_group_is_spread_over_idle_ranks():
    assert sorted(map(len, balance(tiny.random_samples(0, groups=1, size=4), 3))) == [1, 1, 2]


@pytest.mark.parametrize(("prompt", "completion"), [(5, 200), (100, 100), (2000, 20)])
@pytest.mark.parametrize(("groups", "ranks"), [(9, 8), (3, 2), (17, 8), (5, 8)])
def test_groups_are_split_so_that_no_rank_gets_far_more_than_the_mean(
    prompt, completion, groups, ranks
):
    samples = [
        tiny.sample([group] * prompt + [50 + index] * completion, prompt, group=group)
        for group in range(groups)
        for index in range(8)
    ]
    hands = balance(samples, ranks)
    loads = [tree_size([sample.keys for sample in hand]) for hand in hands]
    assert sorted(id(sample) for hand in hands for sample in hand) == sorted(map(id, samples))
    assert max(loads) <= 1.25 * np.mean(loads)
    assert max(loads) <= math.ceil(groups / ranks) * (prompt + 8 * completion)  # whole groups
