"""Tells a model's reasoning from its reply, by the markers of the common families."""

import re

CLOSERS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
}
# gpt-oss begins a new message for its reply.
_REPLY_HEADER = re.compile(r"^(<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def split_thought(text: str) -> tuple[str, str]:
    """All up to the last thought's end, and the rest, which is empty if the thought has no end.

    The chat template may have opened the thought.
    """
    ends = (text.rfind(closer) + len(closer) for closer in CLOSERS.values() if closer in text)
    end = max(ends, default=0)
    if any(opener in text[end:] for opener in CLOSERS):
        return text, ""
    return text[:end], text[end:]


def after_thinking(text: str) -> str:
    return _REPLY_HEADER.sub("", split_thought(text)[1])


def without_markers(thought: str) -> str:
    for marker in (marker for pair in CLOSERS.items() for marker in pair):
        thought = thought.replace(marker, "")
    return thought.strip()


def is_one_thought_and_a_reply(text: str) -> bool:
    thought = split_thought(text)[0].lstrip()
    thought = next((thought.removeprefix(o) for o in CLOSERS if thought.startswith(o)), thought)
    markers = sum(thought.count(marker) for pair in CLOSERS.items() for marker in pair)
    return markers == 1 and bool(after_thinking(text).strip())


def left_open(prompt: str, reply: str) -> str:
    """The opener that `prompt` ends in, if `reply` never closes it. Otherwise nothing."""
    unclosed = (opener for opener, closer in CLOSERS.items() if closer not in reply)
    return next((opener for opener in unclosed if prompt.rstrip().endswith(opener)), "")
