"""Replaces a vLLM model's weights a chunk at a time. These run in each of vLLM's workers."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from env_runners.models.families import family
from env_runners.weight_sync import ipc, nccl
from env_runners.weight_sync.chunks import Chunk
from env_runners.weight_sync.pinned_copies import sent_to

# Logged in every run, about vectors sent in fp32 and layers with no weights of their own.
# `finish` finds what is really missing. The first two are about prompts given as ids.
FALSE_ALARMS = {
    "vllm.v1.engine.input_processor": "Passing raw prompts",
    "vllm.renderers.base": "Using None for EOS",
    "vllm.model_executor.models.utils": "Attempted to load weight %s with dtype",
    "vllm.model_executor.model_loader.reload.layerwise": "%s: Failed to load weights",
}


def _is_real_warning(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(FALSE_ALARMS[record.name])


for _name in FALSE_ALARMS:
    logging.getLogger(_name).addFilter(_is_real_warning)


def count_quantised(worker: Any) -> int:
    return sum(2 * p.numel() for p in worker.get_model().parameters() if p.dtype == torch.uint8)


def unapplied(worker: Any, adapter_id: int) -> list[str]:
    """List the layers of an adapter that vLLM would silently skip."""
    manager = worker.model_runner.lora_manager._adapter_manager
    return sorted(manager.get_adapter(adapter_id).loras.keys() - manager.modules.keys())


@torch.no_grad()
def merge_bypassed(worker: Any, adapter_id: int) -> None:
    """Merge an adapter into the weight of any layer that is called without its LoRA wrapper.

    That is the gate of Qwen's shared expert, which has a second name that vLLM doesn't wrap.
    """
    manager = worker.model_runner.lora_manager._adapter_manager
    adapters, wrappers = manager.get_adapter(adapter_id).loras, set(manager.modules.values())
    bare = {c for m in worker.get_model().modules() if m not in wrappers for c in m.children()}
    for name, wrapper in manager.modules.items():
        if name in adapters and wrapper.base_layer in bare:
            weight, adapter = wrapper.base_layer.weight, adapters.pop(name)
            if (base := vars(wrapper).get("cohort_base")) is None:
                base = vars(wrapper)["cohort_base"] = weight.clone()
            change = adapter.lora_b.float() @ adapter.lora_a.float() * adapter.scaling
            weight.copy_(base + change.to(weight.device))
            wrapper.reset_lora(manager.lora_index_to_id.index(adapter_id))


def begin(worker: Any) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import initialize_layerwise_reload, layerwise

    if getattr(worker, "cohort_awaited", None) is not None:
        finish(worker)  # An update that broke off would otherwise count towards this one.
    model = worker.get_model()
    worker.cohort_awaited = {name for name, _ in model.named_parameters()}
    with set_current_vllm_config(worker.vllm_config):
        initialize_layerwise_reload(model)
    # Sinks are copied straight to their parameter, so that must be the real one.
    for layer in (layer for layer in model.modules() if "sinks" in layer._parameters):
        layerwise._place_kernel_tensors(layer, info := layerwise.get_layerwise_info(layer))
        info.reset()


def join(worker: Any, group: nccl.Rendezvous, first_rank: int) -> None:
    worker.cohort_receiver = nccl.connect(group, first_rank + worker.rank, worker.device)


def receive(worker: Any, announcement: nccl.Announcement) -> Chunk:
    return announcement.receive(worker.cohort_receiver, worker.device)


@torch.no_grad()
def load(worker: Any, chunk: Chunk | nccl.Announcement) -> None:
    from vllm.config import set_current_vllm_config

    if isinstance(chunk, nccl.Announcement):
        chunk = receive(worker, chunk)
    # The GPU takes each tensor while the host stages the next, and then the next chunk.
    tensors: Iterable[tuple[str, Tensor]] = (
        (name, sent_to(tensor, worker.device)) for name, tensor in chunk.items()
    )
    if family(worker.model_config.hf_config).reloads_experts_singly:
        tensors = _experts_singly(tensors)
    with set_current_vllm_config(worker.vllm_config):
        worker.cohort_awaited -= worker.get_model().load_weights(tensors)


def gpu_id(worker: Any) -> str:
    return ipc.gpu_id(worker.device)


def try_handle(worker: Any, handles: dict[str, ipc.Handle]) -> str | None:
    """Open a trial chunk without loading it. Return the error, if any."""
    handle = handles[gpu_id(worker)]
    try:
        chunk = ipc.receive(handle, worker.vllm_config, worker.device)
    except RuntimeError as error:
        return str(error)
    return "a trial tensor arrived changed" if ipc.corrupted(chunk, handle) else None


def load_handle(worker: Any, handles: dict[str, ipc.Handle]) -> list[str]:
    """Load the chunk on this worker's GPU, or else list its corrupted tensors."""
    handle = handles[gpu_id(worker)]
    chunk = ipc.receive(handle, worker.vllm_config, worker.device)
    if not (corrupted := ipc.corrupted(chunk, handle)):
        load(worker, chunk)
    return corrupted


def _experts_singly(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        before, found, after = name.partition(".experts.")
        if found:
            yield from ((f"{before}{found}{n}.{after}", one) for n, one in enumerate(tensor))
        else:
            yield name, tensor


@torch.no_grad()
def finish(worker: Any) -> set[str]:
    """Finish a reload, and return the missing weights, which vLLM itself only warns about."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, layerwise

    model = worker.get_model()
    # A fused layer counts as loaded once any one of its parts is. So does one whose weights were
    # copied to the placeholder that a reload puts in their place, and are lost.
    incomplete = set()
    for name, layer in model.named_modules():
        info = layerwise.get_layerwise_info(layer)
        partly = isinstance(layer, LinearBase) and info.load_numel
        if partly or (hasattr(layer, "w13_weight") and info.can_load() and not info.load_numel):
            incomplete.add(name)
    with set_current_vllm_config(worker.vllm_config):
        finalize_layerwise_reload(model, worker.model_config)
        # On CPUs a reload skips packing two kinds of weights: a tied head's, and experts'.
        for layer in model.modules() if worker.device.type == "cpu" else ():
            method = getattr(layer, "quant_method", None)
            if isinstance(layer, VocabParallelEmbedding):
                layer.quant_method.process_weights_after_loading(layer)
            elif hasattr(layer, "w13_weight") and (kernel := getattr(method, "moe_kernel", None)):
                kernel.fused_experts.process_weights_after_loading(layer)
    missing, worker.cohort_awaited = worker.cohort_awaited | incomplete, None
    return set(missing)
