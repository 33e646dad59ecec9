"""Strings and messages that record how a function uses them, even if it swallows its errors."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rewards.base.user_code.isinstance_scan import MESSAGE_FIELDS


@dataclass
class Findings:
    wants_messages: bool = False
    # A string too short to have an item pretended that it had, to see what came next.
    pretended: bool = False
    # The names and files of the modules that asked whether a string is a list.
    askers: set[tuple[str, str]] = field(default_factory=set)
    read: set[str] = field(default_factory=set)  # the arguments whose messages were looked into
    searched: bool = False  # A message list was searched for a string, as in `"42" in prompt`.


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
    """A prompt or completion that records any use of it as a message list."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Record who tests for a list. `isinstance` reads this before it returns False."""
        if "list" in (caller := sys._getframe(1)).f_code.co_names:
            module = caller.f_globals.get("__name__", ""), caller.f_code.co_filename
            self.findings.askers.add(module)
        return type(self)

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
    """A character of a `Probe`, which the function may take for a message."""

    get = items = keys = values = _Watched._notice

    def __getitem__(self, key: Any) -> str:
        return self._notice() if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return self._notice() if key in MESSAGE_FIELDS else super().__contains__(key)


class WatchedMessage(dict[str, Any]):
    """A message of the argument `keyword`, which records being read."""

    def __init__(self, message: dict[str, Any], keyword: str, findings: Findings) -> None:
        super().__init__(message)
        self._keyword, self._findings = keyword, findings

    def __getitem__(self, key: str) -> Any:
        self._findings.read.add(self._keyword)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._findings.read.add(self._keyword)
        return super().__contains__(key)

    def __eq__(self, other: object) -> bool:
        self._findings.searched |= isinstance(other, str)
        return super().__eq__(other)

    def get(self, key: str, default: Any = None) -> Any:
        self._findings.read.add(self._keyword)
        return super().get(key, default)

    def __deepcopy__(self, memo: Any) -> "WatchedMessage":
        return WatchedMessage(deepcopy(dict(self), memo), self._keyword, self._findings)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


def text_of(completion: str | list[dict]) -> str:
    """Return a completion's text, whether a built-in was given a string or messages."""
    if isinstance(completion, str):
        return str(completion)
    return completion[-1].get("content") or "" if completion else ""
