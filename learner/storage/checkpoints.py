"""Checkpoints: safetensors files, and a manifest that is written last and makes them count.

Tensors are stored whole and pass through the driver a chunk at a time. So any number of learners
can read them, and no learner needs to reach the storage.
"""

import contextlib
import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from env_runners.weights.chunks import Chunk
from learner.settings.config_files import FORMAT_VERSION, check_version
from learner.storage.folder import Folder
from rewards.errors import InputError

MANIFEST = "checkpoint.json"
TENSORS = "tensors-"


@dataclass(frozen=True)
class Progress:
    """Where a run stands. Seeds and the learning rate follow from this and the settings."""

    iteration: int = 0  # how many are finished, which is also the weights' version
    cursor: int = 0  # the first task that hasn't been trained on
    num_tokens: int = 0


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    progress: Progress
    settings: dict[str, Any]
    dataset_fingerprint: str
    shapes: dict[str, list[int]]
    files: list[str]

    @classmethod
    def open(cls, folder: Folder) -> "Checkpoint":
        if not folder.has(MANIFEST):
            raise InputError(f"{folder} isn't a finished checkpoint: it has no {MANIFEST}.")
        try:
            fields = json.loads(folder.read(MANIFEST))
            check_version(fields.pop("format_version"), folder)
            return cls(folder, **fields | {"progress": Progress(**fields["progress"])})
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{folder / MANIFEST} is damaged: {error}") from None

    def check_shapes(self, ours: dict[str, list[int]]) -> None:
        theirs = self.shapes
        if odd := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise InputError(
                f"The checkpoint {self.folder} is of another model: {odd[0]} is "
                f"{theirs.get(odd[0], 'absent')} there and {ours.get(odd[0], 'absent')} here. Use "
                f"its model_id ({self.settings['model_id']}) and its LoRA keys."
            )

    def chunks(self) -> Iterator[Chunk]:
        for name in self.files:
            try:
                yield Chunk(safetensors.torch.load(self.folder.read(name)))
            except (FileNotFoundError, SafetensorError) as error:
                raise InputError(
                    f"The checkpoint {self.folder} is damaged, at {name}: {error}. Remove it to go "
                    "on from an earlier one."
                ) from None


def serialise(chunk: Chunk) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in chunk.items()}
    return safetensors.torch.save(tensors, {"format": "pt"})


def save(
    folder: Folder,
    chunks: Iterable[Chunk],
    progress: Progress,
    settings: dict[str, Any],
    dataset_fingerprint: str,
    shapes: dict[str, list[int]],
) -> None:
    """An earlier checkpoint in the same folder stays whole until this one is."""
    own, files = f"{TENSORS}{uuid.uuid4().hex[:12]}", []
    manifest = {
        "format_version": FORMAT_VERSION,
        "progress": asdict(progress),
        "settings": settings,
        "dataset_fingerprint": dataset_fingerprint,
        "shapes": shapes,
    }
    try:
        for index, chunk in enumerate(chunks):
            (folder / own).write(f"{index:05}.safetensors", serialise(chunk))
            files.append(f"{own}/{index:05}.safetensors")
        folder.write(MANIFEST, json.dumps(manifest | {"files": files}).encode())
    except Exception:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            folder.delete(own)
        raise
    for name in folder.names():
        if name.startswith(TENSORS) and name != own:
            folder.delete(name)


class Series:
    """A run's checkpoints, in folders named by iteration."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def at(self, iteration: int) -> Folder:
        return self.folder / f"{iteration:06}"

    def iterations(self) -> list[int]:
        numbers = [int(name) for name in self.folder.names() if name.isdecimal()]
        return sorted(number for number in numbers if self.at(number).has(MANIFEST))

    def latest(self) -> Checkpoint | None:
        iterations = self.iterations()
        return Checkpoint.open(self.at(iterations[-1])) if iterations else None

    def prune(self, keep: int | None, newest: int) -> None:
        """Also removes what broken saves left, and later ones from a course that was given up."""
        kept = [number for number in self.iterations() if number <= newest][-(keep or 0) :]
        for name in self.folder.names():
            if name.isdecimal() and int(name) not in kept:
                (self.folder / name).delete(MANIFEST)
                self.folder.delete(name)
