"""Strings that notice being used as message lists, even if the caller swallows the error."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass
class Findings:
    wants_messages: bool = False
    # A string too short to have an item pretended that it had, to see what came next.
    pretended: bool = False


class _Watched(str):
    findings: Findings

    def __new__(cls, text: str, findings: Findings | None = None) -> Any:
        watched = super().__new__(cls, text)
        watched.findings = findings or Findings()
        return watched

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def _notice(self, *args: Any) -> NoReturn:
        self.findings.wants_messages = True
        raise TypeError("this is a string, not a list of messages")


class Probe(_Watched):
    """A prompt or completion."""

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, slice):
            return super().__getitem__(key)
        if key in (0, 1, -1) and not -len(self) <= key < len(self):
            self.findings.pretended = True
            return _Character("", self.findings)
        return _Character(super().__getitem__(key), self.findings)

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self) or 1))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __add__(self, other: Any) -> str:
        return self._notice() if isinstance(other, list) else str(self) + other


class _Character(_Watched):
    """What stands where the function may expect one message."""

    get = items = keys = values = _Watched._notice

    def __getitem__(self, key: Any) -> str:
        return self._notice() if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        is_field = key in ("role", "content", "tool_calls")
        return self._notice() if is_field else super().__contains__(key)


def text_of(completion: str | list[dict]) -> str:
    """Lets a built-in be called from a function that was given messages."""
    if isinstance(completion, str):
        return str(completion)
    return completion[-1].get("content") or "" if completion else ""
