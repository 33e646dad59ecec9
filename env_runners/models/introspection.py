"""Finds the layers, tensors and sizes of a transformers model."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer


def set_text_attention(model: Any, name: str) -> None:
    """Set the language model's attention implementation. A vision tower keeps its own."""
    composite = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": name} if composite else name)


def text_layers(model: Any, vision_too: bool = False) -> list[torch.nn.Module]:
    within = model if vision_too else model.get_decoder()
    return [m for m in within.modules() if isinstance(m, GradientCheckpointingLayer)]


def mixer_of(layer: torch.nn.Module) -> torch.nn.Module | None:
    """Find a layer's recurrent part, by the convolution that every kind has."""
    convolving = (
        m for m in layer.modules() for c in m.children() if isinstance(c, torch.nn.Conv1d)
    )
    return next(convolving, None)


def is_recurrent(model: Any) -> bool:
    return any(map(mixer_of, text_layers(model)))


def linear_layers(model: Any, kinds: Any = torch.nn.Linear) -> dict[str, Any]:
    """Find the language model's linear layers, without its head and any adapter."""
    inner = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in inner and isinstance(layer, kinds) and ".lora_" not in name
    }


def parts_beside_text(model: Any) -> list[str]:
    """List the names of a vision tower, its projector and the like."""
    if (decoder := model.get_decoder()) is model.base_model:
        return []
    return [name for name, part in model.base_model.named_children() if part is not decoder]


def stored_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return parameters and persistent buffers, with tied ones under their first name only."""
    first = {id(t): (name, t) for name, t in reversed(model.state_dict(keep_vars=True).items())}
    return dict(reversed(first.values()))


def adapter_tensors(model: torch.nn.Module, adapter: str = "default") -> dict[str, torch.Tensor]:
    """Return an adapter's parameters, under the names that peft's files and vLLM use."""
    return {
        f"base_model.model.{name.replace(f'.{adapter}.', '.')}": parameter
        for name, parameter in model.named_parameters()
        if ".lora_" in name and f".{adapter}." in name
    }


def layer_configs(config: Any) -> list[Any]:
    """List each layer's config, since some models' sizes differ from layer to layer."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * text.num_hidden_layers


def head_size(layer: Any) -> int:
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)


def kv_heads(layer: Any) -> int:
    return int(getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads)


def kv_bytes_per_token(config: Any, element_bytes: int) -> int:
    """Size a token's KV cache. A recurrent layer counts as an attention layer."""
    return 2 * element_bytes * sum(kv_heads(one) * head_size(one) for one in layer_configs(config))
