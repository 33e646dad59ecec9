"""vLLM's start-up as on a given GPU, up to where it would allocate. It needs a process of its own.

The config, the model (without storage), the cache's layout and every check are vLLM's own.
"""

import os
import sys
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from env_runners.engines import vllm_config
from env_runners.engines.selection import choose_engine
from env_runners.models.loading import ModelSpec
from tests.engines.interpreted import admit_triton


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int


class Started(NamedTuple):
    weights: int  # bytes on each GPU, without an adapter
    sequences: float  # of the full context, that the cache holds


H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 79 << 30)
_models = {}


def pretend_cuda():
    vllm_config.prepare_environment()
    admit_triton()
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    for kernels in ("_C_stable_libtorch", "vllm_flash_attn"):
        sys.modules[f"vllm.{kernels}"] = mock.Mock()  # The CPU build has none of these.
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase

    answers = {
        "device_count": 8,
        "is_fully_connected": True,
        "is_cumem_allocator_available": True,
        "current_device": "meta",
    }
    asked = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    platforms.current_platform = type("Pretended", (CudaPlatformBase,), asked)()
    insert(H100)
    from vllm import _custom_ops
    from vllm.model_executor.models import registry

    registry._LazyRegisteredModel._save_modelinfo_to_cache = mock.Mock()
    # Slow to make, and only read here.
    make = cache(lambda folder, skeleton=ModelSpec.skeleton: skeleton(ModelSpec(folder)))
    ModelSpec.skeleton = lambda spec: make(spec.model_id)
    # Layers look these kernels up, or ask them about fp8, as they are made.
    torch.ops._C.silu_and_mul = mock.Mock()
    for name in dir(_custom_ops):
        if name.startswith("cutlass") and "support" in name:
            setattr(_custom_ops, name, mock.Mock(return_value=False))


def insert(gpu):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    platform = type(current_platform)
    platform.get_device_capability = mock.Mock(return_value=DeviceCapability(*gpu.capability))
    platform.get_device_name = mock.Mock(return_value=gpu.name)
    platform.get_device_total_memory = mock.Mock(return_value=gpu.memory)
    torch.cuda.is_bf16_supported = lambda **_: gpu.capability >= (8, 0)


def start(spec, gpu, taken, besides_weights):
    """Raises what vLLM would, and returns None where Cohort chooses the transformers engine.

    Other processes have `taken` bytes of the GPU. `besides_weights` stands for what vLLM would
    measure on a real one: its activations, CUDA graphs and adapter.
    """
    from vllm import ModelRegistry
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
    from vllm.v1.worker.utils import request_memory

    insert(gpu)
    if choose_engine(spec)[0] != "vllm":
        return None
    ModelRegistry.register_model(*vllm_config.model_class(spec.model.config()))
    config = vllm_config.engine_config(spec)
    snapshot = SimpleNamespace(total_memory=gpu.memory, free_memory=gpu.memory - taken, device_=0)
    requested = request_memory(snapshot, config.cache_config)
    with set_current_vllm_config(config):
        weights = _load_model(config, spec)
        current_platform.update_block_size_for_backend(config)
        kv_cache = _make_cache(config, int(requested - weights - besides_weights))
        _check_cuda_graphs(config, kv_cache)
    return Started(weights, get_max_concurrency_for_kv_cache_config(config, kv_cache))


def _load_model(config, spec):
    """Registers its layers in the config, and returns its size. Each model is built only once."""
    from vllm.config import CompilationMode
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    for name in ("_TP", "_ETP", "_EP", "_PP", "_DP", "_DCP", "_PCP"):
        size = spec.gpus if name in ("_TP", "_ETP", "_EP") else 1
        group = mock.Mock(world_size=size, rank_in_group=0, is_first_rank=True, is_last_rank=True)
        group.device_group.configure_mock(**{"size.return_value": size, "rank.return_value": 0})
        setattr(parallel_state, name, group)
    # The CPU build has no other for CUDA. FlashAttention's pages are multiples of 16 tokens too.
    config.attention_config.backend = AttentionBackendEnum.TRITON_ATTN
    layers, dtype = config.compilation_config.static_forward_context, config.model_config.dtype
    if (key := (spec.model.model_id, spec.model.four_bit, spec.gpus, dtype)) not in _models:
        with (
            set_default_torch_dtype(dtype),
            torch.device("meta"),
            mock.patch.object(config.compilation_config, "mode", CompilationMode.NONE),
            mock.patch.multiple(torch.cuda, Stream=mock.DEFAULT, Event=mock.DEFAULT),
        ):
            model = initialize_model(config)
        _models[key] = sum(t.nbytes for t in [*model.parameters(), *model.buffers()]), dict(layers)
    weights, built = _models[key]
    layers.update(built)
    for layer in built.values():
        if hasattr(layer, "cache_config"):
            layer.cache_config = config.cache_config
    return weights


def _make_cache(config, available):
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
    from vllm.v1.worker.worker_base import WorkerBase

    worker, executor = SimpleNamespace(vllm_config=config), mock.Mock()
    answers = {
        "get_kv_cache_specs": get_kv_cache_spec(config),
        "get_supported_kv_cache_layouts": WorkerBase.get_supported_kv_cache_layouts(worker),
        "determine_available_memory": available,
    }
    for name, answer in answers.items():
        getattr(executor, name).return_value = [answer] * config.parallel_config.world_size
    executor.set_kv_cache_layout = partial(WorkerBase.set_kv_cache_layout, worker)
    return EngineCore._initialize_kv_caches(SimpleNamespace(model_executor=executor), config)


def _check_cuda_graphs(config, kv_cache):
    from vllm.v1.attention.backend import AttentionCGSupport

    # The least that any of these models' backends supports, which is full graphs for decoding.
    mode = config.compilation_config.resolve_cudagraph_mode_and_sizes(
        AttentionCGSupport.UNIFORM_BATCH,
        None,
        use_v2_model_runner=config.use_v2_model_runner,
        kv_cache_config=kv_cache,
        max_num_reqs=config.scheduler_config.max_num_seqs,
    )
    assert mode.has_full_cudagraphs()
