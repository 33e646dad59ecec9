"""Chooses between vLLM and transformers."""

from importlib.util import find_spec
from typing import Any

import torch

from env_runners.engines import vllm_config, vllm_engine
from env_runners.engines.base import Engine
from env_runners.engines.spec import EngineSpec
from env_runners.engines.transformers_engine import TransformersEngine
from env_runners.models import experts
from env_runners.models.families import family
from env_runners.models.introspection import head_size, is_recurrent, layer_configs
from rewards.base.errors import InputError

ENGINES: dict[str, type[Engine]] = {
    "vllm": vllm_engine.VllmEngine,
    "transformers": TransformersEngine,
}


def choose_engine(spec: EngineSpec) -> tuple[str, str]:
    """Return the engine's name and the reason. Call it on the runner's own machine."""
    if spec.name == "transformers":
        name, reason = spec.name, "as configured"
    elif (obstacle := _vllm_obstacle(spec)) is None:
        reason = "as configured" if spec.name == "vllm" else "it is installed and can run here"
        return "vllm", reason
    elif spec.name == "vllm":
        raise InputError(f"engine is vllm, but {obstacle}. Fix that, or set engine: transformers.")
    else:
        name, reason = "transformers", obstacle
    if spec.gpus > 1 or spec.args:
        key = "engine_args" if spec.args else "num_gpus_per_env_runner above 1"
        raise InputError(f"{key} needs vLLM, but the engine is transformers ({reason}).")
    return name, reason


def _vllm_obstacle(spec: EngineSpec) -> str | None:
    """Return why vLLM can't run this model here, or None if it can."""
    if find_spec("vllm") is None:
        return "vLLM isn't installed (it is Cohort's `vllm` extra)"
    vllm_config.prepare_environment()
    from vllm.model_executor.models.interfaces import supports_lora
    from vllm.platforms import current_platform
    from vllm.triton_utils import HAS_TRITON

    if current_platform.device_type != spec.device.type:
        if spec.gpus:  # vLLM swallows the error when its CUDA libraries don't load.
            raise RuntimeError(
                "vLLM is installed, but can't use this runner's GPU. Install a build for its CUDA "
                "driver, or set engine: transformers, which is far slower."
            )
        return f"the installed vLLM has no kernels for this runner's device, {spec.device.type}"
    config = (skeleton := spec.model.skeleton()).config
    has_experts, in_fp32 = experts.blocks(skeleton), spec.model.dtype(spec.device) == torch.float32
    if not (vllm_class := vllm_config.model_class(config)[1]):
        return f"vLLM doesn't implement {config.model_type} models"
    if spec.in_driver and vllm_class.__name__.startswith("Transformers"):
        return (
            f"vLLM runs {config.model_type} models by changing transformers' own classes, so it "
            "needs a process to itself (num_env_runners: 1)"
        )
    if spec.model.lora and not supports_lora(vllm_class):
        return f"vLLM has no LoRA for {config.model_type} models"
    if spec.gpus and spec.model.lora and in_fp32:
        return "vLLM's LoRA kernels need bf16"
    if family(config).dense_experts and (spec.model.lora or {}).get("target_parameters"):
        return (
            "vLLM applies a gate twice to the adapters of this model's experts "
            "(lora_target_modules can leave them out)"
        )
    if spec.model.lora and has_experts and not HAS_TRITON:
        return "vLLM needs Triton for LoRA on a mixture of experts"
    if "delta_net" in (family(config).mixer or "") and in_fp32:
        return "vLLM computes Gated DeltaNet in bf16 only"
    if spec.model.four_bit and find_spec("vllm_bnb_plugin") is None:
        return "a 4-bit base needs vLLM's plugin (it is Cohort's `vllm-bitsandbytes` extra)"
    if spec.model.four_bit and in_fp32:
        return "vLLM computes a 4-bit base in bf16 only"
    if not spec.gpus:
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

        for size in map(head_size, layer_configs(config)):
            if not CPUAttentionBackend.supports_head_size(size):
                return f"vLLM has no CPU kernel for attention heads of size {size}"
        if any(hasattr(block.experts, "up_proj") for block in has_experts.values()):
            return "vLLM has no CPU kernel for experts without a gate"
        if spec.images and _images_attend_both_ways(config):
            return "this model's image tokens attend both ways, which vLLM ignores on a CPU"
        if spec.name == "auto" and is_recurrent(skeleton):  # It runs there, if it is asked for.
            return "on a CPU, vLLM computes a recurrent model's prompt again for each completion"
    return None


def _images_attend_both_ways(config: Any) -> bool:
    from vllm.transformers_utils import model_arch_config_convertor as readers

    default = readers.ModelArchConfigConvertorBase
    reader = readers.MODEL_ARCH_CONFIG_CONVERTORS.get(config.model_type, default)
    return bool(reader(config, config.get_text_config()).is_mm_prefix_lm())
