"""All that it takes to execute the GPU's Triton kernels on CPU tensors, in Triton's interpreter.

The kernels' source is what Inductor generates and what flash-linear-attention ships. `install`
can't be undone, so it runs in a process of its own: see the fixture `interpreted`.
"""

import inspect
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor import async_compile, choices
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.nn.attention import flex_attention as torch_flex
from triton.runtime import autotuner, interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from learner.core.forward import compiling, flex_attention, recurrence

# The Makefile installs it here. If every test saw it, transformers would call it on CPU tensors.
FLA_FOLDER = Path(sys.prefix, "fla")

launches = Counter()  # by the kernel's name


def install():
    _mend_interpreter()
    _teach_interpreter_bf16()
    _lower_attention_as_on_an_h100()
    _launch_inductors_kernels()
    import_module("transformers.models.qwen3_5.modeling_qwen3_5")  # keeps its plain recurrence
    sys.path.append(str(FLA_FOLDER))


@contextmanager
def gpu_paths(shared_memory=227 << 10):
    """Cohort takes its fused paths. Yields the counts of the kernels that are launched."""
    launches.clear()
    with (
        mock.patch.object(compiling, "compiles_on", lambda device: True),
        mock.patch.object(flex_attention, "_shared_memory", lambda device: shared_memory),
        mock.patch.object(recurrence, "fla_obstacle", lambda device, dtype: None),
    ):
        yield launches


class _LoopIndex(int):
    """In a compiled kernel, a loop's index is a tensor."""

    def to(self, dtype):
        return int(self)


def _mend_interpreter():
    stock_run = interpreter.InterpretedFunction.run

    def run(kernel, *args, **kwargs):
        launches[kernel.__name__] += 1
        return stock_run(kernel, *args, **kwargs)

    interpreter.InterpretedFunction.run = run
    # The interpreter copies its globals into each kernel's module.
    interpreter.range = lambda *bounds: [*map(_LoopIndex, range(*bounds))]
    autotuner.Autotuner._bench = lambda *args, **kwargs: [0.0]  # so the first config wins
    for name, function in {"exp": np.exp, "log1p": np.log1p, "tanh": np.tanh}.items():
        setattr(triton_helpers.libdevice, name, partial(_elementwise, function))
    triton_helpers.libdevice.rsqrt = partial(_elementwise, lambda x: x**-0.5)
    # The rest is for speed. It would take this maximum one element at a time, make checks that
    # only a debug build reads, and patch the language again at every call.
    triton_helpers.max2 = tl.max
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = lambda f, *a, **k: f.rewrite()(*a, **k)
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda kernel: interpreter._LangPatchScope()


def _elementwise(function, x):
    return tl.tensor(TensorHandle(function(x.handle.data), x.dtype), x.type)


def _widened(x):
    if x.dtype != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values):
    bits = torch.tensor(values).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


def _teach_interpreter_bf16():
    """It holds bf16 as 16-bit integers, and would add and multiply them as such."""
    stock_cast, stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    stock_binary = InterpreterBuilder.binary_op

    def cast(builder, x, dtype, rounding=None):
        x = _widened(x)
        return _rounded(x.data) if dtype.scalar == tl.bfloat16 else stock_cast(builder, x, dtype)

    def binary(builder, left, right, operation):
        result = stock_binary(builder, _widened(left), _widened(right), operation)
        rounds = left.dtype == tl.bfloat16 and result.data.dtype != bool
        return _rounded(result.data) if rounds else result

    def dot(builder, left, right, *rest):
        return stock_dot(builder, _widened(left), _widened(right), *rest)

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.binary_op, InterpreterBuilder.create_dot = binary, dot
    InterpreterBuilder.get_bf16 = lambda builder, value: _rounded([value])


def _lower_attention_as_on_an_h100():
    lowering = import_module("torch._inductor.kernel.flex.flex_attention")
    stock_options = torch_flex._apply_kernel_options

    def lower(query, *rest):
        """The lowering's first question about the device is what chooses C++ over Triton."""
        answers = chain([torch.device("cuda")], repeat(query.get_device()))
        with mock.patch.object(query, "get_device", lambda: next(answers)):
            return lowering.flex_attention.__wrapped__(query, *rest)

    def options(*args):  # A CPU is denied the normalisers, which the backward kernel reads.
        return stock_options(*args) | {"OUTPUT_LOGSUMEXP": True}

    lowering.lower_cpu = lower
    torch_flex._apply_kernel_options = options
    torch_flex._validate_device = lambda *tensors: None
    choices.CPUConfigHeuristic = choices.CUDAConfigHeuristic
    torch.cuda.get_device_capability = lambda device=None: (9, 0)


class _Launcher:
    """In place of Inductor's autotuner, which compiles for a driver."""

    def __init__(self, kernel):
        self._kernel = kernel

    def run(self, *args, stream):
        names = list(inspect.signature(self._kernel.fn).parameters)
        if len(args) > len(names):  # A template has its tiles built in, and is given its grid.
            return self._kernel[args[-3:]](*args[:-3])
        # XBLOCK covers `xnumel` and so on. The interpreter is quickest with few, large blocks.
        given = zip(names, args, strict=False)
        sizes = {name[:-5].upper(): size for name, size in given if name.endswith("numel")}
        most = 1 << (14 if len(sizes) == 1 else 9)
        blocks = {f"{axis}BLOCK": min(triton.next_power_of_2(n), most) for axis, n in sizes.items()}
        grid = tuple(triton.cdiv(sizes[a], blocks[f"{a}BLOCK"]) for a in "XYZ" if a in sizes)
        return self._kernel[grid](*args, **blocks)


def _launch_inductors_kernels():
    for kind in ("template", "pointwise", "reduction", "persistent_reduction"):
        setattr(triton_heuristics, kind, lambda *args, **kwargs: _Launcher)
    async_compile.AsyncCompile.triton = lambda _, name, source, device_str: getattr(
        PyCodeCache.load(source), name
    )
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
    torch._inductor.config.cpu_backend = "triton"
    torch._inductor.config.compile_threads = 1
    # A graph from an earlier run would hide a change to these shims.
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
