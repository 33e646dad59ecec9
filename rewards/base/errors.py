"""`InputError`, for a user's mistake in any package, and helpers for error messages."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from rewards.base.secret_masker import hidden


class InputError(ValueError):
    """A mistake in the config, the data or the user's code, which no retry will fix."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(hidden(one) if isinstance(one, str) else one for one in arguments))


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Prefix any InputError with the key, file or row that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error.__cause__


@contextmanager
def masking_errors() -> Iterator[None]:
    """Mask the secrets in any error and its traceback, which Ray or Tune may store."""
    try:
        yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        if hidden(trace) == trace:
            raise
        error.args = tuple(hidden(one) if isinstance(one, str) else one for one in error.args)
        # Not every error makes its message from its arguments.
        text = "".join(traceback.format_exception_only(error)).strip()
        clean = error if hidden(text) == text else RuntimeError(hidden(text))
        clean.add_note(f"It came from:\n{hidden(trace)}")
        raise clean.with_traceback(None) from None


def suggestion(word: Any, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def require_extra(module: str, extra: str) -> None:
    if not find_spec(module):
        raise InputError(f"{module} isn't installed. Install Cohort with its `{extra}` extra.")
