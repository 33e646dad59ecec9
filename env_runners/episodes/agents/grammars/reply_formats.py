"""Describes the replies that a request allows, as one of xgrammar's structural tags.

The text around a thought, an answer and a call is read off the chat template.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from env_runners.prompts.chat import Chat
from env_runners.prompts.reply_text import ReplyRenderer
from env_runners.prompts.turn_delimiters import MASK, QUESTION, calling
from rewards.base.errors import InputError
from rewards.reasoning import CLOSERS, split_thought, unclosed_opener

Format = dict[str, Any]

NAME, KEY = "cohort0name", "cohort0key"
# How templates write the arguments {KEY: MASK}, by xgrammar's style for them. Gemma 4 has quotes of
# its own, for which there is none, and Cohort reads JSON in their place too.
ARGUMENTS = {
    "json": rf'\{{\s*"?{KEY}"?:\s*(?:"|<\|"\|>){MASK}(?:"|<\|"\|>)\s*\}}',
    "qwen_xml": rf"<parameter={KEY}>\s*{MASK}\s*</parameter>",
    "glm_xml": rf"<arg_key>{KEY}</arg_key>\s*<arg_value>{MASK}</arg_value>",
}
MAX_WHITESPACE = 12  # in a row, or a weak model would fill its reply with it
MARKERS = [marker for pair in CLOSERS.items() for marker in pair]
SPACE: Format = {"type": "regex", "pattern": r"[ \n]{0,3}"}


class CallText(NamedTuple):
    """A template's text for calls, with NAME in place of a tool's name."""

    style: str
    first: str  # up to the first call's arguments
    further: str | None  # from one call's arguments to the next one's, if there may be several
    end: str

    @property
    def trigger(self) -> str:
        """The text by which a reply begins to call a tool."""
        before = self.first.partition(NAME)[0].strip()
        marker = re.match(r"<[^<>\s]+>|\[[A-Z_]+\]", before)
        return marker[0] if marker else before


class ReplyFormats:
    def __init__(self, chat: Chat) -> None:
        self._chat, self._renderer = chat, ReplyRenderer(chat)

    def allowing(
        self, answer: Any, tools: Mapping[str, Any], may_answer: bool, several: bool
    ) -> Format:
        """Allow calls of `tools`, by their schemas, and maybe an answer of a schema or any text."""
        bodies = [self._calls(tools, several)] if tools else []
        if may_answer and answer is None:
            text = {"type": "any_text", "excludes": [self.call_text.trigger]}
            bodies = [_sequence(text, _optional(bodies[0]))]
        elif may_answer:
            bodies.append(
                _sequence(self._body({"content": MASK}).partition(MASK)[0], _json(answer))
            )
        return _sequence(*self._thought, {"type": "or", "elements": bodies})

    def _calls(self, tools: Mapping[str, Any], several: bool) -> Format:
        style, first, further, end = self.call_text

        def call(opening: str) -> Format:
            each = (_sequence(opening.replace(NAME, n), _json(tools[n], style)) for n in tools)
            return {"type": "or", "elements": list(each)}

        more = [{"type": "star", "content": call(further)}] if several and further else []
        return _sequence(call(first), *more, end)

    @cached_property
    def call_text(self) -> CallText:
        one = self._body(calling([(NAME, {KEY: MASK})]))
        style = next((style for style in ARGUMENTS if re.search(ARGUMENTS[style], one)), None)
        if style is None:
            raise InputError(f"no grammar describes the calls of this chat template: {one!r}.")
        first, end = re.split(ARGUMENTS[style], one)
        try:
            two = re.split(ARGUMENTS[style], self._body(calling([(NAME, {KEY: MASK})] * 2)))
        except InputError:  # It takes one call at a time.
            return CallText(style, first, None, end)
        return CallText(style, first, two[1], end)

    def _body(self, message: dict[str, Any]) -> str:
        """What the template writes for a reply, after any empty thought."""
        return split_thought(self._renderer.render(message)[0])[1].lstrip("\n")

    @cached_property
    def _thought(self) -> list[Format]:
        """A thought that the prompt opens must be closed. One may come if the template has any."""
        prompt, template = self._chat.render([QUESTION]), str(self._chat.tokenizer.chat_template)
        opened = unclosed_opener(prompt, "")
        opener = opened or next((opener for opener in CLOSERS if opener in template), "")
        if not opener or prompt.rstrip().endswith(CLOSERS[opener]):
            return []
        # gpt-oss begins a new message after its thought, and has no spaces in its headers.
        thinking = self._body({"content": MASK, "reasoning_content": "So."})
        between = thinking.removesuffix(self._body({"content": MASK}))
        rest = _sequence({"type": "any_text", "excludes": MARKERS}, CLOSERS[opener], between)
        space = [] if between else [SPACE]
        return [rest if opened else _optional(_sequence(*space, opener, rest)), *space]


def _sequence(*parts: Format | str) -> Format:
    elements = (
        {"type": "const_string", "value": p} if isinstance(p, str) else p for p in parts if p
    )
    return {"type": "sequence", "elements": list(elements)}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def _json(schema: Any, style: str = "json") -> Format:
    """A thought's marker in a string would split the reply there."""
    options = {"style": style, "max_whitespace_cnt": MAX_WHITESPACE, "excludes": MARKERS}
    return {"type": "json_schema", "json_schema": schema, **options}
