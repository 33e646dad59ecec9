"""A process's descendants, as Linux's /proc lists them: finding them, and ending them."""

import ctypes
import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
GONE = (FileNotFoundError, ProcessLookupError)  # Any process may end while it is being read.


def thread_folder(native_id: int) -> Path:
    """Of one of this process's threads."""
    return Path(f"/proc/self/task/{native_id}")


def threads(pid: int) -> list[Path]:
    """Their folders in /proc."""
    with suppress(*GONE):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def started_by(thread: Path) -> list[int]:
    with suppress(*GONE):
        return list(map(int, (thread / "children").read_bytes().split()))
    return []


def descendants(of: Iterable[Path], spared: Collection[int] = ()) -> list[int]:
    """Of some threads, without the `spared` and theirs. Parents come before their children."""
    found = [pid for thread in of for pid in started_by(thread) if pid not in spared]
    for pid in found:  # which grows
        found += (child for thread in threads(pid) for child in started_by(thread))
    return found


def kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (PermissionError, ProcessLookupError):  # It is another user's, or is gone.
        return False
    return True


def children() -> set[int]:
    return {child for thread in threads(os.getpid()) for child in started_by(thread)}


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends."""
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, *arguments):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def kill_children(spared: Collection[int] = ()) -> None:
    """After `adopt_orphans`, that ends all descendants, whatever their group or session."""
    spared = set(spared)
    while doomed := children() - spared:
        spared |= {pid for pid in doomed if not kill(pid)}
        for pid in doomed - spared:
            with suppress(ChildProcessError):  # Another thread was waiting for it too.
                os.waitpid(pid, 0)
