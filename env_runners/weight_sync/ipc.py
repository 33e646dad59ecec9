"""Moves chunks between processes on the same GPU, through vLLM's CUDA IPC transfer.

The receiver is vLLM's. Its sender isn't used: it takes either all tensors at once or none larger
than a fixed buffer, and sends to every GPU whether or not an engine is there to release them.
"""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from env_runners.weight_sync.chunks import Chunk

CHECKSUM_BLOCK = 4 << 20  # bytes at a time, each of which takes 16 more while it is summed

Layout = dict[str, tuple[torch.Size, torch.dtype]]


class Handle(NamedTuple):
    """Where a chunk lies in the sender's GPU memory. Exactly one process must open it, once.

    torch counts on that, and never frees the memory of a handle that nobody has opened.
    """

    gpu: str
    rebuild_args: tuple[Any, ...]
    layout: Layout
    checksums: dict[str, int] | None


def gpu_id(device: torch.device) -> str:
    """Name the physical GPU, whose index differs from process to process."""
    return str(torch.cuda.get_device_properties(device.index).uuid)


def _byte_sizes(layout: Layout) -> dict[str, int]:
    """Size the tensors in buffer order: wider types first, to be aligned with no padding."""
    ordered = sorted(layout.items(), key=lambda pair: -pair[1][1].itemsize)
    return {name: shape.numel() * dtype.itemsize for name, (shape, dtype) in ordered}


def export(chunk: Chunk, device: torch.device, with_checksums: bool) -> tuple[Tensor, Handle]:
    """Pack a chunk into a new buffer, which the caller keeps until the receiver has returned."""
    layout = {name: (tensor.shape, tensor.dtype) for name, tensor in chunk.items()}
    sizes = _byte_sizes(layout)
    buffer = torch.empty(sum(sizes.values()), dtype=torch.uint8, device=device)
    for name, part in zip(sizes, buffer.split(list(sizes.values())), strict=True):
        part.view(chunk[name].dtype).view(chunk[name].shape).copy_(chunk[name])
    torch.get_device_module(device).synchronize(device)
    sums = checksums(chunk) if with_checksums else None
    return buffer, Handle(gpu_id(device), reduce_tensor(buffer)[1], layout, sums)


def receive(handle: Handle, vllm_config: Any, device: torch.device) -> Chunk:
    """Copy a chunk out of the sender's buffer, and close the handle.

    They must be copies, since a reload holds a layer's tensors until its last one has come.
    """
    from vllm.config import WeightTransferConfig
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine

    received, sizes = Chunk(), _byte_sizes(handle.layout)
    shapes, dtypes = zip(*(handle.layout[name] for name in sizes), strict=True)
    # Given the model itself, vLLM would load the tensors and not say which parameters they fill.
    collector: Any = SimpleNamespace(load_weights=received.update)
    transfer = IPCWeightTransferEngine(
        WeightTransferConfig(backend="ipc"), vllm_config, device, collector
    )
    transfer.init_transfer_engine(transfer.parse_init_info({"packed": True}))
    try:
        transfer.update_weights(
            {
                "names": list(sizes),
                "dtype_names": [str(dtype).removeprefix("torch.") for dtype in dtypes],
                "shapes": [list(shape) for shape in shapes],
                "tensor_sizes": list(sizes.values()),
                "ipc_handles": {handle.gpu: handle.rebuild_args},
            }
        )
    finally:
        transfer.shutdown()
    return Chunk((name, received[name]) for name in handle.layout)


def checksums(chunk: Chunk) -> dict[str, int]:
    """Sum each tensor's bytes times their positions, exactly and on the tensor's own device."""
    sums = {}
    for name, tensor in chunk.items():
        data = tensor.contiguous().view(-1).view(torch.uint8)
        total = torch.zeros((), dtype=torch.int64, device=data.device)
        for start in range(0, len(data), CHECKSUM_BLOCK):
            block = data[start : start + CHECKSUM_BLOCK]
            positions = torch.arange(start + 1, start + 1 + len(block), device=data.device)
            total += positions.mul_(block).sum()
        sums[name] = total
    return {name: int(total) for name, total in sums.items()}


def corrupted(chunk: Chunk, handle: Handle) -> list[str]:
    """Name the tensors that differ from the sender's, if it gave checksums."""
    if handle.checksums is None:
        return []
    return [name for name, own in checksums(chunk).items() if own != handle.checksums[name]]


def by_slot(
    handles: Iterable[Handle | None], gpus: Mapping[int, list[str]]
) -> dict[int, dict[str, Handle]]:
    """Give each runner the handles on its own `gpus`."""
    by_gpu = {handle.gpu: handle for handle in handles if handle}
    return {slot: {gpu: by_gpu[gpu] for gpu in own} for slot, own in gpus.items()}
