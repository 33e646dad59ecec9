"""A table of the model families that need more than their config says."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

MixerKind = Literal["delta_net", "interleaved_delta_net", "short_convolution", "mamba2"]


def _usual_logit_scale(config: Any) -> float:
    factors = (getattr(config, key, None) for key in ("logit_scale", "output_multiplier"))
    return next(filter(None, factors), 1.0) / (getattr(config, "logits_scaling", None) or 1.0)


def _llama4_query_scale(module: Any, positions: Tensor) -> Tensor | None:
    if module.use_rope or not module.attn_temperature_tuning:
        return None
    return ((positions + 1) // module.floor_scale).log1p() * module.attn_scale + 1


class Family(NamedTuple):
    mixer: MixerKind | None = None  # the kind of its recurrent layers
    window_in_mask: bool = False  # Its attention isn't told of its sliding window.
    logit_scale: Callable[[Any], float] = _usual_logit_scale
    # A factor that its attention takes from a token's index, which isn't always its position.
    query_scale: Callable[[Any, Tensor], Tensor | None] | None = None
    dense_experts: bool = False  # It runs every expert on every token, with most inputs zeroed.
    reloads_experts_singly: bool = False  # vLLM loses them if they come as one tensor.
    rotary_pairs: bool = False  # vLLM reorders its queries' and keys' weights, but no adapter's.
    broken_cpu_rotary: bool = False  # vLLM's kernel would rotate only the first of its heads.
    no_lora: tuple[str, ...] = ()  # linear layers that peft refuses


# By the `model_type` of the language model.
FAMILIES = {
    "qwen3_5_text": Family(mixer="delta_net"),
    "qwen3_5_moe_text": Family(mixer="delta_net"),
    "qwen3_next": Family(mixer="interleaved_delta_net"),
    "lfm2": Family(mixer="short_convolution", broken_cpu_rotary=True),
    "lfm2_moe": Family(mixer="short_convolution", broken_cpu_rotary=True),
    "granitemoehybrid": Family(mixer="mamba2"),
    "nemotron_h": Family(mixer="mamba2", no_lora=("out_proj",)),
    "gpt_oss": Family(reloads_experts_singly=True),
    "llama4_text": Family(query_scale=_llama4_query_scale, dense_experts=True, rotary_pairs=True),
    "phimoe": Family(window_in_mask=True),
    "qwen2_moe": Family(window_in_mask=True),
    "hyperclovax": Family(logit_scale=lambda config: config.logits_scaling),
    "falcon_h1": Family(
        logit_scale=lambda config: config.lm_head_multiplier, no_lora=("out_proj",)
    ),
    "minicpm3": Family(logit_scale=lambda config: 1.0),  # It scales what goes into the head.
}
LOGIT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def family(config: Any) -> Family:
    return FAMILIES.get(config.get_text_config().model_type, Family())


def by_position(module: Any, query: Tensor, keys: int, positions: Tensor | None) -> Tensor:
    """Rescale queries [rows, heads, Q, D] by position, where the model scaled them by index."""
    scale = FAMILIES.get(module.config.model_type, Family()).query_scale
    if scale is None or positions is None or (right := scale(module, positions)) is None:
        return query
    taken = scale(module, torch.arange(keys - query.shape[2], keys, device=query.device))
    assert taken is not None
    return (query * (right / taken)[:, None, :, None]).to(query.dtype)
