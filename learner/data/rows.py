"""Load a dataset: validate every row once, then serve rows by index."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from env_runners.prompts.row import MAX_ROW_BYTES, TOO_LARGE, Row, Shard
from learner.data.columns import ColumnReader
from learner.data.sources import Opener, SourceSpec
from rewards.errors import InputError


def load_rows(
    source: Any, key: str = "dataset", default_split: str = "train", needs_prompt: bool = True
) -> "Rows":
    """Read any form of source. The message of every mistake starts with `key`."""
    try:
        spec = SourceSpec.parse(source)
        layout = ColumnReader(spec.columns, needs_prompt)
        return Rows(Opener(spec, default_split, layout.header_names).shards(key), layout)
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}") from error.__cause__


class Rows:
    """Validated rows in a nameless temporary file, with 16 bytes of memory for each.

    Being a copy, it can't go stale, and editing the source doesn't disturb a run.
    """

    def __init__(self, shards: Iterable[Shard], layout: ColumnReader) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._numbers = array("q")
        self._places: list[str] = []
        self._starts: list[int] = []
        self._folders: list[Path] = []
        self._padded: list[bool] = []
        self._template_columns = layout.template_columns
        self.has_images = False
        for shard in shards:
            self._append(shard, layout)
        if not self._numbers:
            names = ", ".join(place.rpartition(" ")[0] for place in self._places)
            raise InputError(f"there are no rows in {names}. Add at least one.")
        self.column_names = layout.column_names()
        self._file.seek(0)
        digest = hashlib.file_digest(self._file, "sha256")  # type: ignore[call-overload]
        self.fingerprint: str = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2]
        prompt, columns, images = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        shard = bisect_right(self._starts, index) - 1
        columns = {name: columns.get(name) for name in self.column_names}
        images = tuple(_located(image, self._folders[shard]) for image in images)
        kwargs = self._template_columns.kwargs(columns, self._padded[shard])
        if self._padded[shard]:
            columns = self._template_columns.unpadded(columns)
        return Row(prompt, columns, f"{self._places[shard]} {self._numbers[index]}", images, kwargs)

    def template_trials(self) -> list[Row]:
        """The rows that first have each tool or template keyword, to try before training."""
        return [self[index] for index in self._template_columns.first_uses]

    def _append(self, shard: Shard, layout: ColumnReader) -> None:
        self._places.append(shard.place)
        self._starts.append(len(self))
        self._folders.append(shard.folder)
        self._padded.append(shard.null_padded)
        pickler = pickle.Pickler(self._file, protocol=5)
        pickler.fast = True  # No memo: equal rows give equal bytes, whichever objects they share.
        start = self._offsets[-1]
        for number, record in shard.records:
            try:
                row = layout.split(record, shard.null_padded)
                self._template_columns.check(len(self), row, shard.null_padded)
                for image in row[2]:
                    self.has_images = True
                    path = _located(image, shard.folder)
                    if path is not image and not os.path.isfile(path):  # noqa: PTH113
                        raise InputError(f"there is no image {path}. Mend its path.")
            except InputError as error:
                raise InputError(f"{shard.place} {number}: {error}") from None
            try:
                pickler.dump(row)
            except OSError as error:
                raise InputError(f"can't copy the rows ({error}). Set TMPDIR elsewhere.") from None
            except Exception as error:
                raise InputError(
                    f"{shard.place} {number}: a value can't be sent to reward functions ({error}). "
                    "Use strings, numbers, lists and dicts."
                ) from error
            end = self._file.tell()
            if end - start > MAX_ROW_BYTES:
                raise InputError(f"{shard.place} {number}: {TOO_LARGE}")
            self._offsets.append(start := end)
            self._numbers.append(number)


def _located(image: Any, folder: Path) -> Any:
    """Paths are stored as written, so that a dataset's fingerprint doesn't depend on its folder."""
    is_path = isinstance(image, str) and not image.startswith("data:")
    return f"{folder / image}" if is_path else image
