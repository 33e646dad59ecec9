"""Loads a dataset: validates every row once, then serves rows by index."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from env_runners.prompts.row_records import MAX_ROW_BYTES, TOO_LARGE, Row, Shard
from learner.data.columns import ColumnReader
from learner.data.sources import RunReader, SourceReader, SourceSpec
from rewards.base.errors import InputError


def load_rows(
    source: Any, key: str = "dataset", default_split: str = "train", needs_prompt: bool = True
) -> "Rows":
    """Reads any form of source. The message of every mistake starts with `key`."""
    return read_rows(source, key, partial(ColumnReader, needs_prompt=needs_prompt), default_split)


def read_rows(
    source: Any,
    key: str,
    make_reader: Callable[[Mapping[str, str]], ColumnReader],
    default_split: str = "train",
    read_run: RunReader | None = None,
) -> "Rows":
    """Reads a source with the reader that `make_reader` gives for its renamed columns."""
    try:
        spec = SourceSpec.parse(source)
        reader = make_reader(spec.columns)
        opener = SourceReader(spec, default_split, reader.header_names, read_run)
        return Rows(opener.shards(key), reader)
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}") from error.__cause__


class Rows:
    """Validated rows in a nameless temporary file, with 16 bytes of memory for each.

    Being a copy, it can't go stale, and editing the source doesn't disturb a run.
    """

    def __init__(self, shards: Iterable[Shard], reader: ColumnReader) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._numbers = array("q")
        self._shards: list[Shard] = []  # without their records
        self._starts: list[int] = []  # each shard's first index
        self._template_columns = reader.template_columns
        self.has_images = False
        for shard in shards:
            self._append(shard, reader)
        if not self._numbers:
            names = ", ".join(shard.place.rpartition(" ")[0] for shard in self._shards)
            raise InputError(f"there are no rows in {names}. Add at least one.")
        self.column_names = reader.column_names()
        self._file.seek(0)
        digest = hashlib.file_digest(self._file, "sha256")  # type: ignore[call-overload]
        self.fingerprint: str = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        prompt, columns, images = pickle.loads(self._pickled(index))
        shard = self._shards[bisect_right(self._starts, index) - 1]
        columns = {name: columns.get(name) for name in self.column_names}
        images = tuple(_absolute(image, shard.folder) for image in images)
        kwargs = self._template_columns.kwargs(columns, shard.null_padded)
        if shard.null_padded:
            columns = self._template_columns.unpadded(columns)
        return Row(prompt, columns, f"{shard.place} {self._numbers[index]}", images, kwargs)

    def digest(self, index: int) -> str:
        """Identifies a row by its contents, wherever it stands."""
        return hashlib.sha256(self._pickled(index)).hexdigest()[:16]

    def _pickled(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2]
        return os.pread(self._file.fileno(), end - start, start)

    def template_check_rows(self) -> list[Row]:
        """The rows that first have each tool or template keyword, to try before training."""
        return [self[index] for index in self._template_columns.first_uses]

    def _append(self, shard: Shard, reader: ColumnReader) -> None:
        self._shards.append(replace(shard, records=()))
        self._starts.append(len(self))
        pickler = pickle.Pickler(self._file, protocol=5)
        pickler.fast = True  # No memo: equal rows give equal bytes, whichever objects they share.
        start = self._offsets[-1]
        for number, record in shard.records:
            try:
                row = reader.split(record, shard.null_padded)
                self._template_columns.check(len(self), row, shard.null_padded)
                for image in row[2]:
                    self.has_images = True
                    path = _absolute(image, shard.folder)
                    if path is not image and not os.path.isfile(path):  # noqa: PTH113
                        raise InputError(f"there is no image {path}. Fix its path.")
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


def is_image_path(image: Any) -> bool:
    return isinstance(image, str) and not image.startswith("data:")


def _absolute(image: Any, folder: Path) -> Any:
    """Resolves an image's path. It is stored as written, to keep folders out of the fingerprint."""
    return f"{folder / image}" if is_image_path(image) else image
