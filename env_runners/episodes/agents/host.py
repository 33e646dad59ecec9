"""A process that has loaded an agent, and forks once for each episode.

Forked, an episode starts in milliseconds and shares what the agent's file has loaded. In a process
of its own it can be killed, and can't hold the runner's lock on the interpreter.
"""

import asyncio
import gc
import inspect
import math
import os
import random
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

from rewards.user_code.loading import user_traceback
from rewards.user_code.shipping import thaw

KEYWORDS = ("row", "base_url", "api_key", "model")
GRACE_S = 3.0  # for an agent's `finally` blocks, before it is killed


class Job(NamedTuple):
    seed: int
    keywords: dict[str, Any]


class Returned(NamedTuple):
    reward: float | None = None
    failure: str = ""


@dataclass
class _Child:
    key: int
    pid: int  # also of its process group
    deadline: float = math.inf

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):  # The group goes with its last member.
            os.killpg(self.pid, number)


def serve(descriptor: str) -> None:
    """Takes `(key, job)`, or `(key, None)` to stop one. Answers `(key, Returned)`."""
    runner = Connection(int(descriptor))
    agent = thaw(runner.recv())
    _warm_up()
    runner.send(None)
    children: dict[Any, _Child] = {}
    while children or not runner.closed:
        for pipe in wait([*children] if runner.closed else [runner, *children], GRACE_S / 4):
            if pipe is not runner:
                child = children.pop(pipe)
                returned = _collect(pipe, child)
                with suppress(OSError):  # The runner has gone, as the next read will show.
                    runner.send((child.key, returned))
                continue
            try:
                key, job = runner.recv()
            except (EOFError, OSError):
                key, job = None, None
                runner.close()
            if job is not None:
                ours, theirs = Pipe()
                if not (pid := os.fork()):
                    _be_episode(agent, job, theirs, [runner, ours, *children])
                os.setpgid(pid, pid)
                theirs.close()
                children[ours] = _Child(key, pid)
            for child in children.values() if job is None else ():
                if key in (None, child.key) and child.deadline == math.inf:
                    child.deadline = time.monotonic() + GRACE_S
                    child.signal(signal.SIGTERM)
        for child in children.values():
            if child.deadline < time.monotonic():
                child.signal(signal.SIGKILL)


def _warm_up() -> None:
    """The stock client loads a third of a second's worth of modules when it is first used."""
    import openai

    with openai.OpenAI(base_url="http://127.0.0.1", api_key="none") as client:
        _ = client.chat.completions
    gc.freeze()  # or each episode's collector would copy all of this process's pages


def _collect(pipe: Any, child: _Child) -> Returned:
    returned = None
    with suppress(EOFError, OSError), pipe:
        returned = pipe.recv()
    child.signal(signal.SIGKILL)  # with whatever it has left running
    status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    return returned or Returned(failure=f"crashed its process, with exit status {status}.")


def _be_episode(agent: Any, job: Job, host: Connection, inherited: list[Any]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for pipe in inherited:
            pipe.close()
        threading.Thread(target=_end_with, args=(host,), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("the episode was stopped"))
        _seed(job.seed)
        try:
            returned = Returned(_reward(_call(agent, job.keywords)))
        except BaseException as error:
            returned = Returned(failure=f"raised:\n{user_traceback(error)}")
        sys.stdout.flush()
        host.send(returned)
    finally:
        os._exit(1)


def _end_with(host: Connection) -> None:
    host.poll(None)  # The host sends nothing, so this is its end.
    os.killpg(0, signal.SIGKILL)


def _seed(seed: int) -> None:
    """Left alone, every fork would draw the same numbers from NumPy and torch."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _call(agent: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    parameters = inspect.signature(agent).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    result = agent(**{k: v for k, v in keywords.items() if takes_all or k in parameters})
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _reward(result: Any) -> float | None:
    if result is None:
        return None
    if not hasattr(result, "__float__") or not math.isfinite(result):
        raise ValueError(f"It returned {reprlib.repr(result)}. Return a finite number or None.")
    return float(result)
