"""Each case runs a fused path and its plain twin, and returns errors and the kernels launched."""

from types import SimpleNamespace

import numpy as np
import torch

from learner.core.forward import flex_attention, prefix_tree, tree_attention
from learner.core.forward.policy import FAST, PLAIN
from tests import tiny
from tests.core import test_recurrence
from tests.core.test_update import gradient_of
from tests.kernels.shims import gpu_paths

CPU = torch.device("cpu")


def branching_tree(stem_length):
    """Forks at two depths, a branch of one token, a second root, and padding."""
    stem, turn = [1] * stem_length, [2] * 20
    paths = stem + turn + [3] * 5, stem + turn + [4] * 70, [*stem, 5], [6] * 9
    return flex_attention.in_whole_blocks(prefix_tree.lay_out([np.array(path) for path in paths]))


def attention_errors(dtype, shared_memory, window, chunk, softcap, has_sinks):
    """Returns the errors of the output and each gradient, on two trees, compiled once."""
    config = SimpleNamespace(model_type="", attention_chunk_size=chunk, sliding_window=window)
    module, errors = SimpleNamespace(config=config, cohort_span=(window, chunk)), []

    def attend(planned, upstream, query, key, value, sinks=None):
        heads_first = (x.transpose(1, 2) for x in (query, key, value))
        options = {"prefix_tree": planned, "scaling": 0.3, "softcap": softcap, "s_aux": sinks}
        output, _ = tree_attention.tree_attention(module, *heads_first, None, **options)
        inputs = [x for x in (query, key, value, sinks) if x is not None]
        return [x.float() for x in (output, *torch.autograd.grad(output, inputs, upstream))]

    torch.manual_seed(0)
    # Small tiles take the interpreter many more steps, so they get fewer heads.
    wide, narrow = (4, 2) if shared_memory > 1 << 17 else (2, 1)
    # The longer stem has a block that needs no mask, and one that a window skips.
    for stem_length, stance in (30, "default"), (290, "fail_on_recompile"):
        layout = branching_tree(stem_length)
        inputs = [
            torch.randn(1, len(layout.ends), heads, 64) for heads in (wide, wide, narrow, narrow)
        ]
        inputs += [torch.randn(wide) + 3] * has_sinks
        inputs = [x.to(dtype).requires_grad_() for x in inputs]
        expected = attend(tree_attention.plan(layout, CPU), *(x.float() for x in inputs))
        with gpu_paths(shared_memory) as launches, torch.compiler.set_stance(stance):
            actual = attend(tree_attention.plan(layout, CPU).with_masks(config), *inputs)
        errors += map(tiny.relative_error, actual, expected)
    return errors, launches


def recurrence_errors(dtype, has_beta):
    with gpu_paths() as launches:
        return test_recurrence.errors(branching_tree(70), has_beta, CPU, dtype, size=16), launches


def update_errors(architecture, dtype):
    """Returns each gradient's error, against the model's own forward pass in fp32."""
    model = tiny.tiny_model(architecture)
    samples = tiny.random_samples(0, groups=2, size=3)
    expected, _ = gradient_of(model, samples, PLAIN, 1000)
    with gpu_paths() as launches:
        actual, _ = gradient_of(model, samples, FAST, 1000, dtype=dtype)
    sizes = [parameter.numel() for parameter in model.parameters()]
    return list(map(tiny.relative_error, actual.split(sizes), expected.split(sizes))), launches
