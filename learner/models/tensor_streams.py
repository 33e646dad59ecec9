"""Streams a learner's tensors one at a time, for engines, model folders and checkpoints.

Under FSDP each tensor is gathered as its turn comes, so all ranks must iterate together.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from env_runners.models import experts, nf4
from env_runners.models.introspection import adapter_tensors, stored_tensors
from env_runners.weight_sync.chunks import Chunk
from learner.core.optim.adam import Adam, entries
from learner.core.parallel.data_parallel import DataParallel, local, own_part
from learner.models import lora
from learner.models.stochastic_rounding import Precisions, carried_over, round_stochastically

Named = Iterator[tuple[str, Tensor]]
REFERENCE = "reference"  # the kind of a state's tensors that hold a warmed reference
FP32 = Precisions(torch.float32, torch.float32)


def _gathered(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    is_parameter, tensor = isinstance(tensor, nn.Parameter), tensor.detach()
    if dtype is not None and tensor.is_floating_point() and tensor.ndim > 1:
        tensor = tensor.to(dtype)
    elif dtype is not None and tensor.is_floating_point() and is_parameter:
        # Some engines keep vectors in fp32, where they must have the policy's values too.
        tensor = tensor.to(dtype).to(tensor.dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def adapter(model: Any, dtype: torch.dtype = torch.float32) -> Named:
    """Yields the adapter's tensors, rounded to `dtype` but held in fp32, as peft holds them."""
    for name, tensor in adapter_tensors(model).items():
        yield name, _gathered(tensor, dtype).float()


def weights(model: Any, dtype: torch.dtype, checkpoint_names: bool) -> Named:
    """Yields the weights of a model without an adapter, on their device, for an engine."""
    tensors = ((name, _gathered(tensor, dtype)) for name, tensor in stored_tensors(model).items())
    return as_on_disk(model, tensors) if checkpoint_names else tensors


def as_on_disk(model: Any, tensors: Named) -> Named:
    """Undoes the renaming and fusing that transformers does on loading, a layer at a time."""
    for _, layer in groupby(tensors, key=lambda pair: re.sub(r"(\.\d+)\..*", r"\1", pair[0])):
        yield from revert_weight_conversion(model, dict(layer)).items()


def merged(
    model: Any, ranks: DataParallel, precisions: Precisions = FP32, stored: Named | None = None
) -> Named:
    """Yields the policy's weights for a model folder, with any adapter merged in.

    They are put together on the host, since an engine may fill the GPU. `stored` takes the place
    of the model's own tensors.
    """

    def whole(tensor: Tensor) -> Tensor:
        return ranks.on_host(local(tensor), tensor).to(precisions.policy)

    def tensors() -> Named:
        adapted = {
            f"{owner.replace('.base_layer', '')}.{lora.weight_name(layer)}": layer
            for owner, layer in lora.layers(model).items()
        }
        buffers = dict(model.named_buffers())
        for name, tensor in stored or nf4.restored(model):
            if name in buffers:  # No policy rounds these.
                yield name, tensor.cpu()
            elif ".lora_" not in name:
                name, tensor = name.replace(".base_layer", ""), whole(tensor)
                if layer := adapted.get(name):
                    parts = layer.lora_A, layer.lora_B
                    a, b = (whole(part["default"].weight).float() for part in parts)
                    left, right = experts.factors(layer, a, b) if tensor.ndim == 3 else (b, a)
                    change = left @ right * layer.scaling["default"]
                    tensor = tensor + (change.T if layer.fan_in_fan_out else change)
                yield name, round_stochastically(name, tensor, precisions.saved)

    return as_on_disk(model, tensors())


@torch.no_grad()
def change_precision(model: Any, before: str, now: str) -> None:
    """Rounds master weights from a run in another precision, so that the policy stays the same."""
    for name, parameter in trained(model).items():
        local(parameter).copy_(carried_over(name, local(parameter), before, now))


def trained(model: Any) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def state(
    model: Any, optimizer: Adam, ranks: DataParallel, reference: Mapping[str, Tensor]
) -> Named:
    """Yields weights and Adam's state on the host, as `weights/<name>` and `<kind>/<name>`."""
    for name, parameter in trained(model).items():
        yield f"weights/{name}", ranks.on_host(local(parameter), parameter)
        for kind, own in entries(optimizer.state[parameter]):
            yield f"{kind}/{name}", ranks.on_host(own, parameter)
        if name in reference:
            yield f"{REFERENCE}/{name}", ranks.on_host(local(reference[name]), reference[name])


def shapes(model: Any) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in trained(model).items()}


def as_arrays(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Any]:
    """Copies tensors to NumPy, in which RLlib hands out state, and which has no bf16."""
    copies = ((name, _gathered(one).to("cpu", torch.float32, copy=True)) for name, one in tensors)
    return {name: copy.numpy() for name, copy in copies}


@torch.no_grad()
def load_state(model: Any, optimizer: Adam, chunk: Chunk, reference: Mapping[str, Tensor]) -> None:
    """Loads weights and Adam's state from a chunk of this rank's own rows."""
    parameters = trained(model)
    for key, own in chunk.items():
        kind, _, name = key.partition("/")
        if kind == "weights":
            local(parameters[name]).copy_(own)
        elif kind != REFERENCE:
            optimizer.load(parameters[name], kind, own)
        elif reference:  # A run without a KL has no use for it.
            local(reference[name]).copy_(own)


def own_rows(model: Any, whole: Chunk) -> Chunk:
    """Cuts whole tensors down to this rank's rows."""
    parameters = trained(model)
    return Chunk((k, own_part(t, parameters[k.partition("/")[2]])) for k, t in whole.items())
