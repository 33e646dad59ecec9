"""Processed images as model inputs. It imports only torch and NumPy, for `learner.core`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

POSITIONS = "position_ids"


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """The processor's output for one image."""

    key: int  # a hash of its pixels
    inputs: dict[str, Any]  # all that the processor returns for it, by name
    tokens: int  # how many image tokens stand for it
    thumbnail: bytes = b""
    image: Any = field(default=None, repr=False)  # for vLLM, which processes images itself

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"image": None}


@dataclass(frozen=True)
class ImageInputs:
    """The images and per-token inputs of a sequence's first `length` ids. The rest is text."""

    length: int
    pictures: tuple[ProcessedImage, ...]
    starts: tuple[int, ...]  # where each picture's first token is
    columns: dict[str, np.ndarray]  # inputs with a value for each token: [..., length]
    compact: list[int]  # those ids, with one placeholder for each image

    def columns_for(self, length: int) -> dict[str, np.ndarray]:
        """Cut or extend the per-token inputs to `length` tokens."""
        columns = {}
        for name, values in self.columns.items():
            extra = max(0, length - self.length)
            tail = values.max() + 1 + np.arange(extra) if name == POSITIONS else np.zeros(extra)
            tail = np.broadcast_to(tail.astype(values.dtype), (*values.shape[:-1], extra))
            columns[name] = np.concatenate([values[..., :length], tail], axis=-1)
        return columns


def model_inputs(
    visuals: Sequence[ImageInputs | None], paths: Sequence[np.ndarray], shape: tuple[int, ...]
) -> dict[str, Any]:
    """Build a model's image arguments, for sequences at `paths` in flattened ids of `shape`."""
    pictures: dict[int, ProcessedImage] = {}  # by place, so that a shared one is given once
    columns: dict[str, np.ndarray] = {}
    for visual, path in zip(visuals, paths, strict=True):
        if visual is not None:
            pictures.update(zip(path[list(visual.starts)].tolist(), visual.pictures, strict=True))
            for name, values in visual.columns_for(len(path)).items():
                blank = np.zeros((*values.shape[:-1], np.prod(shape)), values.dtype)
                columns.setdefault(name, blank)[..., path] = values
    for visual, path in zip(visuals, paths, strict=True):
        if visual is None and POSITIONS in columns:
            columns[POSITIONS][..., path] = np.arange(len(path))
    inputs = {n: torch.from_numpy(v).reshape(*v.shape[:-1], *shape) for n, v in columns.items()}
    return inputs | merge_inputs([pictures[place] for place in sorted(pictures)])


def merge_inputs(pictures: Sequence[ProcessedImage]) -> dict[str, Any]:
    """Batch images as processors do: along the first axis, padded with zeros."""
    names = dict.fromkeys(name for picture in pictures for name in picture.inputs)
    return {name: _merge([p.inputs[name] for p in pictures if name in p.inputs]) for name in names}


def _merge(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, list | tuple):
        return [item for value in values for item in value]
    if len(values) == 1 or not isinstance(first, torch.Tensor) or not first.ndim:
        return first
    sizes = np.max([value.shape for value in values], axis=0)

    def padded(value: torch.Tensor) -> torch.Tensor:
        missing = (sizes - value.shape)[:0:-1].tolist()
        return torch.nn.functional.pad(value, [side for size in missing for side in (0, size)])

    return torch.cat([padded(value) for value in values])
