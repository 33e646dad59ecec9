"""vLLM's real config, as its CUDA platform makes it for an H100."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from env_runners.engines import vllm_config
from env_runners.engines.spec import EngineSpec
from learner.models.source import inspect_model
from learner.settings.validation import Settings
from tests.engines.interpreted import admit_triton
from tests.folders import save_tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.fake_gpu]


def pretend_an_h100():
    vllm_config.prepare_environment()
    admit_triton()
    os.environ["VLLM_PLUGINS"] = ""  # The one for 4 bits calls kernels as it is imported.
    for kernels in ("_C_stable_libtorch", "vllm_flash_attn"):
        sys.modules[f"vllm.{kernels}"] = mock.Mock()  # The CPU build has none of these.
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100 80GB HBM3",
        "get_device_total_memory": 79 << 30,
        "device_count": 8,
        "is_fully_connected": True,
        "is_cumem_allocator_available": True,
    }
    asked = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    platforms.current_platform = type("H100", (CudaPlatformBase,), asked)()
    from vllm.model_executor.models import registry

    registry._LazyRegisteredModel._save_modelinfo_to_cache = mock.Mock()  # It would import kernels.


def configs(folder, hybrid):
    from vllm import EngineArgs

    def spec(model_id=folder, **keys):
        source = inspect_model(Settings(model_id=model_id, precision="bf16", **keys))
        return EngineSpec(source.spec, source.chat, 512, gpus=1)

    wide = replace(spec(), gpus=2, shares_gpu=True, memory_share=0.4, args={"max_num_seqs": 700})
    made = {
        "plain": vllm_config.engine_config(spec()),
        "wide": vllm_config.engine_config(wide),
        "lora": vllm_config.engine_config(spec(lora_rank=12)),
        "hybrid": vllm_config.engine_config(spec(hybrid, lora_rank=8)),
        "no context": EngineArgs(**vllm_config.engine_arguments(spec())).create_engine_config(),
    }
    return {
        name: {
            "device": c.device_config.device_type,
            "limits": (c.scheduler_config.max_num_seqs, c.scheduler_config.max_num_batched_tokens),
            "context": c.model_config.max_model_len,
            "graphs": c.compilation_config.cudagraph_mode.name != "NONE",
            "prefixes": c.cache_config.enable_prefix_caching,
            "logprobs": c.model_config.logprobs_mode,
            "share": (c.cache_config.gpu_memory_utilization, c.model_config.enable_sleep_mode),
            "workers": (
                c.parallel_config.world_size,
                c.parallel_config.distributed_executor_backend,
            ),
            "routes": c.aux_output_config.enable_return_routed_experts,
            "rank": c.lora_config and c.lora_config.max_lora_rank,
        }
        for name, c in made.items()
    }


def test_an_h100_gets_its_own_batch_limits_and_all_that_cohort_relies_on(tmp_path):
    folder = save_tiny_model(tmp_path / "plain", head_dim=64)
    hybrid = save_tiny_model(tmp_path / "hybrid", "qwen3_5_moe_text", head_dim=64)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pretend_an_h100) as pool:
        made = pool.submit(configs, folder, hybrid).result()
    plain = {
        "device": "cuda",
        "limits": (1024, 16_384),
        "context": 512,
        "graphs": True,
        "prefixes": True,
        "logprobs": "processed_logprobs",
        "share": (0.9, False),
        "workers": (1, "uni"),
        "routes": False,
        "rank": None,
    }
    assert made == {
        "plain": plain,
        "wide": plain | {"limits": (700, 16_384), "share": (0.4, True), "workers": (2, "mp")},
        "lora": plain | {"rank": 16},
        "hybrid": plain | {"rank": 8, "routes": True},
        "no context": plain | {"limits": (128, 2048)},
    }
