"""Writes and reads a checkpoint's safetensors files, each with some rows of some tensors.

Their metadata is torch.distributed.checkpoint's, whose HuggingFaceStorageReader opens them from a
local disk. Its reader and writer know neither pyarrow's file systems nor checksums.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from env_runners.weight_sync.chunks import Chunk
from learner.core.parallel.data_parallel import WHOLE, Part, rows_of
from learner.records import Shapes
from learner.storage.folder import Folder
from rewards.base.errors import InputError

T = TypeVar("T")


class CorruptCheckpoint(InputError):
    """A checkpoint isn't as it was written."""


class TensorFile(NamedTuple):
    name: str
    sha256: str | None  # None if it is unknown
    part: Part


def _shape(shapes: Shapes, key: str) -> list[int]:
    return shapes[key.partition("/")[2]]


def write(folder: Folder, name: str, chunk: Chunk, shapes: Shapes, part: Part) -> TensorFile:
    """Writes one rank's rows of some tensors, with no collective and so at any time."""

    def offsets(key: str, tensor: Tensor) -> list[int]:
        if not tensor.ndim:
            return []
        return [rows_of(_shape(shapes, key)[0], part).start] + [0] * (tensor.ndim - 1)

    sharding = {key: {"saved_offsets": offsets(key, tensor)} for key, tensor in chunk.items()}
    metadata = {"DCP_SHARDING_INFO": json.dumps(sharding), "DCP_VERSION": "1.0", "format": "pt"}
    data = safetensors.torch.save({key: t.contiguous() for key, t in chunk.items()}, metadata)
    folder.write(name, data)
    return TensorFile(name, hashlib.sha256(data).hexdigest(), part)


def verified(folder: Folder, name: str, sha256: str | None, parse: Callable[[bytes], T]) -> T:
    """Parses one of a checkpoint's files, or raises CorruptCheckpoint."""
    try:
        data = folder.read(name)
        if sha256 in (None, hashlib.sha256(data).hexdigest()):
            return parse(data)
        reason = "its checksum has changed"
    except FileNotFoundError:
        reason = "it is missing"
    except SafetensorError as error:
        reason = str(error)
    raise CorruptCheckpoint(f"The checkpoint {folder} is damaged, at {name}: {reason}.")


def load(folder: Folder, file: TensorFile) -> dict[str, Tensor]:
    return verified(folder, file.name, file.sha256, safetensors.torch.load)


def _shared_rows(length: int, first: Part, second: Part) -> range:
    one, other = rows_of(length, first), rows_of(length, second)
    return range(max(one.start, other.start), min(one.stop, other.stop))


def read(
    folder: Folder, files: Iterable[TensorFile], shapes: Shapes, part: Part = WHOLE
) -> Iterator[Chunk]:
    """Yields `part` of each tensor once all its rows are read. Skips files with none of them."""
    lengths = {shape[0] for shape in shapes.values() if shape}
    incomplete: dict[str, tuple[Tensor, int]] = {}  # each with the number of rows that it lacks
    for file in files:
        if not any(_shared_rows(length, part, file.part) for length in lengths):
            continue
        done = Chunk()
        for key, theirs in load(folder, file).items():
            if not theirs.ndim:
                done[key] = theirs
            elif rows := _shared_rows(length := _shape(shapes, key)[0], part, file.part):
                ours = rows_of(length, part)
                piece = theirs[rows.start - rows_of(length, file.part).start :][: len(rows)]
                if rows == ours:
                    done[key] = piece
                    continue
                if key not in incomplete:
                    incomplete[key] = piece.new_empty(len(ours), *piece.shape[1:]), len(ours)
                own, lacking = incomplete.pop(key)
                own[rows.start - ours.start :][: len(rows)] = piece
                if lacking > len(rows):
                    incomplete[key] = own, lacking - len(rows)
                else:
                    done[key] = own
        yield done
    for key in incomplete:
        raise CorruptCheckpoint(
            f"The checkpoint {folder} is damaged: no file has the rest of {key}."
        )
