"""The parameters of a vision tower and its projector, which only some micro-batches use."""

from typing import Any

import torch
from torch import Tensor, nn

Slots = list[tuple[nn.Module, str]]  # by module and name, since FSDP swaps the parameters


def parameter_slots(model: Any) -> Slots:
    language = {*model.get_decoder().modules(), model.get_output_embeddings()}
    others = (module for module in model.modules() if module not in language)
    return [(m, name) for m in others for name, _ in m.named_parameters(recurse=False)]


def with_zero_gradients(output: Tensor, slots: Slots) -> Tensor:
    """Makes `output` depend on the parameters, so that ranks without images have gradients too."""
    parameters = (getattr(module, name) for module, name in slots)
    touched = [p.flatten()[0] for p in parameters if p.requires_grad and output.requires_grad]
    return output + 0.0 * torch.stack(touched).sum() if touched else output
