"""The records of a dataset, before and after validation."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Message = dict[str, Any]

MAIN = "main"  # the one part of a run that has no mixture

MAX_ROW_BYTES = 64 << 20
MAX_COLUMNS = 10_000
MAX_NESTING = 200  # The JSON parser's own limit, which we apply to rows from Python too.

TOO_LARGE = f"the row is over {MAX_ROW_BYTES >> 20} MiB. Keep large values in files of their own."
TOO_DEEP = f"the row is nested over {MAX_NESTING} levels deep. Flatten it."


@dataclass(frozen=True)
class Row:
    """A prompt, the other columns for reward functions, and its place for error messages."""

    prompt: str | list[Message]
    columns: dict[str, Any]
    origin: str
    images: tuple[Any, ...] = ()  # paths, bytes or PIL images, in the prompt's order
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # its own, such as `tools`


@dataclass(frozen=True)
class Shard:
    """A file or an in-memory source, read lazily as (number, unvalidated record) pairs."""

    place: str  # An origin without its number, such as "train.jsonl line".
    records: Iterable[tuple[int, Any]]
    null_padded: bool = False  # Arrow gives every mapping in a column the keys of all the others.
    folder: Path = field(default_factory=Path.cwd)  # what images' paths are relative to
