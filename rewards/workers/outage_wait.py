"""Lets a built-in wait for an outside service without that counting against its time limit."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple


class GaveUp(RuntimeError):
    """A service stays unavailable. That says nothing of a completion, so it stops the run."""


class Delay(NamedTuple):
    seconds: float
    reason: str


listeners: list[Callable[[Delay], None]] = []  # A worker tells its owner, which enforces the limit.


async def wait(seconds: float, reason: str) -> None:
    """Sleep, and restart the call's time limit afterwards."""
    for listener in listeners:
        listener(Delay(seconds, reason))
    await asyncio.sleep(seconds)
