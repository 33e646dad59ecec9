"""Finds the text that a chat template puts between turns, by rendering dummy messages."""

import re
from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix
from typing import Any

from env_runners.prompts.messages import encodable
from env_runners.prompts.row_records import Message
from rewards.base.errors import InputError

MASK = "COHORT0REPLY"
NEAR = 200  # characters after a reply, within which it is closed; megabytes may follow
QUESTION = {"role": "user", "content": "?"}
REPLY = {"role": "assistant", "content": MASK}


def as_tool_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(calls: list[tuple[str, dict[str, Any]]]) -> Message:
    """Build an assistant message with calls. Mistral's template needs IDs of nine characters."""
    written = [{"id": f"call{n:05}"} | as_tool_call(*call) for n, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": written}


def shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (These aren't paths.)


class TurnSeparators:
    def __init__(self, tokenizer: Any, render: Callable[..., str]) -> None:
        self._tokenizer, self._render = tokenizer, render

    def _after_mark(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        text = self._render([QUESTION, *messages], add_generation_prompt)
        return encodable(text.partition(MASK)[2])

    def _added(self, text: str) -> list[int]:
        """List the added tokens in a text, which are those that aren't ordinary word pieces."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        added = self._added_tokens
        return [token for token in ids if token in added and added[token].strip()]

    @cached_property
    def _added_tokens(self) -> dict[int, str]:
        return {token: text for text, token in self._tokenizer.get_added_vocab().items()}

    @cached_property
    def _closing(self) -> str:
        """The text that follows the last reply of a chat."""
        return self._after_mark([REPLY], add_generation_prompt=False)

    def end_of_turn_ids(self, known: frozenset[int]) -> list[int]:
        """List the tokens that end a reply, with or without a call, if no `known` one does."""
        found = []
        try:
            if known.isdisjoint(self._added(self._after_mark([REPLY, QUESTION]))):
                found += self._added(self._closing)[:1]
            one, two = (
                self._added(self._after_mark([calling([("tool", {"a": MASK})] * count)], False))
                for count in (1, 2)
            )
        except InputError:  # No template, or one without calls, which only some runs need.
            return found
        # A token that closes each of two calls is part of the call.
        if one and two.count(one[-1]) == 1 and {*known, *found}.isdisjoint(one):
            found.append(one[-1])
        return found

    def unknown_closer(self) -> str | None:
        """Return the marker that ends the template's replies, if it isn't a single token."""
        try:
            marker = re.match(r"\s*(<[^<>\s]+>)", self._closing)
        except InputError:
            return None
        return marker[1] if marker and not self._added(marker[1]) else None

    def before(self, messages: list[Message], last: int, end_of_turn_ids: frozenset[int]) -> str:
        """Render the text between a reply that ends in `last` and the next, with `messages`."""
        # The real history isn't rendered, since templates rewrite it: some drop earlier reasoning.
        text = self._after_mark([REPLY, *messages])
        if last not in end_of_turn_ids:
            return text
        own, shared = self._tokenizer.decode([last]), text[: shared_length(text, self._closing)]
        if own in shared or text.startswith(own):
            return text.partition(own)[2]
        # The model has closed its turn with another token than the template would.
        first = [self._added_tokens[token] for token in self._added(text[:NEAR])[:1]]
        is_closer = first and self._added(self._closing) and text.lstrip().startswith(first[0])
        return text.partition(first[0])[2] if is_closer else text

    def before_results(
        self, results: list[Message], last: int, end_of_turn_ids: frozenset[int]
    ) -> str:
        """Render the text between a call and the next reply, with the tools' `results`."""
        named = {"name": "unknown", "tool_call_id": calling([("", {})])["tool_calls"][0]["id"]}
        results = [named | result for result in results]
        # Some templates show results only after a call, so the dummy reply has one.
        text = self._after_mark([calling([(results[0]["name"], {"a": MASK})]), *results])
        marks = (self._added_tokens.get(token, "") for token in end_of_turn_ids)
        own = min((m for m in marks if m.strip() and m in text[:NEAR]), key=text.find, default=None)
        if own is None:
            return self.before(results, last, end_of_turn_ids)
        return ("" if last in end_of_turn_ids else own) + text.partition(own)[2]
