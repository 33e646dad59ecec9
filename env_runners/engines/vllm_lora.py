"""Converts a LoRA adapter to the form that vLLM reads."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from env_runners.models import experts
from env_runners.models.families import family
from env_runners.models.introspection import adapter_tensors, head_size
from env_runners.weight_sync.chunks import Chunk


def convert_adapter(skeleton: Any, tensors: Chunk) -> Chunk:
    """Convert an adapter's tensors. `skeleton` must have the adapter's layers."""
    names = {parameter: name for name, parameter in adapter_tensors(skeleton).items()}
    converted = Chunk(tensors)
    for block in experts.blocks(skeleton).values():
        for adapter in experts.adapters(block.experts):
            if hasattr(experts.bare(adapter), "up_proj"):
                a, b = (names[part["default"].weight] for part in (adapter.lora_A, adapter.lora_B))
                converted.update(_per_expert(adapter, a, converted.pop(a), converted.pop(b)))
    if family(skeleton.config).rotary_pairs:
        half = head_size(skeleton.config.get_text_config()) // 2
        for name in (name for name in tensors if re.search(r"\.[qk]_proj\.lora_B", name)):
            pairs = tensors[name].unflatten(0, (-1, half, 2))
            converted[name] = pairs.transpose(1, 2).flatten(0, 2)
    return Chunk((name, tensor.contiguous()) for name, tensor in converted.items())


def _per_expert(adapter: Any, name: str, a: Tensor, b: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split a fused adapter by expert. vLLM would give half to a gate that these lack."""
    prefix = name.removesuffix(".lora_A.weight").removesuffix(".base_layer")
    for number, (up, down) in enumerate(zip(*experts.factors(adapter, a, b), strict=True)):
        for letter, factor in ("A", down), ("B", up):
            yield f"{prefix}.{number}.{adapter.parameter_name}.lora_{letter}.weight", factor.clone()
