"""Finds and kills a process's descendants, through Linux's /proc.

psutil can't list one thread's children, and reads every process of the machine for each query.
"""

import ctypes
import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
GONE = (FileNotFoundError, ProcessLookupError)  # Any process may end while it is being read.


def thread_folder(native_id: int) -> Path:
    return Path(f"/proc/self/task/{native_id}")


def threads(pid: int) -> list[Path]:
    """List the /proc folders of a process's threads."""
    with suppress(*GONE):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def child_pids(thread: Path) -> list[int]:
    with suppress(*GONE):
        return list(map(int, (thread / "children").read_bytes().split()))
    return []


def descendants(of: Iterable[Path], exclude: Collection[int] = ()) -> list[int]:
    """List the threads' descendants, parents first, without the subtrees of `exclude`."""
    found = [pid for thread in of for pid in child_pids(thread) if pid not in exclude]
    for pid in found:  # which grows
        found += (child for thread in threads(pid) for child in child_pids(thread))
    return found


def kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (PermissionError, ProcessLookupError):  # It is another user's, or is gone.
        return False
    return True


def children() -> set[int]:
    return {child for thread in threads(os.getpid()) for child in child_pids(thread)}


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, *arguments):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def kill_children(exclude: Collection[int] = ()) -> None:
    """Kill all children. After `adopt_orphans` that is all descendants, in any session."""
    exclude = set(exclude)
    while pids := children() - exclude:
        exclude |= {pid for pid in pids if not kill(pid)}
        for pid in pids - exclude:
            with suppress(ChildProcessError):  # Another thread was waiting for it too.
                os.waitpid(pid, 0)
