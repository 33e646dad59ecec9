"""Masks the known secrets in all that this process and its children print."""

import atexit
import os
import subprocess
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from rewards.base import masking_process, secret_masker

_START = (
    "import sys; sys.path.append(sys.argv[2]); "
    f"from {masking_process.__name__} import serve; serve(int(sys.argv[1]))"
)
_WAIT_S = 10.0  # the longest wait for a relay, whose own reader may have stalled

_lock = threading.RLock()
_relays: dict[tuple[int, int], Connection] = {}  # by the identity of the file that they read


def mask_secrets(values: Iterable[str]) -> bool:
    """Mask these values and the environment's secrets from now on. Return whether any exist.

    If so, descriptors 1 and 2 go through a relay process. Call it again after redirecting them.
    """
    if not secret_masker.register({*values, *secret_masker.secrets_in_environment()}):
        return False
    with _lock:
        flush_output()
        targets = {fd: _identity(fd) for fd in (1, 2)}
        for identity in _relays.keys() - targets.values():
            _relays.pop(identity).close()
        # One relay for both if they go to the same place, which keeps their lines in order.
        for target in set(targets.values()) - _relays.keys():
            _start_relay([fd for fd in targets if targets[fd] == target])
        for stream in (sys.stdout, sys.stderr):
            _mask_writes(stream)
    return True


@atexit.register
def flush_output() -> None:
    """Wait until the relays have passed on all that was printed."""
    with _lock:
        for stream in (sys.stdout, sys.stderr) if _relays else ():
            with suppress(AttributeError, OSError, ValueError):  # It is None, or closed.
                stream.flush()
        for relay in _relays.values():
            with suppress(EOFError, OSError):  # It has ended, since its input has.
                _synchronise(relay)


def _synchronise(relay: Connection) -> None:
    """Send the relay the known secrets, and wait until it has flushed."""
    relay.send(secret_masker.known())
    if relay.poll(_WAIT_S):
        relay.recv()


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _start_relay(fds: list[int]) -> None:
    if os.isatty(fds[0]):  # so that colours and progress bars stay as they are
        source, sink = os.openpty()
        tty.setraw(sink)
        termios.tcsetwinsize(sink, termios.tcgetwinsize(fds[0]))
    else:
        source, sink = os.pipe()
    ours, theirs = Pipe()
    with theirs:
        root = str(Path(__file__).parents[2])
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", _START, str(theirs.fileno()), root],
            stdin=source,
            stdout=fds[0],
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            check=True,
        )
    _synchronise(ours)
    _relays[_identity(sink)] = ours
    for fd in fds:
        os.dup2(sink, fd)
    os.close(source)
    os.close(sink)


def _mask_writes(stream: Any) -> None:
    """Mask a stream that doesn't write to descriptor 1 or 2, such as a notebook's."""
    with suppress(AttributeError, OSError, ValueError):  # It has no descriptor.
        if stream.buffer.fileno() in (1, 2):
            return
    if stream is not None and getattr(stream.write, "func", None) is not _write_masked:
        # In place, since log handlers hold the stream, and absl closes one that has left `sys`.
        stream.write = partial(_write_masked, stream.write)


def _write_masked(write: Callable[[str], int], text: str) -> int:
    write(secret_masker.hidden(text) if isinstance(text, str) else text)
    return len(text)
