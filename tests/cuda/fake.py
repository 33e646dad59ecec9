"""A GPU made of fake tensors, which have a device, a shape and a size in memory but no values.

`pretend` can't be undone, so it runs in a process of its own: see the fixture `on_fake_gpu`.
"""

import ctypes
import functools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from learner.core.forward import compiling
from tests.core.simulated_streams import Runtime

CUDA = torch.device("cuda:0")
aten = torch.ops.aten
# Inductor's choice of what to keep for the backward pass, but no kernels.
INDUCTORS_PARTITION = "aot_eager_decomp_partition"

# By compute capability: the T4, the RTX 3090 and the H100. From NVIDIA's programming guide.
SHARED_MEMORY = {75: 64 << 10, 86: 99 << 10, 90: 227 << 10}
card = SimpleNamespace(capability=90)


def properties(device=None):
    major, minor = divmod(card.capability, 10)
    return SimpleNamespace(
        name="fake",
        major=major,
        minor=minor,
        shared_memory_per_block_optin=SHARED_MEMORY[card.capability],
        multi_processor_count=100,
        max_threads_per_multi_processor=1024,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        total_memory=80 << 30,
    )


def _let_autograd_run():
    """Makes the device seem in use, which autograd asks through a C++ object's fifth method."""
    get_hooks = ctypes.CDLL("libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, header = get_hooks(), 2 * ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(hooks[0] - header, 1024))
    in_use = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[2 + 4] = ctypes.cast(in_use, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([table, in_use]))  # C++ outlives Python.


def _convert(module, function, recurse=True):
    """Replaces `Module._apply`, which can't swap fake tensors in place while they're watched."""
    for part in module.modules():
        for name, tensor in [*part._parameters.items(), *part._buffers.items()]:
            with torch.no_grad():
                new = tensor if tensor is None else function(tensor)
            if new is not tensor:
                trained = name in part._parameters
                setattr(
                    part, name, torch.nn.Parameter(new, tensor.requires_grad) if trained else new
                )
    return module


def pretend():
    torch.nn.Module._apply = _convert
    _let_autograd_run()
    torch.autograd.set_multithreading_enabled(False)
    torch._C._ensureCUDADeviceGuardSet()  # lets C++ switch to a device that isn't there
    FakeTensorMode.avoid_device_init = True
    torch.cuda._lazy_init = torch.cuda.init = lambda: None
    torch.cuda._get_device_properties = properties
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_setDevice = lambda device: None
    torch.cuda._exchange_device = lambda device: 0
    torch.cuda._maybe_exchange_device = lambda device: 0
    torch.cuda.device_count = lambda: 1
    for name in ("Stream", "Event", "current_stream", "stream"):
        setattr(torch.cuda, name, getattr(torch.cpu, name))
    torch.cuda.set_device = lambda device: None
    torch.cuda.get_rng_state = torch.get_rng_state
    torch.cuda.set_rng_state = lambda state, device=None: None


@contextmanager
def compiling_with(backend):
    """Compiles afresh, with `backend` in Inductor's place."""
    torch.compiler.reset()
    compiling.compiled.cache_clear()
    with mock.patch("torch.compile", functools.partial(torch.compile, backend=backend)):
        yield


class Gpu(TorchDispatchMode):
    """Counts bytes and waits. Tensors on the host stay real, and mixing the two raises."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.waits = self.used = self.peak = 0
        self.runtime = Runtime()
        self._sizes, self._pinned = {}, weakref.WeakSet()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __enter__(self):
        stock_resize = torch.UntypedStorage.resize_

        def resize(storage, size):  # as FSDP frees what it has gathered
            stock_resize(storage, size)
            self._count(storage)

        def tolist(tensor):
            self.waits += 1
            return [[1.0, 1.0, 0.0, 1.0, 1.0]] * len(tensor)

        def pin_memory(tensor):
            self._pinned.add((copy := tensor.clone()).untyped_storage())
            return copy

        def synchronize(stream):
            self.waits += 1

        def set_data(tensor, new):  # A fake tensor keeps its device where C++ doesn't look.
            new = new if isinstance(new, FakeTensor) else self.fake.from_tensor(new)
            torch.Tensor.data.__set__(tensor, new)
            tensor.fake_device = new.fake_device

        self._patches = [
            mock.patch.object(torch.cuda, "cudart", lambda: self.runtime),
            mock.patch.object(torch.cuda.Stream, "synchronize", synchronize, create=True),
            mock.patch.object(FakeTensor, "data", property(torch.Tensor.data.__get__, set_data)),
            mock.patch.object(torch.UntypedStorage, "resize_", resize),
            mock.patch.object(FakeTensor, "tolist", tolist),
            mock.patch.object(torch.Tensor, "pin_memory", pin_memory),
        ]
        for patch in self._patches:
            patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if function is torch.ops.prim.device.default:
            return function(*args)
        target = kwargs.get("device")
        fakes = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
        if not fakes and getattr(target, "type", None) != "cuda":
            return function(*args, **kwargs)
        if fakes and fakes[0].fake_mode is not self.fake:  # DTensor working out a shape
            return function(*args, **kwargs)
        if function is aten._local_scalar_dense.default:
            self.waits += 1
            return 1
        if function is aten._to_copy.default and target and target.type != args[0].device.type:
            staged = not args[0].is_cpu or self._is_pinned(args[0])
            self.waits += not (staged and kwargs.get("non_blocking"))
            if target.type == "cpu":
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if function is aten.copy_.default and args[0].device.type != args[1].device.type:
            host = args[0] if args[0].is_cpu else args[1]
            self.waits += not (args[2:] == (True,) and self._is_pinned(host))  # non_blocking
            return args[0]
        with self.fake:
            result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor) and leaf.fake_device.type == "cuda":
                self._count(leaf.untyped_storage())
        return result

    def _is_pinned(self, tensor):
        return tensor.untyped_storage() in self._pinned or self.runtime.holds(tensor)

    def _count(self, storage):
        if (key := storage._cdata) not in self._sizes:
            weakref.finalize(storage, self._free, key)
        size = -(-storage.nbytes() // 512) * 512  # as torch's allocator rounds
        self.used += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.used)

    def _free(self, key):
        self.used -= self._sizes.pop(key)


def fake_model(config, dtype=torch.float32):
    """Makes a model without values. Call it inside a `Gpu`."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.to_empty(device=CUDA).tie_weights()
    return model
