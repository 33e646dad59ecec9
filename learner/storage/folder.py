"""A folder on any file system that pyarrow knows, with writes that are whole or absent."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from rewards.errors import InputError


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
            except pa.ArrowInvalid as error:
                raise InputError(f"That isn't an address of a folder: {error}") from None
        return cls(fs.LocalFileSystem(), str(Path(address).expanduser().absolute()))

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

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

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        self.system.create_dir(self.path)
        target, partial = (self / name).path, (self / f".{name}.partial").path
        # An object store shows an object only once it is complete, and has no cheap rename.
        direct = self.system.type_name in ("s3", "gcs", "abfs")
        try:
            with self.system.open_output_stream(
                target if direct else partial, compression=None
            ) as file:
                file.write(data)
        except OSError:
            if self.has(f".{name}.partial"):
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
