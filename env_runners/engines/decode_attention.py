"""Attention for decoding steps that reads the cache where it is.

Given a mask, transformers first copies each cached key and value for every head that shares it.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from env_runners.models.families import by_position, family
from env_runners.models.introspection import set_text_attention

NAME = "cohort_decoding"

MAX_QUERIES = 16  # With many more, the mask that is repeated here would outweigh those copies.


def install(model: Any) -> None:
    """Make a model use this attention, unless it needs another kind than SDPA."""
    text = model.config.get_text_config()
    if model._supports_attention_backend and text._attn_implementation == "sdpa":
        set_text_attention(model, NAME)
        if family(text).query_scale:
            model.register_forward_pre_hook(_with_positions, with_kwargs=True)


def _with_positions(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Copy `position_ids` to a keyword that layers pass on to their attention."""
    return args, kwargs | {"positions": kwargs.get("position_ids")}


def _attend(
    module: Any,
    query: Tensor,  # [rows, heads, Q, D]
    key: Tensor,  # [rows, kv heads, K, D]
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    rows, heads, length, size = query.shape
    query = by_position(module, query, key.shape[2], kwargs.get("positions"))
    mask, biased = attention_mask, kwargs.get("position_bias") is not None
    if mask is None or mask.shape[1] > 1 or biased or length > MAX_QUERIES:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # The heads that share a key become further queries of one head.
    query = query.reshape(rows, key.shape[1], -1, size)
    mask = mask.expand(-1, -1, length, -1).repeat(1, 1, heads // key.shape[1], 1)
    scale, prefix = kwargs.get("scaling"), kwargs.get("common_prefix")
    if prefix and value.shape[-1] == size:
        output = prefix.attend(module, query, key, value, mask, scale or size**-0.5)
    else:
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output.reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
