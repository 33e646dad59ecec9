"""A folder on any file system that pyarrow knows, with atomic writes."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from rewards.base.errors import InputError

OBJECT_STORES = ("s3", "gcs", "abfs")
PROBE = "probe"


@dataclass(frozen=True)
class Folder:
    system: fs.FileSystem
    path: str

    @classmethod
    def at(cls, address: str | os.PathLike[str], system: fs.FileSystem | None = None) -> "Folder":
        address = os.fspath(address)
        if system is not None:
            return cls(system, address)
        if "://" in address:
            try:
                return cls(*fs.FileSystem.from_uri(address))
            except (pa.ArrowInvalid, OSError) as error:
                raise InputError(f"That isn't an address of a folder: {error}") from None
        return cls(fs.LocalFileSystem(), str(Path(address).expanduser().absolute()))

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def parent(self) -> "Folder":
        return replace(self, path=self.path.rpartition("/")[0])

    def __str__(self) -> str:
        return self.path

    def names(self, folders_only: bool = False) -> list[str]:
        entries = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(entry.base_name for entry in entries if not (folders_only and entry.is_file))

    def has(self, name: str) -> bool:
        return bool(self.system.get_file_info((self / name).path).type != fs.FileType.NotFound)

    def read(self, name: str) -> bytes:
        with self.system.open_input_stream((self / name).path, compression=None) as file:
            return bytes(file.read())

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    @contextmanager
    def writing(self, name: str) -> Iterator[pa.NativeFile]:
        """Yields a stream whose file appears only once it is complete."""
        folder, name = (self / name).parent, name.rpartition("/")[2]
        target, partial = (folder / name).path, (folder / f".{name}.partial").path
        # An object store has no folders to make and no cheap rename, and shows only whole objects.
        if not (direct := self.system.type_name in OBJECT_STORES):
            self.system.create_dir(folder.path)
        try:
            with self.system.open_output_stream(
                target if direct else partial, compression=None
            ) as file:
                yield file
        except Exception:
            with suppress(OSError):  # The first error is the one to report.
                self.system.delete_file(partial)
            raise
        if isinstance(self.system, fs.LocalFileSystem):
            with Path(partial).open("rb") as written:
                os.fsync(written.fileno())
        if not direct:
            self.system.move(partial, target)

    def delete(self, name: str) -> None:
        path = (self / name).path
        kind: Any = self.system.get_file_info(path).type
        if kind == fs.FileType.Directory:
            self.system.delete_dir(path)
        elif kind == fs.FileType.File:
            self.system.delete_file(path)

    @property
    def travels(self) -> bool:
        """Whether it can be sent to another process. A file system written in Python may not be."""
        system = getattr(self.system, "base_fs", self.system)
        return system.type_name in ("local", "hdfs", *OBJECT_STORES)

    def is_shared(self, ask: Callable[[Callable[[], bool]], list[bool]]) -> bool:
        """Whether other processes can write here. `ask` calls a function in each of them."""
        if not self.travels:
            return False
        with self.probe() as probe:
            return all(ask(probe._is_writable_here))

    @contextmanager
    def probe(self) -> Iterator["Folder"]:
        """Yields a temporary subfolder with a file in it. Raises OSError if it can't be written."""
        probe = self / (name := f".{PROBE}-{uuid.uuid4().hex}")
        probe.write(PROBE, b"")
        try:
            yield probe
        finally:
            self.delete(name)

    def _is_writable_here(self) -> bool:
        """Tries a write, if this process sees the probe's file and so is on the same disk."""
        try:
            if seen := self.has(PROBE):
                self.write(uuid.uuid4().hex, b"")
        except OSError:
            return False
        return seen
