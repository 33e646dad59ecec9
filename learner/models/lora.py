"""LoRA: which layers get it, where it starts from, and its reference policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from env_runners.weights.anatomy import adapter_tensors
from env_runners.weights.models import ModelSpec
from learner.settings.validation import Settings
from rewards.errors import InputError, suggestion

REFERENCE = "reference"

# What an existing adapter mustn't use, since the engines would not.
UNSUPPORTED = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"),
)
CARRIED = (
    *("r", "lora_alpha", "use_rslora", "target_modules"),
    *("exclude_modules", "layers_to_transform", "layers_pattern"),
)


def arguments(
    settings: Settings, skeleton: Any, existing: dict[str, Any] | None
) -> dict[str, Any] | None:
    """For peft's LoraConfig, or None for full fine-tuning. `existing` is an adapter's config."""
    transposed = any(isinstance(layer, Conv1D) for layer in skeleton.modules())
    common = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "fan_in_fan_out": transposed}
    if existing is not None:
        return common | _continue(settings, existing)
    if not settings.lora_rank:
        if settings.lora_alpha or settings.lora_target_modules:
            raise InputError("lora_alpha and lora_target_modules need lora_rank. Set that too.")
        return None
    return common | {
        "r": settings.lora_rank,
        "lora_alpha": settings.lora_alpha or settings.lora_rank,
        "target_modules": _targets(skeleton, settings.lora_target_modules),
    }


def _targets(skeleton: Any, wanted: list[str] | None) -> list[str]:
    inner = set(skeleton.get_decoder().modules()) - {skeleton.get_output_embeddings()}
    names = [
        name
        for name, layer in skeleton.named_modules()
        if layer in inner and isinstance(layer, nn.Linear | Conv1D)
    ]
    if wanted is None or wanted == ["all-linear"]:
        return names
    chosen = []
    for target in wanted:
        if not (matches := [name for name in names if f".{name}".endswith(f".{target}")]):
            kinds = sorted({name.rpartition(".")[2] for name in names})
            raise InputError(
                f"lora_target_modules: {target!r} isn't one of the language model's linear layers, "
                f"which are {', '.join(kinds)}.{suggestion(target, kinds)}"
            )
        chosen += matches
    return chosen


def _continue(settings: Settings, existing: dict[str, Any]) -> dict[str, Any]:
    used = [key for key in UNSUPPORTED if existing.get(key)]
    used += ["bias"] if existing.get("bias", "none") != "none" else []
    used += [existing["peft_type"]] if existing["peft_type"] != "LORA" else []
    if used:
        raise InputError(
            f"model_id: the adapter uses {', '.join(used)}, and only plain LoRA can be trained "
            "further. Merge it into its base model and start from that."
        )
    given = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_target_modules": "target_modules"}
    for key, name in given.items():
        ours, theirs = getattr(settings, key), existing[name]
        same = set(ours) == set(theirs) if isinstance(ours, list) else ours in (None, theirs)
        if not same:
            raise InputError(
                f"{key} is {ours}, but the adapter in model_id has {theirs}. Remove it."
            )
    return {key: existing[key] for key in CARRIED if existing.get(key) is not None}


def stored_adapter(adapter_id: str) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    return dict(load_peft_weights(adapter_id, device="cpu"))


def attach(model: Any, spec: ModelSpec, with_reference: bool) -> None:
    """Adds the adapter, with fp32 weights. An existing one is also kept, frozen, as reference."""
    wrapper = spec.with_adapter(model)
    if spec.adapter_id is None:
        return
    stored, names = stored_adapter(spec.adapter_id), ["default"]
    if with_reference:
        wrapper.add_adapter(REFERENCE, wrapper.peft_config["default"])
        wrapper.set_adapter("default")
        names.append(REFERENCE)
    for name in names:
        tensors = adapter_tensors(model, name)
        if odd := sorted(tensors.keys() ^ stored.keys()):
            raise InputError(
                f"model_id: the adapter doesn't fit the linear layers of {spec.model_id}, at "
                f"{odd[0]}. Merge it into its base model and start from that."
            )
        for key, tensor in tensors.items():
            tensor.data.copy_(stored[key])


def layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


@contextmanager
def as_reference(model: nn.Module) -> Iterator[None]:
    """The model as it was before training, with no second copy of it."""
    # peft's own switches also change requires_grad, which DDP and FSDP take to be fixed.
    for layer in layers(model).values():
        layer._active_adapter = [REFERENCE] if REFERENCE in layer.lora_A else []
    try:
        yield
    finally:
        for layer in layers(model).values():
            layer._active_adapter = ["default"]
