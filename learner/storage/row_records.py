"""Writes and reads the rows' records in a checkpoint, as NumPy's file of plain arrays."""

import hashlib
import io
from typing import Any

import numpy as np

from learner.records import StoredRecords
from learner.storage.folder import Folder
from learner.storage.tensor_files import verified

PREFIX = "part/"  # so that no part's name is taken for one of `savez`'s own arguments


def write(folder: Folder, name: str, records: StoredRecords) -> dict[str, str]:
    """Writes the file, and returns its entry in the manifest."""
    arrays: dict[str, Any] = {PREFIX + part: own for part, own in records.items()}
    np.savez(buffer := io.BytesIO(), **arrays)
    folder.write(name, data := buffer.getvalue())
    return {"name": name, "sha256": hashlib.sha256(data).hexdigest()}


def read(folder: Folder, entry: dict[str, str] | None) -> StoredRecords:
    """Returns the records, which are none if the checkpoint has no file of them."""
    if entry is None:
        return {}
    with np.load(verified(folder, entry["name"], entry["sha256"], io.BytesIO)) as file:
        return {name.removeprefix(PREFIX): file[name] for name in file}
