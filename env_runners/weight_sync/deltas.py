"""Sends only the values that have changed. Sender and receivers each keep the last weights."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from env_runners.weight_sync.chunks import Chunk

OFFSET_BITS = 16
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorDelta(NamedTuple):
    """A tensor's changed values. A position is a block of 65,536 values, and an offset in it."""

    counts: np.ndarray  # in each block
    offsets: np.ndarray
    bits: np.ndarray

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


class Patch(NamedTuple):
    """Brings some tensors up to date. Each is in either `whole` or `changes`."""

    checksums: dict[str, int]  # of the results, in the order to load them
    whole: Chunk
    changes: dict[str, TensorDelta]

    @classmethod
    def empty(cls) -> "Patch":
        return cls({}, Chunk(), {})

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for part in (self.whole, self.changes) for one in part.values())


def _bits(tensor: Tensor) -> Tensor:
    """Views values as integers, which tell 0 from -0, and find a NaN equal to itself."""
    return tensor.view(-1).view(INTEGERS[tensor.element_size()])


def _checksum(tensor: Tensor) -> int:
    import xxhash

    return xxhash.xxh3_64_intdigest(_bits(tensor).numpy().data)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


class HeldWeights:
    """The weights of the last sync, in host memory."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self.edits = 0  # how often a tensor has changed

    def advance(self, chunk: Chunk, patch: Patch) -> None:
        """Takes new tensors, and adds the way to them from the held ones to `patch`."""
        for name, tensor in chunk.items():
            changes, tensor = None, tensor.cpu().contiguous()
            if (held := self._tensors.get(name)) is not None:
                changes = _changes(_bits(held), _bits(tensor))
            if changes is None:
                self._tensors[name] = patch.whole[name] = _copy(tensor)
            else:
                self._change(name, changes)
                patch.changes[name] = changes
            self.edits += changes is None or len(changes.bits) > 0
            patch.checksums[name] = _checksum(tensor)

    def _change(self, name: str, changes: TensorDelta) -> None:
        blocks = np.repeat(np.arange(len(changes.counts)) << OFFSET_BITS, changes.counts)
        _bits(self._tensors[name]).numpy()[blocks + changes.offsets] = changes.bits

    def apply(self, patch: Patch) -> Chunk:
        """Returns the patch's tensors, once they are known to have the sender's bits."""
        for name, checksum in patch.checksums.items():
            if name in patch.whole:
                self._tensors[name] = _copy(patch.whole[name])
            elif name in self._tensors:
                self._change(name, patch.changes[name])
            if name not in self._tensors or _checksum(self._tensors[name]) != checksum:
                raise RuntimeError(f"After a sync, {name} doesn't have the learner's checksum.")
        return Chunk((name, self._tensors[name]) for name in patch.checksums)


def _changes(old: Tensor, new: Tensor) -> TensorDelta | None:
    """Returns None if the whole tensor would be no larger."""
    differs, blocks = (old != new).numpy(), (len(new) >> OFFSET_BITS) + 1
    count = np.count_nonzero(differs)
    if count and count * (2 + new.element_size()) + 4 * blocks >= new.nbytes:
        return None
    positions = np.flatnonzero(differs)
    counts = np.bincount(positions >> OFFSET_BITS).astype(np.int32)
    return TensorDelta(counts, positions.astype(np.uint16), new.numpy()[positions])
