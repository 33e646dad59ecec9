"""Refuses the vLLM arguments that a user may not set."""

from collections.abc import Mapping
from typing import Any

from rewards.base.errors import InputError

SAMPLING_KEYS = "temperature, top_p, top_k and min_p"

# Cohort's results rest on these, or they are secrets, which a stored config mustn't hold.
FIXED_ENGINE_ARGS = {
    "model": "model_id",
    "dtype": "precision",
    "max_model_len": "max_prompt_length",
    "tensor_parallel_size": "num_gpus_per_env_runner",
    "trust_remote_code": "trust_remote_code",
    "hf_token": "the environment variable HF_TOKEN",
    "mm_processor_kwargs": "processor_kwargs",
    "logprobs_mode": SAMPLING_KEYS,
    "enable_sleep_mode": "share_gpus",
    "enable_lora": "lora_rank",
}

# By reason: the arguments under which vLLM would sample from something other than the policy.
CHANGING_ENGINE_ARGS = {
    "speculative decoding doesn't always sample from the model's distribution": (
        "speculative_config spec_method spec_model spec_tokens"
    ),
    f"it changes how tokens are drawn, which only {SAMPLING_KEYS} may do": (
        "logits_processors watermark_config diffusion_config generation_config "
        "override_generation_config"
    ),
    "the engine would round the model otherwise than precision and load_in_4bit say": (
        "quantization quantization_config kv_cache_dtype lora_dtype mamba_cache_dtype "
        "mamba_ssm_cache_dtype enable_mamba_cache_stochastic_rounding mm_encoder_attn_dtype "
        "mamba_config.enable_stochastic_rounding attention_config.use_prefill_query_quantization "
        "attention_config.indexer_kv_dtype"
    ),
    "the engine would run another model than the one that is trained": (
        "model_weights hf_config_path hf_overrides model_class_overrides revision code_revision "
        "tokenizer tokenizer_revision runner convert worker_cls disable_sliding_window "
        "attention_config.use_non_causal lora_target_modules default_mm_loras "
        "enable_moe_shared_loras mm_encoder_only"
    ),
    "a cache outside the engine would outlast the weights that filled it": (
        "kv_transfer_config ec_transfer_config kv_offloading_size"
    ),
}
UNSET: tuple[Any, ...] = (None, False, "", "auto", {}, [])
# Where other values change nothing: Cohort's own, and more precision than the default.
HARMLESS = {
    "generation_config": (None, "vllm"),
    "runner": (*UNSET, "generate"),
    "convert": (*UNSET, "none"),
    "mamba_cache_dtype": (*UNSET, "float32"),
    "mamba_ssm_cache_dtype": (*UNSET, "float32"),
}


def check_engine_args(arguments: Mapping[str, Any]) -> None:
    for key in FIXED_ENGINE_ARGS.keys() & arguments:
        raise InputError(f"engine_args can't set {key}. Use {FIXED_ENGINE_ARGS[key]}.")
    for reason, keys in CHANGING_ENGINE_ARGS.items():
        for key in keys.split():
            if _value(arguments, key) not in HARMLESS.get(key, UNSET):
                raise InputError(f"engine_args can't set {key}: {reason}. Remove it.")
    if str(arguments.get("load_format")).lower() == "dummy":
        raise InputError("engine_args can't set load_format to dummy, which loads random weights.")


def _value(arguments: Any, path: str) -> Any:
    """Looks up a dotted path. vLLM takes a nested config as a mapping or as its own class."""
    for key in path.split("."):
        is_mapping = isinstance(arguments, Mapping)
        arguments = arguments.get(key) if is_mapping else getattr(arguments, key, None)
    return arguments
