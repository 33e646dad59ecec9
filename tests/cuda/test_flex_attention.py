"""The tree's attention, forward and backward, through Inductor and Triton for real cards."""

from unittest import mock

import pytest
import torch

from learner.core.forward import compiling, flex_attention
from learner.core.forward.compiling import KernelError
from tests.cuda import fake, kernels

pytestmark = pytest.mark.fake_gpu


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "softcap"),
    [
        (75, torch.float32, 128, 50.0),
        (86, torch.bfloat16, 128, None),
        (86, torch.bfloat16, 256, 50.0),
        (90, torch.bfloat16, 128, None),
    ],
    ids=str,
)
def test_both_kernels_fit_the_cards_shared_memory(
    on_fake_gpu, capability, dtype, head_size, softcap
):
    options = capability, dtype, head_size, softcap
    forward, backward = on_fake_gpu(kernels.attention_needs, *options, has_sinks=capability == 90)
    assert 0 < min(forward, backward) <= max(forward, backward) <= fake.SHARED_MEMORY[capability]


def with_stock_tiles():
    with mock.patch.object(flex_attention, "ROWS_FOR_STOCK_TILES", 0):
        return kernels.attention_needs(75, torch.float32, 128)


@pytest.mark.thorough
def test_torchs_own_tiles_would_not_fit_a_t4(on_fake_gpu):
    assert max(on_fake_gpu(with_stock_tiles)) > fake.SHARED_MEMORY[75]


def with_a_symbolic_cap():
    with mock.patch.dict(compiling.DYNAMO_OPTIONS, specialize_float=False):
        return kernels.attention_needs(90, torch.bfloat16, 128, 50.0)


def test_a_kernel_that_fails_is_an_error_that_names_the_way_round_it(on_fake_gpu):
    with pytest.raises(KernelError, match="share_prefixes: false"):
        on_fake_gpu(with_a_symbolic_cap)
