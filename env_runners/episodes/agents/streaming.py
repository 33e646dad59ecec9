"""Cuts a reply into deltas while it is sampled, so that they add up to the finished reply."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from env_runners.episodes.agents.replies import Delta, Logprob, SampledReply
from env_runners.episodes.tool_calls import ToolCallParser
from env_runners.prompts.turn_delimiters import shared_length
from rewards.reasoning import after_thinking, split_thought, without_markers

# What may yet turn out to be a marker, the start of a call, or part of a character.
_UNSETTLED = re.compile(r"(?:<[^<>\s]{0,24}|\[/?[A-Z_]{0,16}|\ufffd++)\Z|<\|[\w]++>\w{0,8}\Z")
_CALL_MARKER = re.compile(r"[<\[]\|?/?(?:tool|function)", re.IGNORECASE)
_HEADER = re.compile(r"\s*+(?:<\|(?:start|channel)\|>|to=|t?o?\Z)")  # of a message of gpt-oss's
_BARE_CALL = re.compile(
    r'\s*+(?:<\|python_tag\|>)?(?:\{\s*+(?:"(?:n(?:a(?:me?)?)?)?|"name"\s*+)?)?\Z'
)


def settled(text: str, stops: tuple[str, ...], parser: ToolCallParser | None) -> tuple[str, str]:
    """Return as much of an unfinished reply's thought and content as no further token changes."""
    end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
    begun = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    text = text[: min(end, len(text) - max(begun, default=0))]
    if unsettled := _UNSETTLED.search(text, max(0, len(text) - 40)):
        text = text[: unsettled.start()]
    own, attempts = parser.split(text) if parser else (text, [])
    if attempts:  # Only the text before them stays where it is.
        text = own[: shared_length(own, text)].removesuffix("<")
    if parser and (marker := _CALL_MARKER.search(text, len(split_thought(text)[0]))):
        text = text[: marker.start()]  # A parser knows a call only by what follows it.
    thought, content = split_thought(text)[0], after_thinking(text)
    if _HEADER.match(content) or (parser and _BARE_CALL.match(content)):
        content = ""
    return without_markers(thought), content.strip() if thought or parser else content.rstrip()


class DeltaTracker:
    """Remembers what has been sent of one reply."""

    def __init__(self, choice: int) -> None:
        self.choice = choice
        self.looked_at = 0  # tokens
        self._sent = {"thought": "", "content": ""}
        self.tokens = 0  # whose log-probs have been sent

    def advance(self, thought: str, content: str, logprobs: list[Logprob]) -> Iterator[Delta]:
        """`logprobs` are those from number `tokens` on."""
        kinds: tuple[Literal["thought", "content"], ...] = "thought", "content"
        for kind, text in zip(kinds, (thought, content), strict=True):
            sent = self._sent[kind]
            # Space before a text is held back, as it is dropped if a call follows.
            text = text if text.startswith(sent) else text.lstrip()
            if text != sent and text.startswith(sent):
                self._sent[kind] = text
                yield self._delta(kind, text[len(sent) :], logprobs)
                logprobs = []

    def finish(self, reply: SampledReply) -> Iterator[Delta]:
        yield from self.advance(reply.thought, reply.content, reply.logprobs[self.tokens :])
        if rest := reply.logprobs[self.tokens :]:
            yield self._delta("content", "", rest)
        for call in reply.calls:
            yield self._delta("call", "", [], call)

    def _delta(self, kind: Any, text: str, logprobs: list[Logprob], call: Any = None) -> Delta:
        self.tokens += len(logprobs)
        return Delta(self.choice, kind, text, logprobs, call)
