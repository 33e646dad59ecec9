"""The parts of a transformers model that engines and learners both look for."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer


def set_text_attention(model: Any, name: str) -> None:
    """A vision tower keeps its own."""
    composite = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": name} if composite else name)


def text_layers(model: Any, vision_too: bool = False) -> list[torch.nn.Module]:
    within = model if vision_too else model.get_decoder()
    return [m for m in within.modules() if isinstance(m, GradientCheckpointingLayer)]


def parts_beside_text(model: Any) -> list[str]:
    """The names of a vision tower, its projector and the like."""
    if (decoder := model.get_decoder()) is model.base_model:
        return []
    return [name for name, part in model.base_model.named_children() if part is not decoder]


def stored_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers, with tied ones under their first name only."""
    first = {id(t): (name, t) for name, t in reversed(model.state_dict(keep_vars=True).items())}
    return dict(reversed(first.values()))


def adapter_tensors(model: torch.nn.Module, adapter: str = "default") -> dict[str, torch.Tensor]:
    """An adapter's parameters, under the names that peft's files and vLLM use."""
    return {
        f"base_model.model.{name.replace(f'.{adapter}.', '.')}": parameter
        for name, parameter in model.named_parameters()
        if ".lora_" in name and f".{adapter}." in name
    }


def head_size(config: Any) -> int:
    text = config.get_text_config()
    return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)


def kv_heads(config: Any) -> int:
    text = config.get_text_config()
    return int(getattr(text, "num_key_value_heads", None) or text.num_attention_heads)


def kv_bytes_per_token(config: Any, element_bytes: int) -> int:
    layers = config.get_text_config().num_hidden_layers
    return int(2 * layers * kv_heads(config) * head_size(config) * element_bytes)
