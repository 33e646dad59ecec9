"""Starts an agent's fork server, and asks it for a process for each episode."""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Pipe
from socket import SHUT_WR, socket

from env_runners.episodes.agents import fork_server
from env_runners.episodes.agents.fork_server import GRACE_S, STOPPED, Job, Returned

# Not through PYTHONPATH, which any other Python that the agent starts would inherit.
SERVER = fork_server.__name__
START = f"import sys; sys.path[:] = sys.argv[2:]; import {SERVER} as s; s.serve(sys.argv[1])"


@dataclass
class Running:
    """An episode's process."""

    key: int
    returned: asyncio.Future[Returned]  # once it is gone, with all that it started
    pid: int | None = None  # once it has been forked


class AgentProcesses:
    """The fork server's client, on one event loop. Threads do its blocking reads and writes."""

    def __init__(self, agent: bytes, variables: Mapping[str, str] = os.environ) -> None:
        self._loop = asyncio.get_running_loop()
        self._pipe, theirs = Pipe()
        # A proxy that the agent needs for the web mustn't get its calls to the model.
        direct = ",".join(filter(None, ["127.0.0.1", os.getenv("no_proxy", os.getenv("NO_PROXY"))]))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**variables, "no_proxy": direct},
                start_new_session=True,  # Ctrl-C is for the driver, which may yet want these.
            )
        self.ready = asyncio.Event()  # Either the agent is loaded, or the server has ended.
        self.failure = ""
        self._hung_up = False
        self._keys = count()
        self._running: dict[int, Running] = {}
        self._writer = ThreadPoolExecutor(1)
        self._writer.submit(self._pipe.send, agent)
        threading.Thread(target=self._read, name="agents", daemon=True).start()

    @property
    def ended(self) -> bool:
        """Whether the server is gone. On a busy machine, `failure` may be set only later."""
        # `poll` says None while the reading thread is in `wait`, and by then it has set the flag.
        return bool(self.failure) or self._process.poll() is not None or self._hung_up

    def start(self, job: Job) -> Running:
        running = Running(next(self._keys), self._loop.create_future())
        if self.failure:
            running.returned.set_result(Returned(failure=self.failure))
            return running
        self._running[running.key] = running
        self._writer.submit(self._pipe.send, (running.key, job))
        return running

    def stop(self, running: Running) -> None:
        """Stop an episode. Its result is then `STOPPED`, unless it has returned already."""
        if running.key in self._running and not self.failure:
            self._writer.submit(self._pipe.send, (running.key, None))

    def _read(self) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            with suppress(EOFError, OSError):
                self._pipe.recv()
                self._loop.call_soon_threadsafe(self.ready.set)
                while True:
                    self._loop.call_soon_threadsafe(self._take_answer, *self._pipe.recv())
            self._hung_up = True
            self._loop.call_soon_threadsafe(self._fail, self._process.wait())

    def _take_answer(self, key: int, answer: int | Returned) -> None:
        if isinstance(answer, Returned):
            self._running.pop(key).returned.set_result(answer)
        else:
            self._running[key].pid = answer

    def _fail(self, status: int) -> None:
        self.failure = f"lost the process that loads it, with exit status {status}. See the log."
        self.ready.set()
        for key in list(self._running):
            self._take_answer(key, Returned(failure=self.failure))

    def close(self) -> None:
        """Close the server's input, at which it stops its episodes and exits."""
        self.failure = self.failure or STOPPED.failure
        self._writer.shutdown(wait=False, cancel_futures=True)
        with socket(fileno=os.dup(self._pipe.fileno())) as ours, suppress(OSError):
            ours.shutdown(SHUT_WR)
        if self._running:
            with suppress(subprocess.TimeoutExpired):  # It will get there without us.
                self._process.wait(2 * GRACE_S)
