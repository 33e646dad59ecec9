"""A script's end of its session: requests come on standard input, and replies go to its output."""

import builtins
import os
import sys
from collections.abc import Iterator
from typing import Any

MARK = "cohort-reply"


class Channel:
    """Takes over the standard streams, so that what a program prints or reads can't reach them."""

    def __init__(self) -> None:
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self.send("ready")
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        os.close(nowhere)

    def __iter__(self) -> Iterator[Any]:
        for line in self._requests:
            yield eval(line, {"inf": float("inf"), "nan": float("nan")})  # Cohort wrote it.

    def send(self, kind: str, text: str = "") -> None:
        self._replies.write(f"{MARK} {kind} {text.encode(errors='replace').hex()}\n".encode())
        self._replies.flush()

    def close(self) -> None:
        self._requests.close()
        self._replies.close()


def program_globals(name: str) -> dict[str, Any]:
    """Make the module that a model's code runs in, with the names that `site` would add."""
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    module = sys.modules[name] = type(sys)(name)
    return vars(module)


def scratch_file(path: str = "") -> int:
    """Open an empty file. It is nameless by default, as a hosted sandbox may share its /tmp."""
    name = path or f"/tmp/{os.urandom(12).hex()}"
    descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    if not path:
        os.unlink(name)
    return descriptor


def contents(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def shortened(text: str, limit: int) -> str:
    excess = len(text) - limit
    if excess <= 0:
        return text
    return f"{text[: limit // 2]}[… {excess:,} characters left out …]{text[-(limit // 2) :]}"


def described(error: BaseException) -> str:
    return shortened(f"{type(error).__name__}: {error}".removesuffix(": "), 400)
