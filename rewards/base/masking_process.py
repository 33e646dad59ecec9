"""A process that copies another's output to where it was going, with the secrets masked.

A thread would lose the last lines before a crash, and would block while C code holds the GIL.
"""

import codecs
import os
import signal
from bisect import bisect_left
from contextlib import suppress
from multiprocessing.connection import Connection
from select import select

from rewards.base.secret_masker import MASK, escaped_forms, pattern

_CONTEXT = 3  # characters kept from the last piece, to find word boundaries
_READ_BYTES = 1 << 20  # more than a pipe holds


class StreamMasker:
    """Masks text that comes in pieces. It holds back only what may be the start of a secret."""

    def __init__(self, secrets: frozenset[str]) -> None:
        self._before = self._held = ""
        self.use(secrets)

    def use(self, secrets: frozenset[str]) -> None:
        self._pattern, self._forms = pattern(secrets), sorted(escaped_forms(secrets))
        self._longest = max(map(len, self._forms), default=0)

    def feed(self, piece: str, final: bool = False) -> str:
        text, done, shown = self._before + self._held + piece, len(self._before), []
        tail = range(max(done, len(text) - self._longest), 0 if final else len(text))
        cut = next((at for at in tail if self._starts_a_secret(text[at:])), len(text))
        for match in self._pattern.finditer(text, done):
            if match.end() > cut:
                cut = min(cut, match.start())
                break
            shown += [text[done : match.start()], MASK]
            done = match.end()
        self._before, self._held = text[max(0, cut - _CONTEXT) : cut], text[cut:]
        return "".join(shown) + text[done:cut]

    def _starts_a_secret(self, text: str) -> bool:
        at = bisect_left(self._forms, text)
        return at < len(self._forms) and self._forms[at].startswith(text)


def serve(descriptor: int) -> None:
    """Copy standard input to standard output, masked, until the last writer has closed it.

    The parent sends its secrets on `descriptor`, and gets a reply once its output is flushed.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Keep its last output.
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # Ray kills a worker's children as it exits.
        return
    parent, masker = Connection(descriptor), StreamMasker(frozenset())
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")

    def copy(data: bytes, final: bool = False) -> None:
        _write(masker.feed(decoder.decode(data, final), final).encode(errors="surrogateescape"))

    while True:
        ready = select([0] if parent.closed else [0, parent.fileno()], [], [])[0]
        if ready != [0]:
            try:
                masker.use(parent.recv())
                copy(_read() if select([0], [], [], 0)[0] else b"", final=True)
                parent.send(None)
            except (EOFError, OSError):
                parent.close()
        elif data := _read():
            copy(data)
        else:
            return copy(b"", final=True)


def _read() -> bytes:
    with suppress(OSError):  # A terminal raises at the end of its input.
        return os.read(0, _READ_BYTES)
    return b""


def _write(data: bytes) -> None:
    try:
        while data:
            select([], [1], [])
            data = data[os.write(1, data) :]
    except BrokenPipeError:  # The writers should learn that nobody reads.
        raise SystemExit from None
    except OSError:  # A full disk may have room again later.
        return
