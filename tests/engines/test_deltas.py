import pickle

import pytest
import torch

from env_runners.weight_sync.chunks import Chunk
from env_runners.weight_sync.deltas import HeldWeights, Patch
from tests.runs import assert_equal


def bits(chunk):
    return {name: one.contiguous().view(-1).view(torch.uint8) for name, one in chunk.items()}


def sent(sender, chunk):
    sender.advance(chunk, patch := Patch.empty())
    return pickle.loads(pickle.dumps(patch))


@pytest.mark.parametrize("seed", range(4))
def test_any_changes_arrive_bit_for_bit_and_never_take_more_than_the_weights(seed):
    torch.manual_seed(seed)
    weights = Chunk(
        matrix=torch.randn(700, 300).bfloat16().T,  # over three blocks, and not contiguous
        block=torch.randn(1 << 16).bfloat16(),
        vector=torch.randn(9),
        count=torch.tensor(3),
        flags=torch.ones(40, dtype=torch.bool),
    )
    sender, receiver = HeldWeights(), HeldWeights()
    whole = sum(one.nbytes for one in weights.values())
    for share in (1, 0.02, 0, 0.45, 1, 1e-5):
        for one in weights.values():
            values = torch.tensor([0.0, -0.0, torch.nan, 1.5])[torch.randint(4, one.shape)]
            one.copy_(torch.where(torch.rand(one.shape) < share, values.to(one.dtype), one))
        patch = sent(sender, weights)
        assert_equal(bits(receiver.apply(patch)), bits(weights))
        assert patch.nbytes <= min(1, 2.1 * share + 1e-3) * whole


def test_a_patch_for_other_weights_is_refused():
    sender, receiver, weights = HeldWeights(), HeldWeights(), Chunk(w=torch.zeros(99))
    receiver.apply(sent(sender, weights))
    for place in (1, 2):  # The first of these is lost.
        weights["w"][place] = 1
        patch = sent(sender, weights)
    for other in (receiver, HeldWeights()):
        with pytest.raises(RuntimeError, match="w doesn't have the learner's checksum"):
            other.apply(patch)
