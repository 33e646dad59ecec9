"""Checkpoints: safetensors files, and a manifest that is written last and makes them count.

Tensors are stored whole and pass through the driver a chunk at a time. So any number of learners
can read them, and no learner needs to reach the storage.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from env_runners.weights.chunks import Chunk
from learner.records import Progress, Snapshot
from learner.settings.config_files import FORMAT_VERSION, check_version
from learner.storage.folder import Folder
from rewards.errors import InputError

MANIFEST = "checkpoint.json"
TENSORS = re.compile("tensors-[0-9a-f]{12}")  # the folder of one save
SHARED = "checkpoint_dir: {} holds the checkpoints of the run in {}. Give each run its own."


@dataclass(frozen=True)
class Checkpoint(Snapshot):
    settings: dict[str, Any]
    dataset_fingerprint: str

    @classmethod
    def open(cls, folder: Folder) -> "Checkpoint":
        if not folder.has(MANIFEST):
            raise InputError(f"{folder} isn't a finished checkpoint: it has no {MANIFEST}.")
        try:
            fields = json.loads(folder.read(MANIFEST))
            check_version(fields.pop("format_version"), folder)
            fields["progress"] = Progress(**fields["progress"])
            return cls(str(folder), chunks=partial(_read, folder, fields.pop("files")), **fields)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{folder / MANIFEST} is damaged: {error}") from None


def _read(folder: Folder, files: list[str]) -> Iterator[Chunk]:
    for name in files:
        try:
            yield Chunk(safetensors.torch.load(folder.read(name)))
        except (FileNotFoundError, SafetensorError) as error:
            raise InputError(
                f"The checkpoint {folder} is damaged, at {name}: {error}. Remove it to go on from "
                "an earlier one."
            ) from None


def serialise(chunk: Chunk) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in chunk.items()}
    return safetensors.torch.save(tensors, {"format": "pt"})


def save(folder: Folder, chunks: Iterable[Chunk], progress: Progress, **identity: Any) -> None:
    """An earlier checkpoint in the same folder stays whole until this one is."""
    own, files = f"tensors-{uuid.uuid4().hex[:12]}", []
    manifest = {"format_version": FORMAT_VERSION, "progress": progress.as_stored(), **identity}
    try:
        for index, chunk in enumerate(chunks):
            (folder / own).write(f"{index:05}.safetensors", serialise(chunk))
            files.append(f"{own}/{index:05}.safetensors")
        folder.write(MANIFEST, json.dumps(manifest | {"files": files}).encode())
    except Exception:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            folder.delete(own)
        raise
    for name in set(filter(TENSORS.fullmatch, folder.names())) - {own}:
        folder.delete(name)


class Series:
    """A run's checkpoints, in folders named by iteration. Others' files may lie beside them."""

    def __init__(self, folder: Folder, output_dir: str | None) -> None:
        self.folder, self._output_dir = folder, output_dir
        self._own = set(self._finished())  # The run resumes from these, or is refused.

    def at(self, iteration: int) -> Folder:
        return self.folder / f"{iteration:06}"

    def _numbers(self) -> list[int]:
        names = (name for name in self.folder.names(folders_only=True) if name.isdecimal())
        return sorted(int(name) for name in names if name == f"{int(name):06}")

    def _finished(self) -> list[int]:
        return [number for number in self._numbers() if self.at(number).has(MANIFEST)]

    def latest(self) -> Checkpoint | None:
        finished = self._finished()
        return Checkpoint.open(self.at(finished[-1])) if finished else None

    def refuse_strangers(self) -> None:
        """An object store has no locks, so a second run shows only by what it writes."""
        for number in set(self._finished()) - self._own:
            other = Checkpoint.open(self.at(number)).settings["output_dir"]
            if other != self._output_dir:
                raise InputError(SHARED.format(self.folder, other))
            self._own.add(number)

    def prune(self, keep: int | None, newest: int) -> None:
        """Also removes what broken saves left, and later ones from a course that was given up."""
        kept = [number for number in self._finished() if number <= newest][-(keep or 0) :]
        for number in set(self._numbers()) - set(kept):
            folder, manifests = self.at(number), (MANIFEST, f".{MANIFEST}.partial")
            ours = [name for name in folder.names() if name in manifests or TENSORS.fullmatch(name)]
            for name in ours:  # The manifest comes first, so that what is left never looks whole.
                folder.delete(name)
            if (ours or number < newest) and not folder.names():
                self.folder.delete(f"{number:06}")
            self._own.discard(number)
