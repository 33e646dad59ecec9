"""Lets a built-in wait for a service or a sandbox, outside its own time limit."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple


class GaveUp(RuntimeError):
    """A service stays unavailable. That says nothing of a completion, so it stops the run."""


class Delay(NamedTuple):
    seconds: float
    reason: str


listeners: list[Callable[[Delay], None]] = []  # A worker tells its owner, which enforces the limit.


def extend(seconds: float, reason: str = "") -> None:
    """Restart the call's time limit after so many seconds. A reason is shown as a warning."""
    for listener in listeners:
        listener(Delay(seconds, reason))


async def wait(seconds: float, reason: str) -> None:
    extend(seconds, reason)
    await asyncio.sleep(seconds)
