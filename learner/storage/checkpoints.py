"""Checkpoints: tensor files, and a manifest that is written last and makes them count."""

import contextlib
import json
import logging
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from env_runners.weight_sync.chunks import Chunk
from learner.core.parallel.data_parallel import WHOLE, Part
from learner.models.identity import differ
from learner.records import Progress, Snapshot
from learner.settings.config_files import FORMAT_VERSION, check_version, migrated
from learner.storage import tensor_files
from learner.storage.folder import Folder
from learner.storage.migration import old_precision
from learner.storage.tensor_files import CorruptCheckpoint, TensorFile
from rewards.base.errors import InputError

logger = logging.getLogger("cohort")

MANIFEST = "checkpoint.json"
TENSORS = re.compile("tensors-[0-9a-f]{12}")  # the folder of one save
SHARED = "checkpoint_dir: {} holds the checkpoints of the run in {}. Give each run its own."


@dataclass(frozen=True)
class Checkpoint(Snapshot):
    folder: Folder
    files: list[TensorFile]
    settings: dict[str, Any]
    dataset_fingerprint: str
    # Format 1 has none of these.
    commits: dict[str, str] = field(default_factory=dict)
    base: str = ""
    unwritten_metrics: list[dict[str, Any]] = field(default_factory=list)
    # Formats 1 and 2 have none of these.
    precision: str | None = None  # that its policy computed in
    contents: dict[str, Any] = field(default_factory=dict)  # of files that fixed keys name
    measures: dict[str, Any] = field(default_factory=dict)  # what its scores depend on
    eos_token_ids: list[int] = field(default_factory=list)
    untrained_rows: dict[str, list[int]] = field(default_factory=dict)  # held-out ones, by part
    evaluation_due: bool = False  # The run was stopped before this iteration's.

    @classmethod
    def open(cls, folder: Folder) -> "Checkpoint":
        if not folder.has(MANIFEST):
            raise InputError(f"{folder} isn't a finished checkpoint: it has no {MANIFEST}.")
        try:
            fields = json.loads(folder.read(MANIFEST))
            check_version(version := fields.pop("format_version"), folder)
            fields["settings"] = migrated(fields["settings"], version)
            if version < 3:
                fields["precision"] = old_precision(folder, fields["settings"])
            fields["progress"] = Progress(**fields["progress"])
            fields["files"] = [
                TensorFile(file) if version == 1 else TensorFile(**file) for file in fields["files"]
            ]
            chunks = partial(tensor_files.read, folder, fields["files"], fields["shapes"], WHOLE)
            return cls(str(folder), chunks=chunks, folder=folder, **fields)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise CorruptCheckpoint(f"{folder / MANIFEST} is damaged: {error}.") from None

    def check_base(self, ours: str) -> None:
        if differ(self.base, ours):
            raise InputError(
                f"model_id isn't the model that {self.origin} began with, which has {self.base}; "
                f"this one has {ours}. Set model_id and model_revision to that one."
            )

    def changed_contents(self, ours: Mapping[str, Any]) -> list[str]:
        """The fixed keys whose files or models are no longer those that it was trained with."""
        return [
            key
            for key, stored in self.contents.items()
            if key in ours
            and (differ(stored, ours[key]) if key.endswith("model_id") else stored != ours[key])
        ]

    def settings_with_templates(self) -> dict[str, Any]:
        """Its keys, with the text of each chat template in place of a file's name."""

        def filled(keys: dict[str, Any], prefix: str) -> dict[str, Any]:
            text = keys.get("chat_template") and self.contents.get(f"{prefix}chat_template")
            return keys | {"chat_template": text} if text else keys

        parts = self.settings.get("mixture", {})
        mixture = {name: filled(keys, f"mixture.{name}.") for name, keys in parts.items()}
        return filled(self.settings, "") | {"mixture": mixture}

    def read(self, part: Part) -> Iterator[Chunk]:
        return tensor_files.read(self.folder, self.files, self.shapes, part)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        for file in self.files[rank::ranks]:
            tensor_files.load(self.folder, file)


class PendingCheckpoint(NamedTuple):
    """A checkpoint in the making. An earlier one in its folder stays whole until this one is."""

    folder: Folder
    own: str  # the name of its tensors' folder
    fields: dict[str, Any]

    @classmethod
    def at(cls, folder: Folder, progress: Progress, **identity: Any) -> "PendingCheckpoint":
        fields = {"format_version": FORMAT_VERSION, "progress": progress.as_stored(), **identity}
        return cls(folder, f"tensors-{uuid.uuid4().hex[:12]}", fields)

    def write(self, index: int, rank: int, chunk: Chunk, part: Part) -> TensorFile:
        """Named so that the files with the same tensors' rows sort together."""
        name = f"{self.own}/{index:05}-{rank:05}.safetensors"
        return tensor_files.write(self.folder, name, chunk, self.fields["shapes"], part)

    def finish(self, files: Iterable[TensorFile]) -> None:
        """The files may be written only as they are asked for."""
        try:
            listed = [file._asdict() for file in sorted(files)]
            self.folder.write(MANIFEST, json.dumps(self.fields | {"files": listed}).encode())
        except Exception:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                self.folder.delete(self.own)
            raise
        for name in set(filter(TENSORS.fullmatch, self.folder.names())) - {self.own}:
            self.folder.delete(name)

    def is_finished(self) -> bool:
        return self.folder.has(MANIFEST) and self.own.encode() in self.folder.read(MANIFEST)


class CheckpointSeries:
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
        return self._open(finished[-1]) if finished else None

    def _open(self, number: int) -> Checkpoint:
        try:
            return Checkpoint.open(self.at(number))
        except CorruptCheckpoint as error:
            return self.instead_of(number, error)

    def instead_of(self, number: int, damage: CorruptCheckpoint) -> Checkpoint:
        """The checkpoint before a damaged one."""
        if not (earlier := [other for other in self._finished() if other < number]):
            raise CorruptCheckpoint(f"{damage} There is no earlier one to go on from.") from None
        logger.warning(f"{damage} The one before it takes its place.")
        return self._open(earlier[-1])

    def refuse_strangers(self) -> None:
        """An object store has no locks, so a second run shows only by what it writes."""
        finished = set(self._finished())
        for number in finished - self._own:
            other = Checkpoint.open(self.at(number)).settings["output_dir"]
            if other != self._output_dir:
                raise InputError(SHARED.format(self.folder, other))
        self._own = finished

    def claim(self, number: int) -> None:
        self._own.add(number)

    def prune(self, keep: int | None, newest: int) -> None:
        """Also removes what broken saves left, and later ones, which retraining has outdated."""
        kept = [number for number in self._finished() if number <= newest][-(keep or 0) :]
        for number in set(self._numbers()) - set(kept):
            folder, manifests = self.at(number), (MANIFEST, f".{MANIFEST}.partial")
            ours = [name for name in folder.names() if name in manifests or TENSORS.fullmatch(name)]
            for name in ours:  # The manifest comes first, so that what is left never looks whole.
                folder.delete(name)
            if (ours or number < newest) and not folder.names():
                self.folder.delete(f"{number:06}")
