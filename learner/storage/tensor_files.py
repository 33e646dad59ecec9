"""A checkpoint's files: some rows of some tensors each, as torch.distributed.checkpoint has them.

Its safetensors writer makes them, and its reader opens them from a local disk. That reader knows
neither pyarrow's file systems nor checksums, so Cohort reads them here.
"""

import hashlib
import io
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from env_runners.weight_sync.chunks import Chunk
from learner.core.parallel.data_parallel import WHOLE, Part, rows_of
from learner.records import Shapes
from learner.storage.folder import Folder
from rewards.base.errors import InputError


class CorruptCheckpoint(InputError):
    """A checkpoint isn't as it was written."""


class TensorFile(NamedTuple):
    name: str
    sha256: str | None = None  # Format 1 has none.
    part: Part = WHOLE


class _Capture(io.BytesIO):
    """Keeps what it is given without copying it."""

    def write(self, data: Any) -> int:
        self.data = data
        return len(data)


def _shape(shapes: Shapes, key: str) -> list[int]:
    return shapes[key.partition("/")[2]]


def write(folder: Folder, name: str, chunk: Chunk, shapes: Shapes, part: Part) -> TensorFile:
    """With no collective, unlike `dcp.save`, so that a rank can write each file when it likes."""
    from torch.distributed import checkpoint as dcp  # Takes a second to import.
    from torch.distributed.checkpoint import metadata, planner

    def item(key: str, own: Tensor) -> Any:
        shape = torch.Size(_shape(shapes, key) if own.ndim else ())
        offsets = torch.Size(rows_of(n, WHOLE if i else part).start for i, n in enumerate(shape))
        piece = metadata.ChunkStorageMetadata(offsets, own.shape)
        data = planner.TensorWriteData(piece, metadata.TensorProperties(own.dtype), shape)
        index = metadata.MetadataIndex(key, offsets)
        return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)

    stream = _Capture()
    writer: Any = dcp.HuggingFaceStorageWriter("", save_distributed=True)
    writer.sync_files, writer.per_thread_copy_ahead = False, 0  # The second keeps it off the GPU.
    writer.fs = SimpleNamespace(
        concat_path=posixpath.join, create_stream=lambda *_: nullcontext(stream)
    )
    items = [item(key, own) for key, own in chunk.items()]
    source = SimpleNamespace(resolve_data=lambda item: chunk[item.index.fqn].contiguous())
    writer.write_data(dcp.SavePlan(items, storage_data={}), source).wait()
    folder.write(name, stream.data)
    return TensorFile(name, hashlib.sha256(stream.data).hexdigest(), part)


def load(folder: Folder, file: TensorFile) -> dict[str, Tensor]:
    try:
        data = folder.read(file.name)
        if file.sha256 in (None, hashlib.sha256(data).hexdigest()):
            return safetensors.torch.load(data)
        reason = "its checksum has changed"
    except FileNotFoundError:
        reason = "it is missing"
    except SafetensorError as error:
        reason = str(error)
    raise CorruptCheckpoint(f"The checkpoint {folder} is damaged, at {file.name}: {reason}.")


def _common(length: int, first: Part, second: Part) -> range:
    one, other = rows_of(length, first), rows_of(length, second)
    return range(max(one.start, other.start), min(one.stop, other.stop))


def read(
    folder: Folder, files: Iterable[TensorFile], shapes: Shapes, part: Part
) -> Iterator[Chunk]:
    """`part` of each tensor, once all of it is there. Files with none of it are left unread."""
    lengths = {shape[0] for shape in shapes.values() if shape}
    begun: dict[str, tuple[Tensor, int]] = {}  # and how many rows it lacks
    for file in files:
        if not any(_common(length, part, file.part) for length in lengths):
            continue
        done = Chunk()
        for key, theirs in load(folder, file).items():
            if not theirs.ndim:
                done[key] = theirs
            elif rows := _common(length := _shape(shapes, key)[0], part, file.part):
                ours = rows_of(length, part)
                piece = theirs[rows.start - rows_of(length, file.part).start :][: len(rows)]
                if rows == ours:
                    done[key] = piece
                    continue
                if key not in begun:
                    begun[key] = piece.new_empty(len(ours), *piece.shape[1:]), len(ours)
                own, lacking = begun.pop(key)
                own[rows.start - ours.start :][: len(rows)] = piece
                if lacking > len(rows):
                    begun[key] = own, lacking - len(rows)
                else:
                    done[key] = own
        yield done
    for key in begun:
        raise CorruptCheckpoint(
            f"The checkpoint {folder} is damaged: no file has the rest of {key}."
        )
