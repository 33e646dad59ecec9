"""The key `tools`: what a model is told about them, and whether its template can carry them."""

import re
from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from env_runners.episodes.calls import RESPONSE_TEMPLATES, Call, CallReader, DeclaredReader
from env_runners.prompts.chat import Chat, Context, Turn
from env_runners.prompts.turns import QUESTION, calling, shared_length
from learner.settings.validation import Settings
from rewards.errors import InputError, blaming
from rewards.user_code.loading import load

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
TRIAL: list[Call] = [("first_trial", _VALUES), ("second_trial", {"boolean": False, "string": "7"})]
_PARAMETERS = {"properties": {kind: {"type": kind} for kind in _VALUES}}
TRIAL_SCHEMAS = {name: {"parameters": _PARAMETERS} for name, _ in TRIAL}


def load_tools(settings: Settings) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """The functions and their JSON schemas, by name."""
    functions = [load(tool) if isinstance(tool, str) else tool for tool in settings.tools]
    tools = {getattr(function, "__name__", ""): function for function in functions}
    if len(tools) < len(functions) or not all(name.isidentifier() for name in tools):
        raise InputError("tools must be functions, each with a name of its own.")
    try:
        return tools, {name: get_json_schema(tool)["function"] for name, tool in tools.items()}
    except Exception as error:  # transformers' errors for these share no base class.
        raise InputError(
            f"tools: {error}\nA tool needs type hints, and a docstring with an `Args:` section."
        ) from None


def call_reader(chat: Chat, schemas: dict[str, Any]) -> CallReader:
    """One that reads back what the template writes. Many templates leave tools out in silence."""
    with blaming("tools"):
        prompt, (calls, written) = chat.render([QUESTION]), _trial(chat)
        answered = chat.follow(Context([0]), Turn([{"role": "tool", "content": "0result0"}]))
    ids = chat.tokenizer.encode(written, add_special_tokens=False)
    end = next((index for index, token in enumerate(ids) if token in chat.eos_ids), len(ids))
    text, closer = chat.decode(ids[:end]), chat.tokenizer.decode(ids[end : end + 1])
    own = getattr(chat.tokenizer, "response_template", None)
    readers: list[CallReader] = (
        [DeclaredReader(own, closer)] if own and "tool_calls" in own["fields"] else []
    )
    readers += [CallReader(), *(DeclaredReader(t, closer) for t in RESPONSE_TEMPLATES.values())]
    reader = next((reader for reader in readers if _reads(reader, text) == repr(calls)), None)
    if not all(name in prompt for name in schemas):
        fault = "doesn't describe tools"
    elif reader is None:
        fault = f"writes tool calls in a form that Cohort can't read back ({written[-300:]!r})"
    elif "0result0" not in chat.tokenizer.decode(answered.ids):
        fault = "leaves out tools' results"
    else:
        return reader
    raise InputError(
        f"tools is set, but the model's chat template {fault}. Use a model that was trained with "
        "tools, or set chat_template."
    )


def _trial(chat: Chat) -> tuple[list[Call], str]:
    """The calls that the template writes of those it is given, and the reply with them."""
    try:
        whole = chat.render([QUESTION, calling(TRIAL)], add_generation_prompt=False)
    except InputError:  # Llama's takes one call at a time, and gpt-oss's leaves out the others.
        whole = chat.render([QUESTION, calling(TRIAL[:1])], add_generation_prompt=False)
    # The role's name is in the prompt. What the prompt has after that, the reply may lack.
    written = whole[shared_length(whole, chat.render([QUESTION])) :]
    opening = re.search(r"[<\[][^<>\[\]\s]*$", whole.removesuffix(written))
    written = (opening[0] if opening else "") + written
    return TRIAL[: 1 + (TRIAL[1][0] in written)], written


def _reads(reader: CallReader, text: str) -> str | None:
    """As text, in which True and 1 differ."""
    try:
        calls = [call for one in reader.split(text)[1] for call in reader.parse(one, TRIAL_SCHEMAS)]
    except ValueError:
        return None
    return repr(calls)
