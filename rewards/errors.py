"""The error for a user's mistake. It is here because every other package imports this one."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rewards.secrets import hidden


class InputError(ValueError):
    """A mistake in the config, the data or the user's own code, which no retry will mend."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(hidden(one) if isinstance(one, str) else one for one in arguments))


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Names the key, file or row that a mistake is in. Any other error passes as it is."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error.__cause__


def suggestion(word: Any, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
