"""Takes graphs through Inductor and Triton for the fake card, and then runs them uncompiled."""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import triton
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import async_compile, compile_fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget

from learner.core.forward import compiling, flex_attention, prefix_tree
from tests import tiny
from tests.cuda import fake


@contextmanager
def compiling_for(capability):
    """Yields the shared memory that each of attention's kernels needs. No other is built."""
    fake.card.capability, needs = capability, {}
    DeviceProperties.create.cache_clear()
    has_triton.cache_clear()  # An earlier test may have asked while no card was available.

    def build(self, name, source, device_str="cuda"):
        if name.startswith("triton_tem"):
            kernel = getattr(PyCodeCache.load(source), name)
            kernel.precompile(warm_cache_only=True)
            built = [result.kernel.metadata for result in kernel.compile_results]
            assert {one.target.arch for one in built} == {capability}
            needs[name] = max(one.shared for one in built)

    def lower(graph, inputs, **options):
        runnable = make_boxed_func(torch.fx.GraphModule(graph, copy.deepcopy(graph.graph)))
        compile_fx.compile_fx_inner(graph, inputs, **options)
        return runnable

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    backend = partial(compile_fx.compile_fx, inner_compile=lower)
    options = {"fx_graph_cache": False, "compile_threads": 1, "use_static_triton_launcher": False}
    # These two run kernels while they compile.
    options |= {"joint_graph_constant_folding": False, "shape_padding": False}
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(async_compile.AsyncCompile, "triton", build),
            mock.patch.object(type(triton.runtime.driver), "active", driver),
            mock.patch("torch.cuda.is_available", lambda: True),
            mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
            torch._inductor.config.patch(options),
            torch._functorch.config.patch(enable_autograd_cache=False),
            fake.compiling_with(backend),
        ):
            stack.enter_context(patch)
        yield needs


def attention_needs(capability, dtype, head_size, softcap=None, has_sinks=False):
    """The shared memory of the forward kernel and of the backward one."""
    layout = prefix_tree.lay_out([s.keys for s in tiny.random_samples(0, longest=100)])
    layout = flex_attention.in_whole_blocks(layout)
    with compiling_for(capability) as needs, fake.Gpu():
        columns = (torch.from_numpy(c).to(fake.CUDA) for c in (layout.positions, layout.ends))
        masks = flex_attention.Masks(*columns, [(None, None)])
        options = {"dtype": dtype, "device": fake.CUDA, "requires_grad": True}
        inputs = [
            torch.empty(1, len(layout.ends), heads, head_size, **options).transpose(1, 2)
            for heads in (4, 2, 2)
        ]
        with compiling.explain_kernel_errors():
            attend = compiling.compiled(flex_attention.attend)
            sinks = torch.empty(4, **options) if has_sinks else None
            attend(*inputs, sinks, masks, 0.1, None, None, softcap).sum().backward()
    return list(needs.values())
