"""Checks that a chat template supports tools, and finds the format of its calls."""

import re

from env_runners.episodes.tool_calls import (
    RESPONSE_TEMPLATES,
    Call,
    ResponseTemplateParser,
    Schemas,
    ToolCallParser,
)
from env_runners.prompts.chat import Chat, Context, Turn
from env_runners.prompts.turn_delimiters import QUESTION, calling, shared_length
from rewards.base.errors import InputError, error_context

# Each kind of value, by its type in a schema. Names are in order, as some templates sort them.
_VALUES = {
    "array": [1, "two", None],
    "boolean": True,
    "integer": 7,
    "null": None,
    "number": -0.5,
    "object": {"inner": {"flag": False}},
    "string": "two words",
}
PROBE_CALLS: list[Call] = [
    ("first_trial", _VALUES),
    ("second_trial", {"boolean": False, "string": "7"}),
]
_PARAMETERS = {"properties": {kind: {"type": kind} for kind in _VALUES}}
PROBE_SCHEMAS = {name: {"parameters": _PARAMETERS} for name, _ in PROBE_CALLS}


def find_call_parser(chat: Chat, schemas: Schemas) -> ToolCallParser:
    """Find a parser that parses the calls that the template writes, or raise InputError."""
    with error_context("tools"):
        prompt = chat.render([QUESTION])
    # Many templates leave tools or their results out in silence.
    if not all(name in prompt for name in schemas):
        raise _unsupported("doesn't describe tools")
    with error_context("tools"):
        calls, written = _render_probe(chat)
        answered = chat.append_turn(Context([0]), Turn([{"role": "tool", "content": "0result0"}]))
    ids = chat.tokenizer.encode(written, add_special_tokens=False)
    end = next((index for index, token in enumerate(ids) if token in chat.eos_ids), len(ids))
    text, closer = chat.decode(ids[:end]), chat.tokenizer.decode(ids[end : end + 1])
    own = getattr(chat.tokenizer, "response_template", None)
    parsers = [ToolCallParser()]
    parsers += [ResponseTemplateParser(known, closer) for known in RESPONSE_TEMPLATES.values()]
    if own and "tool_calls" in own["fields"]:
        parsers.insert(0, ResponseTemplateParser(own, closer))
    parser = next((parser for parser in parsers if _read_back(parser, text) == repr(calls)), None)
    if parser is None:
        raise _unsupported(
            f"writes calls in a form that Cohort can't read back ({written[-300:]!r})"
        )
    if "0result0" not in chat.tokenizer.decode(answered.ids):
        raise _unsupported("leaves out tools' results")
    return parser


def _unsupported(problem: str) -> InputError:
    return InputError(
        f"There are tools, but the model's chat template {problem}. Use a model that was trained "
        "with tools, or set chat_template."
    )


def _render_probe(chat: Chat) -> tuple[list[Call], str]:
    """Render the probe calls. Return those that the template wrote, and the reply's text."""
    try:
        written = _render_calls(chat, PROBE_CALLS)
    except InputError:  # Llama's takes one call at a time, and gpt-oss's leaves out the others.
        written = _render_calls(chat, PROBE_CALLS[:1])
    return PROBE_CALLS[: 1 + (PROBE_CALLS[1][0] in written)], written


def _render_calls(chat: Chat, calls: list[Call]) -> str:
    whole = chat.render([QUESTION, calling(calls)], add_generation_prompt=False)
    # The role's name is in the prompt. What the prompt has after that, the reply may lack.
    written = whole[shared_length(whole, chat.render([QUESTION])) :]
    opening = re.search(r"[<\[][^<>\[\]\s]*$", whole.removesuffix(written))
    return (opening[0] if opening else "") + written


def _read_back(parser: ToolCallParser, text: str) -> str | None:
    """Parse a reply's calls and return their `repr`, in which True and 1 differ."""
    try:
        calls = [call for one in parser.split(text)[1] for call in parser.parse(one, PROBE_SCHEMAS)]
    except ValueError:
        return None
    return repr(calls)
