"""Whether a chat template can carry tools, and how it writes a call to one."""

import re
from os.path import commonprefix

from env_runners.episodes.calls import RESPONSE_TEMPLATES, Call, CallReader, DeclaredReader, Schemas
from env_runners.prompts.chat import Chat, Context, Turn
from env_runners.prompts.turns import QUESTION, calling, shared_length
from rewards.errors import InputError, blaming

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


def call_reader(chat: Chat, schemas: Schemas) -> CallReader:
    """One that reads back what the template writes. Many templates leave tools out in silence."""
    with blaming("tools"):
        prompt = chat.render([QUESTION])
    if not all(name in prompt for name in schemas):
        raise _refusal("doesn't describe tools")
    with blaming("tools"):
        calls, written = _trial(chat)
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
    if reader is None:
        raise _refusal(f"writes calls in a form that Cohort can't read back ({written[-300:]!r})")
    if "0result0" not in chat.tokenizer.decode(answered.ids):
        raise _refusal("leaves out tools' results")
    return reader


def _refusal(fault: str) -> InputError:
    return InputError(
        f"There are tools, but the model's chat template {fault}. Use a model that was trained "
        "with tools, or set chat_template."
    )


def call_opening(chat: Chat, names: list[str]) -> str:
    """What every reply starts with that calls one of these tools."""
    replies = [_written(chat, [(name, given)]) for name in names for given in ({}, {"a": 1})]
    # A tokenizer would join these to what comes next.
    return commonprefix(replies).rstrip(" \n{<")  # noqa: RUF071 (These aren't paths.)


def _trial(chat: Chat) -> tuple[list[Call], str]:
    """The calls that the template writes of those it is given, and the reply with them."""
    try:
        written = _written(chat, TRIAL)
    except InputError:  # Llama's takes one call at a time, and gpt-oss's leaves out the others.
        written = _written(chat, TRIAL[:1])
    return TRIAL[: 1 + (TRIAL[1][0] in written)], written


def _written(chat: Chat, calls: list[Call]) -> str:
    whole = chat.render([QUESTION, calling(calls)], add_generation_prompt=False)
    # The role's name is in the prompt. What the prompt has after that, the reply may lack.
    written = whole[shared_length(whole, chat.render([QUESTION])) :]
    opening = re.search(r"[<\[][^<>\[\]\s]*$", whole.removesuffix(written))
    return (opening[0] if opening else "") + written


def _reads(reader: CallReader, text: str) -> str | None:
    """As text, in which True and 1 differ."""
    try:
        calls = [call for one in reader.split(text)[1] for call in reader.parse(one, TRIAL_SCHEMAS)]
    except ValueError:
        return None
    return repr(calls)
