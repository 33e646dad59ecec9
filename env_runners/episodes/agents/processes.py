"""The runner's side of an agent's host process."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Pipe
from socket import SHUT_WR, socket

from env_runners.episodes.agents import host
from env_runners.episodes.agents.host import Job, Returned

# Not through PYTHONPATH, which any other Python that the agent starts would inherit.
START = f"import sys; sys.path[:] = sys.argv[2:]; import {host.__name__} as h; h.serve(sys.argv[1])"


class AgentProcesses:
    """Lives on one event loop. Threads do the reading and writing, which may block."""

    def __init__(self, agent: bytes) -> None:
        self._loop = asyncio.get_running_loop()
        self._pipe, theirs = Pipe()
        # A proxy that the agent needs for the web mustn't get its calls to the model.
        direct = ",".join(filter(None, ["127.0.0.1", os.getenv("no_proxy", os.getenv("NO_PROXY"))]))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"no_proxy": direct},
                start_new_session=True,  # Ctrl-C is for the driver, which may yet want these.
            )
        self.ready = asyncio.Event()  # Either the agent is loaded, or the host has ended.
        self.failure = ""
        self._keys = count()
        self._running: dict[int, asyncio.Future[Returned]] = {}
        self._writer = ThreadPoolExecutor(1)
        self._writer.submit(self._pipe.send, agent)
        threading.Thread(target=self._read, name="agents", daemon=True).start()

    def start(self, job: Job) -> asyncio.Future[Returned]:
        """Cancelling the result stops the episode's process."""
        key, returned = next(self._keys), self._loop.create_future()
        if self.failure:
            returned.set_result(Returned(failure=self.failure))
            return returned
        self._running[key] = returned
        self._writer.submit(self._pipe.send, (key, job))
        returned.add_done_callback(lambda _: self._forget(key))
        return returned

    def _forget(self, key: int) -> None:
        if self._running.pop(key).cancelled() and not self.failure:
            self._writer.submit(self._pipe.send, (key, None))

    def _read(self) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            with suppress(EOFError, OSError):
                self._pipe.recv()
                self._loop.call_soon_threadsafe(self.ready.set)
                while True:
                    self._loop.call_soon_threadsafe(self._finish, *self._pipe.recv())
            self._loop.call_soon_threadsafe(self._fail, self._process.wait())

    def _finish(self, key: int, returned: Returned) -> None:
        if key in self._running and not self._running[key].done():
            self._running[key].set_result(returned)

    def _fail(self, status: int) -> None:
        self.failure = f"lost the process that loads it, with exit status {status}. See the log."
        self.ready.set()
        for key in self._running:
            self._finish(key, Returned(failure=self.failure))

    def close(self) -> None:
        """The host stops its episodes when it reads the end of its input."""
        self.failure = self.failure or "was stopped."
        self._writer.shutdown(wait=False, cancel_futures=True)
        with socket(fileno=os.dup(self._pipe.fileno())) as ours, suppress(OSError):
            ours.shutdown(SHUT_WR)
