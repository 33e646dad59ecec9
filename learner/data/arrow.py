"""Reads Parquet files and `datasets.Dataset`s, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jiter
import pyarrow as pa
import pyarrow.parquet as pq

from env_runners.prompts.row_records import Shard
from rewards.base.errors import InputError

_BATCH_ROWS = 512


def read_parquet(path: Path, name: str) -> Shard:
    def batches() -> Iterator[pa.RecordBatch]:
        # Without these options a whole row group, often the whole file, is held in memory.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)

    return Shard(f"{name} row", enumerate(_records(batches(), name), 1), null_padded=True)


def read_dataset(dataset: Any, name: str) -> Shard:
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    return Shard(f"{name} row", enumerate(_records(batches, name), 1), null_padded=True)


def _records(batches: Iterable[Any], name: str) -> Iterator[dict[str, Any]]:
    try:
        for batch in batches:
            names = batch.schema.names
            if len(set(names)) < len(names):
                raise InputError(f"two of the columns {names} have one name")
            decode = _decoder(pa.struct(batch.schema))
            yield from map(decode, batch.to_pylist()) if decode else batch.to_pylist()
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} can't be read ({error}). Write it again.") from error


def _decoder(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """A function that restores values of this type, or None if they need none.

    `datasets` stores mixed values as JSON text, and Arrow gives a map as a list of pairs.
    """
    if isinstance(kind, pa.JsonType):
        return lambda text: text and jiter.from_json(text.encode())
    if pa.types.is_map(kind):
        value = _decoder(kind.item_type) or (lambda same: same)
        return lambda pairs: None if pairs is None else {k: value(v) for k, v in pairs}
    if pa.types.is_struct(kind):
        fields = {field.name: decode for field in kind if (decode := _decoder(field.type))}
        if fields:
            return lambda row: row and row | {k: decode(row[k]) for k, decode in fields.items()}
    elif hasattr(kind, "value_type") and (item := _decoder(kind.value_type)):
        return lambda items: items and list(map(item, items))
    return None
