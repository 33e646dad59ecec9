"""The GPU's kernels, executed in Triton's interpreter, against Cohort's plain paths."""

import pytest
import torch

pytestmark = pytest.mark.fake_gpu

FP32, BF16 = torch.float32, torch.bfloat16
TOLERANCES = {FP32: 1e-5, BF16: 1e-2}
H100, T4 = 227 << 10, 64 << 10  # shared memory. In fp32, a T4 gets the tiles that Cohort chooses.


def assert_within(errors, tolerance):
    assert all(error < tolerance for error in errors), errors  # `max` can pass over a NaN.


def ran_flex_attention(launches):
    """Inductor names its templates so: here, the forward kernel and the backward one."""
    return sum(name.startswith("triton_tem") for name in launches) >= 2


@pytest.mark.parametrize(
    ("dtype", "shared_memory", "window", "chunk", "softcap", "has_sinks"),
    [
        pytest.param(FP32, T4, None, None, None, True, id="sinks"),
        pytest.param(FP32, T4, 50, None, 2.0, False, id="window and cap"),
        pytest.param(BF16, H100, None, 280, 2.0, True, id="chunks, cap and sinks in bf16"),
    ],
)
def test_fused_attention_gives_the_plain_outputs_and_gradients(
    interpreted, dtype, shared_memory, window, chunk, softcap, has_sinks
):
    options = shared_memory, window, chunk, softcap, has_sinks
    errors, launches = interpreted("attention_errors", dtype, *options)
    assert ran_flex_attention(launches)
    assert_within(errors, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("has_beta", [True, False], ids=["delta rule", "mamba2"])
def test_fused_recurrence_gives_each_paths_own_outputs_and_gradients(interpreted, has_beta, dtype):
    errors, launches = interpreted("recurrence_errors", dtype, has_beta)
    assert launches["chunk_fwd_kernel_o"] == 3  # once for each wave
    assert_within(errors, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [pytest.param(BF16, 0.06, id="bf16"), pytest.param(FP32, 1e-4, marks=pytest.mark.thorough)],
)
def test_a_compiled_update_gives_the_models_own_gradients(interpreted, dtype, tolerance):
    errors, launches = interpreted("update_errors", "qwen3_5_text", dtype)
    assert ran_flex_attention(launches)
    assert launches["chunk_fwd_kernel_o"]
    assert_within(errors, tolerance)
