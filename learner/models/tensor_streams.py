"""A learner's tensors, whole and one after another: for engines, model folders and checkpoints.

Under FSDP each tensor is gathered as its turn comes, so all ranks must iterate together.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.core_model_loading import revert_weight_conversion

from env_runners.weights.anatomy import adapter_tensors, stored_tensors
from env_runners.weights.chunks import Chunk
from learner.models import lora

Named = Iterator[tuple[str, Tensor]]


def _whole(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    tensor = tensor.detach()
    # Vectors are small, and some engines keep them in fp32.
    if dtype is not None and tensor.is_floating_point() and tensor.ndim > 1:
        tensor = tensor.to(dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def adapter(model: Any) -> Named:
    for name, tensor in adapter_tensors(model).items():
        yield name, _whole(tensor)


def weights(model: Any, dtype: torch.dtype, checkpoint_names: bool) -> Named:
    """The whole model, with any adapter merged in."""
    tensors = _merged(model, dtype)
    return as_on_disk(model, tensors) if checkpoint_names else tensors


def as_on_disk(model: Any, tensors: Named) -> Named:
    """transformers renames and fuses some tensors as it loads them, always within one layer."""
    for _, layer in groupby(tensors, key=lambda pair: re.sub(r"(\.\d+)\..*", r"\1", pair[0])):
        yield from revert_weight_conversion(model, dict(layer)).items()


def _merged(model: Any, dtype: torch.dtype) -> Named:
    adapted = lora.layers(model)
    for name, tensor in stored_tensors(model).items():
        if ".lora_" in name:
            continue
        owner, _, leaf = name.partition(".base_layer.")
        whole = _whole(tensor, dtype)
        if leaf == "weight":
            layer = adapted[owner]
            up, down = (_whole(part["default"].weight) for part in (layer.lora_B, layer.lora_A))
            change = up @ down * layer.scaling["default"]
            whole = whole + (change.T if layer.fan_in_fan_out else change).to(dtype)
        yield name.replace(".base_layer.", "."), whole


def trained(model: Any) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def state(model: Any, optimizer: torch.optim.Optimizer) -> Named:
    """Named `weights/<parameter>`, and `<Adam's name for it>/<parameter>`."""
    for name, parameter in trained(model).items():
        yield f"weights/{name}", _whole(parameter)
        for kind, tensor in optimizer.state.get(parameter, {}).items():
            yield f"{kind}/{name}", _whole(tensor.to(parameter.device))


def shapes(model: Any) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in trained(model).items()}


def as_arrays(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Any]:
    """Copies in NumPy, which is how RLlib hands out state."""
    return {name: _whole(tensor).to("cpu", copy=True).numpy() for name, tensor in tensors}


def own_part(whole: Tensor, parameter: Tensor) -> Tensor:
    """This rank's shard, however many ranks the tensor came from. Adam's step has none."""
    whole = whole.to(parameter.device, copy=True)
    if not isinstance(parameter, DTensor) or whole.shape != parameter.shape:
        return whole
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).clone()


@torch.no_grad()
def load_state(model: Any, optimizer: torch.optim.Optimizer, chunk: Chunk) -> None:
    parameters = trained(model)
    for key, tensor in chunk.items():
        kind, _, name = key.partition("/")
        if kind == "weights":
            parameters[name].copy_(own_part(tensor, parameters[name]))
        else:
            optimizer.state[parameters[name]][kind] = own_part(tensor, parameters[name])
