"""The arguments and environment that vLLM is started with."""

import os
from dataclasses import fields
from typing import Any

from env_runners.engines.spec import EngineSpec
from env_runners.models import experts
from env_runners.models.families import family
from env_runners.models.introspection import is_recurrent, kv_bytes_per_token, parts_beside_text
from rewards.base.errors import InputError, suggestion

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM accepts as a maximum


def prepare_environment() -> None:
    """Set vLLM's environment variables, which it reads when it is first imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")


def model_class(config: Any) -> tuple[str, Any]:
    """Return the model's architecture name and vLLM's class for it, if vLLM has one."""
    from vllm import ModelRegistry

    name = next((n for n in config.architectures or () if n in ModelRegistry.models), "")
    return name, name and ModelRegistry.models[name].load_model_cls()


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    from vllm.triton_utils import HAS_TRITON

    dtype, skeleton = spec.model.dtype(spec.device), spec.model.skeleton()
    has_experts = bool(experts.blocks(skeleton))
    arguments: dict[str, Any] = {
        "model": spec.model.model_id,
        **spec.model.loading,
        "tokenizer_revision": spec.model.revision,
        # Beside these files, vLLM would prefer Mistral's, which name the weights differently.
        **dict.fromkeys(("config_format", "load_format", "tokenizer_mode"), "hf"),
        "dtype": dtype,
        "max_model_len": spec.context,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # or the model's own top_k and the like would apply
        "logprobs_mode": "processed_logprobs",  # the default ignores temperature
        # For recurrent layers it needs prompts split between steps, which a CPU can't: see below.
        "enable_prefix_caching": bool(spec.gpus) or not is_recurrent(skeleton),
        "use_tqdm_on_load": False,
    }
    if has_experts and HAS_TRITON and (arguments | spec.args)["enable_prefix_caching"]:
        arguments["enable_return_routed_experts"] = True
    tuning = getattr(skeleton.config.get_text_config(), "attn_temperature_tuning", None)
    if tuning is not None:  # vLLM would go by the context's length instead.
        arguments["override_generation_config"] = {"attn_temperature_tuning": tuning}
    if vision := spec.chat.vision:
        # transformers ties the head by the outer config. vLLM would leave it without weights.
        outer = skeleton.config
        if hasattr(outer, "text_config") and getattr(outer, "tie_word_embeddings", False):
            tied = {"tie_word_embeddings": True}
            arguments["hf_overrides"] = tied | {"text_config": tied}
        unused = ("video", "audio") if spec.images else ("video", "audio", "image")
        arguments |= {
            "skip_tokenizer_init": False,
            "mm_processor_kwargs": vision.options,
            "limit_mm_per_prompt": dict.fromkeys(unused, 0),
        }
    if spec.model.lora:
        rank = next(rank for rank in LORA_RANKS if rank >= spec.model.lora["r"])
        arguments |= {"enable_lora": True, "max_lora_rank": rank}
        arguments["enable_mixed_moe_lora_format"] = has_experts  # which takes peft's fused form
    if spec.model.four_bit:
        arguments |= dict.fromkeys(("quantization", "load_format"), "bitsandbytes")
    if not spec.gpus:
        one_sequence = kv_bytes_per_token(skeleton.config, dtype.itemsize) * spec.context
        arguments |= {
            "enforce_eager": True,
            "kv_cache_memory_bytes": max(1 << 30, 2 * one_sequence),
            "block_size": 32,  # Only whole blocks of a prompt are shared, and the default is 128.
            # On a CPU, vLLM crashes on a seeded request whose prompt it splits between steps.
            "enable_chunked_prefill": False,
            "max_num_batched_tokens": max(4096, spec.context),
        }
        if family(skeleton.config).broken_cpu_rotary:
            arguments["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    else:
        arguments |= {
            "gpu_memory_utilization": spec.memory_share,
            "max_num_seqs": spec.max_sequences,
            "enable_sleep_mode": spec.shares_gpu,
            # Or a sleeping engine would keep these on the learner's GPU.
            "sleep_mode_offload_cudagraph": spec.shares_gpu,
            "enable_nccl_comm_suspend": spec.shares_gpu and spec.gpus > 1,
        }
    if spec.gpus > 1:
        # In a placement group vLLM would pick its Ray executor, which refuses such a bundle.
        arguments |= {"tensor_parallel_size": spec.gpus, "distributed_executor_backend": "mp"}
    # An argument that is left empty mustn't undo Cohort's own, such as the commit to load.
    return arguments | {key: own for key, own in spec.args.items() if own not in (None, {})}


def engine_config(spec: EngineSpec) -> Any:
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    known = [field.name for field in fields(EngineArgs)]
    for key in spec.args.keys() - known:
        raise InputError(f"engine_args: vLLM has no {key!r}.{suggestion(key, known)}")
    # Without a context, every GPU gets 128 sequences and 2,048 tokens a step.
    config = EngineArgs(**engine_arguments(spec)).create_engine_config(UsageContext.LLM_CLASS)
    if spec.model.four_bit:  # The plugin would quantise a vision tower too.
        config.quant_config.llm_int8_skip_modules = parts_beside_text(spec.model.skeleton())
    return config
