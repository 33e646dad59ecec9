"""A session under bubblewrap: new namespaces, a seccomp filter, and limits that Cohort watches."""

import json
import marshal
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any

from rewards.base.process_tree import GONE, descendants, threads
from rewards.base.timeout_clocks import UncontendedClock
from rewards.sandbox.mounts import FILES_BYTES, PYTHON, file_arguments
from rewards.sandbox.scripts import script
from rewards.sandbox.session import (
    START_S,
    GuestReply,
    SandboxError,
    SandboxLimits,
    SandboxSession,
    Stopped,
    parse_reply,
    request_line,
    timed_out,
)
from rewards.sandbox.syscall_filter import syscall_filter

NOBODY = 65534
MAX_PROCESSES = 64  # threads included
MAX_REPLY_BYTES = 1 << 20
TICK_S = 0.25  # between looks at the time and memory, which cost more than a short program
ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
    *("--hostname", "sandbox", "--die-with-parent", "--new-session", "--as-pid-1"),
    *("--cap-drop", "ALL"),
)


@cache
def _compiled(name: str) -> bytes:
    """The script as a .pyc file, which saves each start a few milliseconds."""
    code = compile(script("confine", name), "sandbox.py", "exec")
    return MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


class BubblewrapSession(SandboxSession):
    """It dies with the thread that made it. Any thread may close it."""

    def __init__(self, name: str, limits: SandboxLimits, every_package_beside: str | None) -> None:
        self._limits, self._unsent, self._unread = limits, b"", b""
        self._paused: list[int] = []
        self._closing = threading.Lock()
        self._init = 0
        self._start(name, every_package_beside)
        try:
            self._line(START_S)
        except Stopped as stopped:
            raise SandboxError(self._errors or f"bwrap didn't start: {stopped}.") from None

    def _start(self, name: str, every_package_beside: str | None) -> None:
        if not (bwrap := shutil.which("bwrap")):
            raise SandboxError("There is no bwrap on PATH.")
        # The kernel doesn't limit root's processes, so root's sandbox gets a second user.
        user = NOBODY if os.getuid() == 0 else 0
        with ExitStack() as ours, ExitStack() as theirs:
            code, rules = (
                _nameless_file(data, theirs) for data in (_compiled(name), syscall_filter())
            )
            (info, info_end), (block, block_end) = os.pipe(), os.pipe()
            for stack, end in (
                (ours, info),
                (ours, block_end),
                (theirs, info_end),
                (theirs, block),
            ):
                stack.callback(os.close, end)
            command: list[object] = [bwrap, *ISOLATION, *file_arguments(every_package_beside)]
            command += "--perms", "0444", "--file", code, "/sandbox.pyc", "--remount-ro", "/"
            command += "--seccomp", rules, "--info-fd", info_end
            if user:
                command += "--userns-block-fd", block
                command += "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"
            command += PYTHON, "-S", "-B", "/sandbox.pyc", user, MAX_PROCESSES
            command += self._limits.memory_mb << 20, FILES_BYTES // 2
            self._process = subprocess.Popen(
                [*map(str, command)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[code, rules, info_end, *[block] * bool(user)],
                env={},
            )
            theirs.close()
            self._errors = ""
            try:
                self._init = _init_pid(info)
                for file in ("uid_map", "gid_map") if user else ():
                    Path(f"/proc/{self._init}/{file}").write_text(f"0 0 1\n{user} {user} 1\n")
            except (OSError, ValueError) as error:
                self.close()
                raise SandboxError(self._errors or f"bwrap didn't start: {error}") from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)

    def send(self, request: Any, replies: int = 1) -> None:
        self._unsent += request_line(request).encode()
        _signal(self._paused, signal.SIGCONT)
        self._paused = []

    def receive(self) -> GuestReply:
        if reply := parse_reply(self._line(self._limits.timeout_s)):
            return reply
        self.close()
        raise Stopped("it wrote to the sandbox's own channel")

    def _line(self, timeout_s: float) -> str:
        """Exchange bytes until a line has come, and close the session if none will."""
        clock, sampled = None, time.monotonic()
        try:
            while b"\n" not in self._unread:
                self._exchange()
                if (now := time.monotonic()) - sampled < TICK_S:
                    continue
                # Most replies have come before the clock is needed.
                clock = clock or UncontendedClock(self._process.pid)
                clock.advance(now - sampled)
                sampled = now
                if clock.seconds > timeout_s:
                    raise timed_out(self._limits)
                if _resident_bytes(self._processes()) > self._limits.memory_mb << 20:
                    raise Stopped(f"it used more than {self._limits.memory_mb} MB of memory")
        except BaseException:
            self.close()
            raise
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")

    def _exchange(self) -> None:
        poll = select.poll()  # `select` fails in a process that has over 1,024 files open.
        poll.register(self._output, select.POLLIN)
        if self._unsent:
            poll.register(self._input, select.POLLOUT)
        for descriptor, _ in poll.poll(TICK_S * 1000):
            if descriptor == self._input.fileno():
                try:
                    self._unsent = self._unsent[self._input.write(self._unsent) or 0 :]
                except BrokenPipeError:
                    self._unsent = b""
            elif not (data := self._output.read(1 << 16)):
                raise Stopped("its process ended")
            elif len(self._unread) > MAX_REPLY_BYTES:
                raise Stopped("it wrote to the sandbox's own channel")
            else:
                self._unread += data

    def _processes(self) -> list[int]:
        return descendants(threads(self._init))

    def pause(self) -> None:
        while running := [pid for pid in self._processes() if pid not in self._paused]:
            _signal(running, signal.SIGSTOP)
            self._paused += running

    def close(self) -> None:
        with self._closing:
            if (process := self._process).returncode is not None:
                return
            # When init ends, the kernel ends all in its namespace, and only then does bwrap exit.
            own = [pid for pid in descendants(threads(process.pid))[:1] if pid == self._init]
            _signal(own or [process.pid], signal.SIGKILL)
            process.wait()
            assert process.stdin and process.stdout and process.stderr
            with process.stdin, process.stdout, process.stderr:
                self._errors = process.stderr.read(4000).decode(errors="replace").strip()


def _nameless_file(data: bytes, stack: ExitStack) -> int:
    descriptor = stack.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
    os.pwrite(descriptor, data, 0)
    return descriptor


def _init_pid(info: int) -> int:
    text = b""
    while not text.rstrip().endswith(b"}") and (more := os.read(info, 4096)):
        text += more
    return int(json.loads(text)["child-pid"])


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _resident_bytes(pids: list[int]) -> int:
    pages = 0
    for pid in pids:
        with suppress(*GONE):
            pages += int(Path(f"/proc/{pid}/statm").read_bytes().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")
