"""Chooses LoRA's layers, checks and loads an existing adapter, and gives the reference policy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from env_runners.models import experts
from env_runners.models.families import family
from env_runners.models.introspection import adapter_tensors, linear_layers, text_layers
from env_runners.models.loading import ModelSpec
from learner.settings.validation import Settings
from rewards.base.errors import InputError, suggestion

REFERENCE = "reference"
MERGE = "Merge it into its base model and start from that."

# Keys of an existing adapter's config. Any other that is set changes what it computes.
KEPT_KEYS = (
    *("r", "lora_alpha", "use_rslora", "target_modules", "target_parameters"),
    *("exclude_modules", "layers_to_transform", "layers_pattern"),
)
IGNORED_KEYS = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("init_lora_weights", "eva_config", "ensure_weight_tying"),
)
# Others, such as PiSSA and OLoRA, also change the base model each time that peft loads them.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
# What users call an expert's weights. vLLM adapts all of them or none.
EXPERT_TARGETS = ("experts", "gate_proj", *experts.PROJECTIONS)


def arguments(
    settings: Settings, skeleton: Any, existing: dict[str, Any] | None
) -> dict[str, Any] | None:
    """Returns LoraConfig's arguments, or None to train in full. `existing` is an adapter's."""
    transposed = any(isinstance(layer, Conv1D) for layer in skeleton.modules())
    common = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "fan_in_fan_out": transposed}
    if existing is not None:
        return common | _existing_arguments(settings, skeleton, existing)
    if not settings.lora_rank:
        if settings.lora_alpha or settings.lora_target_modules:
            raise InputError("lora_alpha and lora_target_modules need lora_rank. Set that too.")
        return None
    return common | {
        "r": settings.lora_rank,
        "lora_alpha": settings.lora_alpha or settings.lora_rank,
        **_targets(skeleton, settings.lora_target_modules),
    }


def _adaptable(skeleton: Any) -> list[str]:
    # Some routers are linear layers that also make the choice.
    inside = {m for block in experts.blocks(skeleton).values() for m in block.children()}
    return [
        name
        for name, layer in linear_layers(skeleton, nn.Linear | Conv1D).items()
        if not (layer in inside and hasattr(layer, "top_k"))
        and name.rpartition(".")[2] not in family(skeleton.config).no_lora
    ]


def _targets(skeleton: Any, wanted: list[str] | None) -> dict[str, list[str]]:
    names, fused = _adaptable(skeleton), list(experts.fused_weights(skeleton))
    aliases = EXPERT_TARGETS if fused else ()
    if wanted is not None and wanted != ["all-linear"]:
        chosen = []
        for target in wanted:
            matches = [name for name in names if f".{name}".endswith(f".{target}")]
            if not matches and target not in aliases:
                kinds = sorted({*(name.rpartition(".")[2] for name in names), *aliases})
                raise InputError(
                    f"lora_target_modules: {target!r} isn't one of the language model's linear "
                    f"layers, which are {', '.join(kinds)}.{suggestion(target, kinds)}"
                )
            chosen += matches
        names, fused = chosen, fused if set(wanted) & set(aliases) else []
    return {"target_modules": names} | ({"target_parameters": fused} if fused else {})


def left_out(model: Any) -> list[str]:
    """Lists the kinds of matrices in the language model's layers that have no adapter."""
    adapted = {id(getattr(x.get_base_layer(), weight_name(x))) for x in layers(model).values()}
    kinds = {
        re.sub(r"\.base_layer|\.weight$|\.\d+", "", name)
        for layer in text_layers(model)
        for name, weight in layer.named_parameters()
        if weight.ndim > 1 and id(weight) not in adapted and not re.search("lora_|conv|bias", name)
    }
    return sorted(kinds)


def weight_name(layer: Any) -> str:
    """Returns the name of the weight that a LoRA layer adapts."""
    return str(getattr(layer, "parameter_name", "weight"))


def _existing_arguments(
    settings: Settings, skeleton: Any, existing: dict[str, Any]
) -> dict[str, Any]:
    """Returns an existing adapter's arguments, if it is plain LoRA and agrees with the keys."""
    from peft import LoraConfig

    used = [
        f"{key}: {existing[key]}"
        for key, default in LoraConfig().to_dict().items()
        if key not in (*KEPT_KEYS, *IGNORED_KEYS) and existing.get(key) and existing[key] != default
    ]
    if (start := existing.get("init_lora_weights", True)) not in PLAIN_INITS:
        used.append(f"init_lora_weights: {start}")
    if used:
        raise InputError(
            f"model_id: the adapter uses {', '.join(used)}, and only plain LoRA can be trained "
            f"further. {MERGE}"
        )
    if not existing.get("lora_alpha", 1):
        raise InputError(
            "model_id: the adapter has lora_alpha: 0, which scales it and its gradient to nothing. "
            "Start from its base model, with lora_rank."
        )
    given = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_target_modules": "target_modules"}
    for key, name in given.items():
        ours, theirs = getattr(settings, key), existing[name]
        same = (
            _same_layers(skeleton, ours, theirs)
            if isinstance(ours, list)
            else ours in (None, theirs)
        )
        if not same:
            raise InputError(
                f"{key} is {ours}, but the adapter in model_id has {theirs!r:.300}. Remove it."
            )
    return {key: existing[key] for key in KEPT_KEYS if existing.get(key) is not None}


def _same_layers(skeleton: Any, ours: list[str], theirs: list[str] | str) -> bool:
    """Whether two sets of targets name the same layers, in full, by kind or by a pattern."""
    pattern = theirs if isinstance(theirs, str) else rf"(.*\.)?({'|'.join(map(re.escape, theirs))})"
    adapted = {name for name in _adaptable(skeleton) if re.fullmatch(pattern, name)}
    return set(ours) == set(theirs) or set(_targets(skeleton, ours)["target_modules"]) == adapted


def stored_adapter(spec: ModelSpec) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    return dict(load_peft_weights(spec.adapter_id, device="cpu", revision=spec.adapter_revision))


def attach(model: Any, spec: ModelSpec, with_reference: bool) -> None:
    """Adds the adapter, with fp32 weights, and perhaps a frozen one that starts out the same."""
    wrapper, names = spec.with_adapter(model), ["default"]
    if with_reference:
        wrapper.add_adapter(REFERENCE, wrapper.peft_config["default"])
        wrapper.set_adapter("default")
        names.append(REFERENCE)
    if spec.adapter_id is not None:
        stored = stored_adapter(spec)
        for name in names:
            for key, tensor in adapter_tensors(model, name).items():
                tensor.data.copy_(stored[key])


def in_reference(name: str) -> str:
    """Names the reference adapter's counterpart of a trained parameter."""
    return name.replace(".default.", f".{REFERENCE}.")


def check_fit(skeleton: Any, spec: ModelSpec) -> None:
    """Refuses an existing adapter that doesn't match `skeleton`'s LoRA layers, or can't learn."""
    ours, stored = adapter_tensors(skeleton), stored_adapter(spec)
    ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    unfit = [name for name, layer in layers(skeleton).items() if layer in ends]
    for number, block in experts.blocks(skeleton).items():
        adapted = {adapter.parameter_name for adapter in experts.adapters(block.experts)}
        unfit += [f"layer {number}'s experts"] if len(adapted) == 1 else []
    unfit += [
        name
        for name, layer in layers(skeleton).items()
        if getattr(layer, "parameter_name", "down_proj") not in experts.PROJECTIONS
    ]
    unfit += sorted(ours.keys() ^ stored.keys())
    unfit += [name for name in ours if name in stored and ours[name].shape != stored[name].shape]
    if unfit:
        raise InputError(
            f"the adapter doesn't fit the linear layers of {spec.model_id}, at {unfit[0]}. {MERGE}"
        )
    # Each factor's gradient is a product with the other.
    if not any(tensor.any() for tensor in stored.values()):
        raise InputError(
            "the adapter's weights are all 0, and so would its gradient be. Start from its base "
            "model, with lora_rank."
        )


def layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


@contextmanager
def as_reference(model: nn.Module) -> Iterator[None]:
    """Makes the model compute as the KL's reference does, with no second copy of it."""
    # peft's own switches also change requires_grad, which DDP and FSDP take to be fixed.
    for layer in layers(model).values():
        layer._active_adapter = [REFERENCE] if REFERENCE in layer.lora_A else []
    try:
        yield
    finally:
        for layer in layers(model).values():
            layer._active_adapter = ["default"]
