"""A server process that loads an agent, and forks once for each episode.

Forked, an episode starts in milliseconds and shares what the agent's file has loaded. In a process
of its own it can be killed, and can't hold the runner's GIL.

An episode adopts its own orphans while it lives. So any other process that comes to be the server's
child was left by an episode that has ended, and is killed.
"""

import asyncio
import gc
import inspect
import math
import os
import reprlib
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

from env_runners.episodes.agents import api_keys
from env_runners.episodes.agents.seeding import loaded_generators, seed_process
from rewards.base.process_tree import adopt_orphans, children, kill_children
from rewards.base.user_code.loading import user_traceback
from rewards.base.user_code.pickling import deserialize

KEYWORDS = ("row", "base_url", "api_key", "model", "seed")
GRACE_S = 3.0  # for an agent's `finally` blocks, before it is killed


class Job(NamedTuple):
    seed: int  # the task's
    keywords: dict[str, Any]


class Returned(NamedTuple):
    reward: float | None = None
    failure: str = ""


STOPPED = Returned(failure="was stopped.")


@dataclass
class _Child:
    key: int
    pid: int  # also of its process group
    returned: Returned | None = None
    deadline: float = math.inf

    def finish(self, returned: Returned) -> None:
        """Record the first outcome. From then on, the process only has time to clean up."""
        if self.returned is None:
            self.returned, self.deadline = returned, time.monotonic() + GRACE_S

    def stop(self, pipe: Any) -> None:
        if self.returned is None and not pipe.poll():  # or it has just returned
            self.finish(STOPPED)
            with suppress(ProcessLookupError):  # It has left its group.
                os.killpg(self.pid, signal.SIGTERM)


class _Server:
    def __init__(self, runner: Connection) -> None:
        adopt_orphans()
        self._runner, self._agent = runner, deserialize(runner.recv())
        _warm_up()
        self._generators, self._clients = loaded_generators(), api_keys.loaded_clients()
        gc.freeze()  # or each episode's collector would copy all of this process's pages
        self._shared = children()  # that loading the agent has started
        self._episodes: dict[Any, _Child] = {}  # by their pipes

    def serve(self) -> None:
        runner, episodes = self._runner, self._episodes
        self._send(None)
        while episodes or not runner.closed:
            for pipe in wait([*episodes] if runner.closed else [runner, *episodes], GRACE_S / 4):
                if pipe is runner:
                    self._take_request()
                else:
                    self._take_result(pipe)
            for pipe, child in list(episodes.items()):
                if child.deadline < time.monotonic():
                    self._end(pipe)

    def _take_request(self) -> None:
        try:
            key, job = self._runner.recv()
        except (EOFError, OSError):
            key, job = None, None
            self._runner.close()
        if job is not None:
            self._start(key, job)
            return
        for pipe, child in self._episodes.items():
            if key in (None, child.key):
                child.stop(pipe)

    def _take_result(self, pipe: Any) -> None:
        try:
            self._episodes[pipe].finish(pipe.recv())
        except (EOFError, OSError):
            self._end(pipe)

    def _start(self, key: int, job: Job) -> None:
        ours, theirs = Pipe()
        if not (pid := os.fork()):
            inherited = [self._runner, ours, *self._episodes]
            if not api_keys.takes_address(self._agent):
                api_keys.use_key(job.keywords["api_key"], self._clients)
            _run_episode(self._agent, self._generators, job, theirs, inherited)
        os.setpgid(pid, pid)
        theirs.close()
        self._episodes[ours] = _Child(key, pid)
        self._send((key, pid))

    def _end(self, pipe: Any) -> None:
        child = self._episodes.pop(pipe)
        os.kill(child.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        pipe.close()
        kill_children(self._shared | {other.pid for other in self._episodes.values()})
        crashed = Returned(failure=f"crashed its process, with exit status {status}.")
        self._send((child.key, child.returned or crashed))

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # The runner has gone, as the next read will show.
            self._runner.send(message)


def serve(descriptor: str) -> None:
    """Serve a runner, which sends `(key, job)` to start an episode and `(key, None)` to stop it.

    Answers `(key, pid)` as an episode starts, and `(key, Returned)` once its processes are gone.
    """
    try:
        _Server(Connection(int(descriptor))).serve()
    finally:
        kill_children()


def _warm_up() -> None:
    """Import the modules that OpenAI's client loads on first use, which takes about 0.3 s."""
    import openai

    with openai.OpenAI(base_url="http://127.0.0.1", api_key="none") as client:
        _ = client.chat.completions, client.responses


def _run_episode(
    agent: Any, generators: list[Any], job: Job, server: Connection, inherited: list[Any]
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        adopt_orphans()
        for pipe in inherited:
            pipe.close()
        os.register_at_fork(after_in_child=server.close)  # or a fork could hide a crash, or answer
        threading.Thread(target=_exit_with, args=(server,), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("the episode was stopped"))
        seed_process(job.seed, generators)
        loop = asyncio.Runner()
        try:
            result = _call(agent, job.keywords)
            result = loop.run(result) if inspect.iscoroutine(result) else result
            returned = Returned(_reward(result))
        except BaseException as error:
            returned = Returned(failure=f"raised:\n{user_traceback(error)}")
        sys.stdout.flush()
        server.send(returned)
        loop.close()  # Last, since it waits for the agent's tasks and threads, which may hang.
        sys.stdout.flush()
    finally:
        _exit()


def _exit_with(server: Connection) -> None:
    server.poll(None)  # The server sends nothing, so this is its end.
    _exit()


def _exit() -> NoReturn:
    """Exit and leave no process behind, even if the server is gone."""
    try:
        kill_children()
    finally:
        os._exit(1)


def _call(agent: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    parameters = inspect.signature(agent).parameters
    names = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names |= keywords.keys() - {"seed"}  # These are often passed on, to a client that has none.
    return agent(**{name: value for name, value in keywords.items() if name in names})


def _reward(result: Any) -> float | None:
    if result is None:
        return None
    if not hasattr(result, "__float__") or not math.isfinite(result):
        raise ValueError(f"It returned {reprlib.repr(result)}. Return a finite number or None.")
    return float(result)
