import numpy as np
import pytest
import torch

from env_runners.shared_prefixes import tree_size
from learner.core.forward import prefix_tree, tree_attention
from learner.core.forward.packing import PADDED, trees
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


@pytest.mark.parametrize("packer", [trees(), PADDED])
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
    assert len(trees().split(samples, 8192, torch.device(device))) == parts


def test_a_group_that_fits_is_not_split():
    samples = [
        tiny.sample([group] * 10 + [10 + index] * 6, 10, group=group)
        for group in range(3)
        for index in range(4)
    ]
    assert [{s.group for s in part} for part in trees().split(samples, 50, CPU)] == [{0}, {1}, {2}]


def test_attention_cost_follows_the_path_and_not_the_pack():
    layout = prefix_tree.lay_out([np.full(50, index) for index in range(200)])
    keys = [len(block.keys) for block in tree_attention.plan(layout, CPU).blocks]
    assert max(keys) < 50 + tree_attention.BLOCK_SIZE
