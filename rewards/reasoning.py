"""Separates a model's reasoning from its reply, by the markers of the common model families."""

import re
from bisect import bisect_right
from collections.abc import Mapping

from rewards.tool_call_syntax import Span, find_calls

CLOSERS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
}
_MARKER = re.compile("|".join(re.escape(marker) for pair in CLOSERS.items() for marker in pair))
# gpt-oss begins a new message for its reply.
_REPLY_HEADER = re.compile(r"^(<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def find_thought(text: str, calls: Mapping[int, Span]) -> tuple[int, int | None]:
    """Return where the last closed thought ends, and where an unclosed one after it begins.

    A marker in one of the `calls` is part of an argument. The chat template may have opened the
    thought.
    """
    markers = {match.start(): match[0] for match in _MARKER.finditer(text)}
    last_closer = max((at for at, marker in markers.items() if marker not in CLOSERS), default=0)
    starts = [*sorted(calls), len(text)]
    end, unclosed, read = 0, None, 0
    for at in sorted({*markers, *calls}):
        if at < read:
            continue
        if at in calls:
            # A draft that a thought gave up seems to run on to the end of the real call.
            runs_on = max(last_closer, starts[bisect_right(starts, at)]) < calls[at].end
            read = read if unclosed is not None and runs_on else calls[at].end
        elif markers[at] not in CLOSERS:
            end, unclosed = at + len(markers[at]), None
        elif unclosed is None:
            unclosed = at
    return end, unclosed


def split_thought(text: str) -> tuple[str, str]:
    """Split a text at the last thought's end. The reply is empty if a thought is still open."""
    if not _MARKER.search(text):
        return "", text
    end, unclosed = find_thought(text, find_calls(text))
    return (text[:end], text[end:]) if unclosed is None else (text, "")


def after_thinking(text: str) -> str:
    return _REPLY_HEADER.sub("", split_thought(text)[1])


def without_markers(thought: str) -> str:
    return _MARKER.sub("", thought).strip()


def is_one_thought_and_a_reply(text: str) -> bool:
    thought = split_thought(text)[0].lstrip()
    thought = next((thought.removeprefix(o) for o in CLOSERS if thought.startswith(o)), thought)
    return len(_MARKER.findall(thought)) == 1 and bool(after_thinking(text).strip())


def unclosed_opener(prompt: str, reply: str) -> str:
    """Return the thought opener that `prompt` ends in, or "" if `reply` clearly closes it."""
    opener = next((opener for opener in CLOSERS if prompt.rstrip().endswith(opener)), "")
    if not opener or (at := reply.find(CLOSERS[opener])) < 0:
        return opener
    # A closer inside a call doesn't show that a thought was open.
    return opener if any(start < at < call.end for start, call in find_calls(reply).items()) else ""
