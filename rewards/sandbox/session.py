"""What both kinds of sandbox have in common: a script that takes requests and sends replies."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rewards.sandbox.guest.channel import MARK

START_S = 120.0  # for a script's own imports


class SandboxError(RuntimeError):
    """The sandbox itself doesn't work, which says nothing of the code that it was to run."""


class Stopped(Exception):
    """The code passed a limit or ended its process, and its session is over."""


@dataclass(frozen=True)
class SandboxLimits:
    timeout_s: float  # for each reply
    memory_mb: int = 1024


class GuestReply(NamedTuple):
    kind: str
    text: str


def parse_reply(line: str) -> GuestReply | None:
    """Read a line of a script's output. A hosted sandbox may add lines that are no replies."""
    if not (found := re.fullmatch(rf"{MARK} (\w+) ?((?:[0-9a-f]{{2}})*+)\s*", line)):
        return None
    return GuestReply(found[1], bytes.fromhex(found[2]).decode(errors="replace"))


def request_line(request: Any) -> str:
    return f"{request!a}\n"


def timed_out(limits: SandboxLimits) -> Stopped:
    return Stopped(f"it took longer than {limits.timeout_s:g} s")


class SandboxSession(ABC):
    """One of the scripts in `guest`, in a sandbox of its own."""

    @abstractmethod
    def send(self, request: Any, replies: int = 1) -> None:
        """Send plain data, to which the script gives up to so many replies."""

    @abstractmethod
    def receive(self) -> GuestReply:
        """Wait for the next reply. Raises `Stopped` if none will come."""

    def pause(self) -> None:  # noqa: B027
        """Keep whatever the code left running from going on before the next request."""

    def close(self) -> None:  # noqa: B027
        """End all of its processes, and delete its files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
