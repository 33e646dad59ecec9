"""Checkpoints: tensor files, and a manifest that is written last and marks them as complete."""

import contextlib
import json
import logging
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from env_runners.weight_sync.chunks import Chunk
from learner.core.parallel.data_parallel import Part
from learner.models.identity import differ
from learner.records import Progress, StoredRecords
from learner.settings.config_files import FORMAT_VERSION
from learner.storage import migration, row_records, tensor_files
from learner.storage.folder import Folder
from learner.storage.snapshot import Snapshot
from learner.storage.tensor_files import CorruptCheckpoint, TensorFile
from rewards.base.errors import InputError

logger = logging.getLogger("cohort")

MANIFEST = "checkpoint.json"
TENSORS = re.compile("tensors-[0-9a-f]{12}")  # the folder of one save
SHARED_FOLDER = "checkpoint_dir: {} holds the checkpoints of the run in {}. Give each run its own."


@dataclass(frozen=True)
class Checkpoint(Snapshot):
    """A finished checkpoint. Its tensors stay in storage until they are read."""

    folder: Folder
    files: list[TensorFile]
    settings: dict[str, Any]
    commits: dict[str, str]  # of Hub models
    base: str  # the fingerprint of the model that the run began with
    unwritten_metrics: list[dict[str, Any]]
    precision: str | None  # that its policy computed in, if known
    precision_inferred: bool  # from the run's metrics, and so open to correction
    contents: dict[str, Any]  # of files that fixed keys name
    measures: dict[str, Any]  # what its scores depend on
    eos_token_ids: list[int]
    untrained_rows: dict[str, list[int]]  # held-out ones, by part
    evaluation_due: bool  # The run was stopped before this iteration's evaluation.

    @classmethod
    def open(cls, folder: Folder) -> "Checkpoint":
        if not folder.has(MANIFEST):
            raise InputError(f"{folder} isn't a finished checkpoint: it has no {MANIFEST}.")
        try:
            fields = migration.upgrade_manifest(json.loads(folder.read(MANIFEST)), folder.path)
            fields["progress"] = Progress(**fields["progress"])
            fields["files"] = [TensorFile(**file) for file in fields["files"]]
            chunks = partial(tensor_files.read, folder, fields["files"], fields["shapes"])
            fields["row_records"] = partial(row_records.read, folder, fields["row_records"])
            return cls(str(folder), chunks=chunks, folder=folder, **fields)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise CorruptCheckpoint(f"{folder / MANIFEST} is damaged: {error}.") from None

    def check_base(self, ours: str) -> None:
        """Refuses a base model other than the one that the run began with."""
        if differ(self.base, ours):
            raise InputError(
                f"model_id isn't the model that {self.origin} began with, which has {self.base}; "
                f"this one has {ours}. Set model_id and model_revision to that one."
            )

    def changed_contents(self, ours: Mapping[str, Any]) -> list[str]:
        """Lists the fixed keys whose files or models have changed since it was written."""
        return [
            key
            for key, stored in self.contents.items()
            if key in ours
            and (differ(stored, ours[key]) if key.endswith("model_id") else stored != ours[key])
        ]

    def settings_with_templates(self) -> dict[str, Any]:
        """Returns its keys, with the text of each chat template in place of a file's name."""

        def filled(keys: dict[str, Any], prefix: str) -> dict[str, Any]:
            text = keys.get("chat_template") and self.contents.get(f"{prefix}chat_template")
            return keys | {"chat_template": text} if text else keys

        parts = self.settings.get("mixture", {})
        mixture = {name: filled(keys, f"mixture.{name}.") for name, keys in parts.items()}
        return filled(self.settings, "") | {"mixture": mixture}

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks the checksums of one rank's share of the files."""
        for file in self.files[rank::ranks]:
            tensor_files.load(self.folder, file)


@contextlib.contextmanager
def _deleted_on_error(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            folder.delete(name)
        raise


class PendingCheckpoint(NamedTuple):
    """A checkpoint that is being written. An earlier one in its folder stays until it is done."""

    folder: Folder
    own: str  # the name of its tensors' folder
    fields: dict[str, Any]

    @classmethod
    def begin(
        cls, folder: Folder, progress: Progress, records: StoredRecords, **fields: Any
    ) -> "PendingCheckpoint":
        """Writes the rows' records, which only the driver has."""
        own = f"tensors-{uuid.uuid4().hex[:12]}"
        with _deleted_on_error(folder, own):
            fields["row_records"] = row_records.write(folder, f"{own}/rows.npz", records)
        fields = {"format_version": FORMAT_VERSION, "progress": progress.as_stored(), **fields}
        return cls(folder, own, fields)

    def write(self, index: int, rank: int, chunk: Chunk, part: Part) -> TensorFile:
        """Writes one file, named so that files with rows of the same tensors sort together."""
        name = f"{self.own}/{index:05}-{rank:05}.safetensors"
        return tensor_files.write(self.folder, name, chunk, self.fields["shapes"], part)

    def finish(self, files: Iterable[TensorFile]) -> None:
        """Writes the manifest and deletes earlier tensors. `files` may write as it is iterated."""
        with _deleted_on_error(self.folder, self.own):
            listed = [file._asdict() for file in sorted(files)]
            self.folder.write(MANIFEST, json.dumps(self.fields | {"files": listed}).encode())
        for name in set(filter(TENSORS.fullmatch, self.folder.names())) - {self.own}:
            self.folder.delete(name)

    def is_finished(self) -> bool:
        return self.folder.has(MANIFEST) and self.own.encode() in self.folder.read(MANIFEST)


class CheckpointSeries:
    """A run's checkpoints, in folders named by iteration. Others' files may lie beside them."""

    def __init__(self, folder: Folder, output_dir: str | None) -> None:
        self.folder, self._output_dir = folder, output_dir
        self._own = set(self._finished())  # The run resumes from these, or it is refused.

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
        """Warns of a damaged checkpoint, and returns the one before it."""
        if not (earlier := [other for other in self._finished() if other < number]):
            raise CorruptCheckpoint(f"{damage} There is no earlier one to go on from.") from None
        logger.warning(f"{damage} The one before it takes its place.")
        return self._open(earlier[-1])

    def refuse_strangers(self) -> None:
        """Refuses a folder in which another run has saved. An object store has no locks."""
        finished = set(self._finished())
        for number in finished - self._own:
            other = Checkpoint.open(self.at(number)).settings["output_dir"]
            if other != self._output_dir:
                raise InputError(SHARED_FOLDER.format(self.folder, other))
        self._own = finished

    def claim(self, number: int) -> None:
        self._own.add(number)

    def prune(self, keep: int | None, newest: int) -> None:
        """Deletes all but the last `keep` up to `newest`, and what failed saves have left."""
        kept = [number for number in self._finished() if number <= newest][-(keep or 0) :]
        for number in set(self._numbers()) - set(kept):
            folder, manifests = self.at(number), (MANIFEST, f".{MANIFEST}.partial")
            ours = [name for name in folder.names() if name in manifests or TENSORS.fullmatch(name)]
            for name in ours:  # The manifest comes first, so that what is left never looks whole.
                folder.delete(name)
            if (ours or number < newest) and not folder.names():
                self.folder.delete(f"{number:06}")
