"""Grades answers with reasoning-gym, some of whose graders pass an answer to `eval`."""

import os
import pickle
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import reasoning_gym

from rewards.sandbox.guest.channel import Channel, described


@cache
def _grader(task: bytes) -> Any:
    name, options = pickle.loads(task)
    return reasoning_gym.create_dataset(name, **options).score_answer


def grade_answers() -> None:
    channel = Channel()
    for task, entry, answer in (one for request in channel for one in request):
        try:
            grade, row = _grader(task), pickle.loads(entry)
        except Exception as error:
            channel.send("broken", described(error))
        else:
            channel.send(*_in_a_fork(channel, partial(grade, answer, row)))


def _in_a_fork(channel: Channel, grade: Callable[[], float]) -> tuple[str, str]:
    """Grade in a process of its own, so that nothing that an answer changes lasts."""
    incoming, outgoing = os.pipe()
    if not (child := os.fork()):
        try:
            channel.close()
            sys.addaudithook(_refuse_all_but_computing)
            os.write(outgoing, b"%r" % float(grade()))
        finally:
            os._exit(0)
    os.close(outgoing)
    os.waitpid(child, 0)
    with open(incoming, errors="replace") as result:
        text = result.read()
    return ("score", text) if text else ("error", "")


def _refuse_all_but_computing(event: str, arguments: tuple[Any, ...]) -> None:
    """Keep an answer from writing files and starting processes that would outlast it."""
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    reads = event in ("os.listdir", "os.scandir")
    if writes or (event.startswith(("os.", "subprocess.", "ctypes.")) and not reads):
        raise PermissionError(f"an answer may not use {event}")


if __name__ == "__main__":
    grade_answers()
