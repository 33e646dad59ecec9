import math
from itertools import groupby

import numpy as np
import pytest

from env_runners.shared_prefixes import shared_length, tree_size
from learner.core.parallel import load_balancing
from tests import tiny


def balance(samples, ranks, task_batch=1):
    """Each group's samples are its episodes."""
    groups = [list(own) for _, own in groupby(samples, key=lambda sample: sample.group)]
    slices = []
    for number, own in enumerate(groups):
        shared_tokens = min(shared_length(own[0].keys, sample.keys) for sample in own)
        own_tokens = [len(sample.keys) - shared_tokens for sample in own]
        slices.append(load_balancing.GroupSlice(number, range(len(own)), shared_tokens, own_tokens))
    shares = load_balancing.balance(
        [slices[n : n + task_batch] for n in range(0, len(groups), task_batch)], ranks
    )
    return [[groups[one.group][n] for one in share for n in one.episodes] for share in shares]


@pytest.mark.parametrize("seed", range(5))
def test_task_batches_go_whole_to_evenly_loaded_ranks(seed):
    lengths = np.random.default_rng(seed).lognormal(4, 0.5, 128).astype(int)
    samples = [tiny.sample([group] * (2 + n), group=group) for group, n in enumerate(lengths)]
    shares = balance(samples, 4, task_batch=4)
    assert sum(len({sample.group // 4 for sample in share}) for share in shares) == 32
    loads = [sum(len(sample.keys) for sample in share) for share in shares]
    assert max(loads) < 1.05 * np.mean(loads)


def test_ranks_are_balanced_by_tree_tokens():
    # Group 0 has the most tokens by far, but nearly all of them are shared.
    samples = [tiny.sample([0] * 100 + [i, i], 100, group=0) for i in range(1, 9)]
    samples += [tiny.sample([g] + [i] * 30, group=g) for g in (1, 2, 3) for i in range(4)]
    shares = balance(samples, 2)
    assert [len({s.group for s in share}) for share in shares] == [2, 2]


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
    shares = balance(samples, ranks)
    loads = [tree_size([sample.keys for sample in share]) for share in shares]
    assert sorted(id(sample) for share in shares for sample in share) == sorted(map(id, samples))
    assert max(loads) <= 1.25 * np.mean(loads)
    assert max(loads) <= math.ceil(groups / ranks) * (prompt + 8 * completion)  # whole groups
