"""What each API's writer does: turn an answer's deltas into events, and into a whole body."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from env_runners.episodes.agents.attempt import Attempt
from env_runners.episodes.agents.replies import Answer, Delta
from env_runners.episodes.agents.session import Session

Event = dict[str, Any]


class ReplyWriter(ABC):
    """A reply that isn't streamed goes through the same steps, and only its `body` is sent."""

    def __init__(self, session: Session, attempt: Attempt) -> None:
        self.session, self.attempt, self.request = session, attempt, attempt.request
        self.body: dict[str, Any] = {}

    @abstractmethod
    def begin(self) -> Iterator[Event]: ...

    @abstractmethod
    def add(self, delta: Delta) -> Iterator[Event]: ...

    @abstractmethod
    def end(self, answer: Answer) -> Iterator[Event]:
        """Yield the last events, and set `body`."""

    def line(self, event: Event) -> str:
        """An event's lines in the stream, up to its data."""
        return f"event: {event['type']}\ndata: "

    closing = ""  # the stream's last lines
