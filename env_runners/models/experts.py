"""Runs fused experts with their LoRA adapters, each on its own tokens only.

peft would add each adapter to its weights in every pass. That rounds a small update away, keeps a
second copy of all experts for the backward pass, and costs as much as training them whole.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.moe import _grouped_mm

from env_runners.models.families import family
from env_runners.models.introspection import text_layers

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
RANK_STEP = 8  # Grouped products need rows of a multiple of 16 bytes.


def blocks(model: Any) -> dict[int, Any]:
    """Returns the modules that hold experts, by the number of their layer."""
    return {
        number: block
        for number, layer in enumerate(text_layers(model))
        for block in layer.modules()
        if isinstance(getattr(block, "experts", None), nn.Module)
    }


def bare(experts: Any) -> Any:
    """Returns the experts' module from inside peft's wrappers."""
    return experts.get_base_layer() if hasattr(experts, "lora_A") else experts


def fused_weights(model: Any) -> dict[str, Tensor]:
    """Returns the weights with a matrix for each expert, by name, of a model without adapters."""
    fused = {block.experts for block in blocks(model).values()}
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        if module in fused
        for name, weight in module.named_parameters(recurse=False)
        if name in PROJECTIONS
    }


def use_adapters(model: Any) -> None:
    """Replaces peft's forward pass of adapted experts with this module's."""
    for block in blocks(model).values():
        if not hasattr(block.experts, "lora_A"):
            continue
        if family(model.config).dense_experts:
            block.forward = partial(sparsely, block)
        else:
            block.experts.forward = partial(_experts_forward, block.experts)


def adapters(experts: Any) -> Iterator[Any]:
    """Yields peft's wrappers around the experts, one for each adapted weight."""
    while hasattr(experts, "lora_A"):
        yield experts
        experts = experts.base_layer


def factors(adapter: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Splits peft's flat `a` and `b` into the factors of the change to a weight [E, M, N]."""
    a = a.unflatten(0, (adapter.num_experts, -1))
    b = b.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
    return (a.mT, b.mT) if getattr(bare(adapter), "is_transposed", False) else (b, a)


def sparsely(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Runs a `dense_experts` block on the chosen experts only. Its gates scale their inputs."""
    hidden = hidden.flatten(0, -2)
    scores, logits = block.router(hidden)
    gates, chosen = scores.topk(block.top_k)
    rows = (hidden[:, None] * gates[..., None]).flatten(0, 1)
    outputs = _run_experts(block.experts, rows, chosen.view(-1, 1), inputs_first=True)
    return block.shared_expert(hidden) + outputs.view(len(hidden), block.top_k, -1).sum(1), logits


def _experts_forward(experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    outputs = _run_experts(experts, hidden, chosen, bare(experts).is_transposed)
    return (outputs * gates[..., None]).sum(1).to(hidden.dtype)


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, inputs_first: bool) -> Tensor:
    """Passes tokens [T, H] through their chosen experts [T, K], and returns [T, K, H]."""
    base, adapted = bare(experts), {one.parameter_name: one for one in adapters(experts)}
    owners, order = chosen.flatten().sort()
    numbers = torch.arange(base.down_proj.shape[0], device=owners.device)
    ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(base, name)
        result = _grouped_mm(rows, weight if inputs_first else weight.mT, ends)
        if (bias := getattr(base, f"{name}_bias", None)) is not None:
            result = result + bias[owners]
        adapter = adapted.get(name)
        for key in adapter.active_adapters if adapter else ():
            assert adapter is not None
            left, right = factors(adapter, adapter.lora_A[key].weight, adapter.lora_B[key].weight)
            down, up = (left.mT, right) if inputs_first else (right, left.mT)  # [E, rank, size]
            spare = 0, 0, 0, -down.shape[1] % RANK_STEP
            down, up = (pad(x.to(weight.dtype), spare).contiguous() for x in (down, up))
            change = _grouped_mm(_grouped_mm(rows, down.mT, ends), up, ends)
            result = result + adapter.scaling[key] * change
        return result

    rows = hidden.index_select(0, order // chosen.shape[1])
    if not hasattr(base, "gate_up_proj"):
        inner = base.act_fn(project("up_proj", rows))
    elif hasattr(base, "_apply_gate"):
        inner = base._apply_gate(project("gate_up_proj", rows))
    else:
        gate, up = project("gate_up_proj", rows).chunk(2, -1)
        inner = base.act_fn(gate) * up
    return project("down_proj", inner).index_select(0, order.argsort()).unflatten(0, chosen.shape)
