"""Runs a function in a process of its own, so that its crash or hang ends nothing else.

The caller forks a supervisor, which forks the worker. The supervisor adopts whatever the worker
starts, and kills all of it when the worker ends, when time is up, or when the caller is gone.
"""

import faulthandler
import os
import pickle
import select
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rewards.base import process_tree

POLL_S = 0.05
STACKS_S = 0.5  # for a worker that hangs to write where it is
RESULTS, ERROR, STACKS = "results", "error", "stacks"  # files in the scratch folder


class Outcome(NamedTuple):
    results: list[Any]  # what the function yielded, also before it failed
    error: str | None
    seconds: float


def run_isolated(function: Callable[[], Iterable[Any]], log: Path, limit_s: float) -> Outcome:
    """Runs a function in a fork that writes to `log`. The caller mustn't have initialised CUDA."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="cohort-check-") as name:
        scratch, (watched, held) = Path(name), os.pipe()

        def supervise() -> None:
            os.close(held)
            _supervise(partial(_work, function, scratch), scratch, log, limit_s, watched)

        supervisor = _fork(supervise)
        os.close(watched)
        try:
            _, status = os.waitpid(supervisor, 0)
        finally:  # After Ctrl-C too, which the supervisor learns of from the pipe.
            os.close(held)
            with suppress(ChildProcessError):
                os.waitpid(supervisor, 0)
        error = f"Its supervisor {_ending(status)}." if status else None
        if (scratch / ERROR).exists():
            error = (scratch / ERROR).read_text()
        return Outcome(list(_unpickled(scratch / RESULTS)), error, time.monotonic() - start)


def _fork(function: Callable[[], None]) -> int:
    """Runs a function in a child, which exits without waiting for any threads that are left."""
    _flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # It was closed.
            stream.flush()


def _supervise(
    work: Callable[[], None], scratch: Path, log: Path, limit_s: float, caller: int
) -> None:
    os.setsid()  # out of the reach of the terminal's signals
    process_tree.adopt_orphans()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o644)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        fault = _wait(_fork(work), limit_s, caller)
    finally:
        process_tree.kill_children()
    if fault and not (scratch / ERROR).exists():
        lines = log.read_text(errors="replace").strip().splitlines()
        (scratch / ERROR).write_text(fault + (f" Its last line: {lines[-1]}" if lines else ""))
    if (scratch / STACKS).exists():
        os.write(output, (scratch / STACKS).read_bytes())


def _wait(worker: int, limit_s: float, caller: int) -> str | None:
    """Waits for the worker, and returns what went wrong, if anything did."""
    deadline = time.monotonic() + limit_s
    while time.monotonic() < deadline:
        pid, status = os.waitpid(-1, os.WNOHANG)  # Adopted processes need reaping too.
        if pid == worker:
            return f"It {_ending(status)}." if status else None
        if not pid and select.select([caller], [], [], POLL_S)[0]:
            return "It was interrupted."
    os.kill(worker, signal.SIGUSR1)
    time.sleep(STACKS_S)
    return f"It didn't end within {limit_s:g} s."


def _ending(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"exited with status {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"


def _work(function: Callable[[], Iterable[Any]], scratch: Path) -> None:
    tempfile.tempdir = str(scratch)  # Even a killed worker leaves no model behind.
    sys.stdout.reconfigure(line_buffering=True)
    # Apart from the log until the end, so that its last line stays the worker's own.
    stacks = os.open(scratch / STACKS, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    try:
        for result in function():
            with (scratch / RESULTS).open("ab") as file:
                file.write(pickle.dumps(result))
    except Exception as error:
        # CUDA's and the compilers' errors end in general advice, so the first line is kept too.
        first, *rest = str(error).strip().splitlines() or [""]
        (scratch / ERROR).write_text(" … ".join([f"{type(error).__name__}: {first}", *rest[-1:]]))
        raise


def _unpickled(path: Path) -> Iterator[Any]:
    with suppress(FileNotFoundError, EOFError), path.open("rb") as file:
        while True:
            yield pickle.load(file)
