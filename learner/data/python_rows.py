"""Reads rows given as Python objects."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from env_runners.prompts.row_records import MAX_NESTING, TOO_DEEP, Shard
from rewards.base.errors import InputError

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def read_objects(rows: Iterable[Any], name: str) -> Shard:
    def records() -> Iterator[tuple[int, Any]]:
        number = 1
        try:
            for row in rows:
                yield number, _plain(row, 0)
                number += 1
        except RecursionError:
            raise InputError(f"{name} row {number}: {TOO_DEEP}") from None
        except Exception as error:  # A generator runs the user's code.
            raise InputError(f"{name} row {number}: making the row raised {error!r}.") from error

    return Shard(f"{name} row", records())


def _plain(value: Any, depth: int) -> Any:
    """Copies a value into built-in types, so that the user's own rows are never changed."""
    if type(value) in _SCALARS:
        return value
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        items = [_plain(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, (set, frozenset)):
        return _OrderedSet(value)
    if hasattr(value, "tolist"):  # NumPy and torch, scalars included
        return _plain(value.tolist(), depth + 1)
    return value


class _OrderedSet(frozenset):
    """Pickles as a `set` in a fixed order, which keeps the fingerprint equal across processes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (sorted(self, key=repr),)
