"""Groups named tensors into chunks of bounded size, for the object store."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

CHUNK_BYTES = 256 << 20


class Chunk(dict[str, torch.Tensor]):
    """Named tensors that pickle as NumPy bytes, which Ray maps into a reader without a copy."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, ({name: _flatten(tensor) for name, tensor in self.items()},)


_Flat = tuple[np.ndarray, torch.dtype, torch.Size]


def _flatten(tensor: torch.Tensor) -> _Flat:
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape


def _rebuild(flat: dict[str, _Flat]) -> Chunk:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return Chunk(
            (name, torch.from_numpy(data).view(dtype).view(shape))
            for name, (data, dtype, shape) in flat.items()
        )


def chunked(
    tensors: Iterable[tuple[str, torch.Tensor]], limit: int = CHUNK_BYTES
) -> Iterator[Chunk]:
    """Group tensors into chunks of up to `limit` bytes. A larger tensor gets its own chunk."""
    chunk, size = Chunk(), 0
    for name, tensor in tensors:
        if chunk and size + tensor.nbytes > limit:
            yield chunk
            chunk, size = Chunk(), 0
        chunk[name] = tensor
        size += tensor.nbytes
    if chunk:
        yield chunk
