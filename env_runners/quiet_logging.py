"""Keeps libraries' start-up warnings out of a script's output. Their errors still show."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_libraries(log_level: str | None) -> Iterator[None]:
    """Hide warnings inside the block, unless RLlib's `log_level` is INFO or DEBUG."""
    before, quiet = logging.root.manager.disable, log_level not in ("INFO", "DEBUG")
    logging.disable(logging.WARNING if quiet else before)
    try:
        with warnings.catch_warnings(action="ignore" if quiet else None):
            yield
    finally:
        logging.disable(before)
