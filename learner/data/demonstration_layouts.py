"""Reads demonstrations in TRL's, OpenAI's, ShareGPT's or Alpaca's layout, as one kind of chat."""

from collections.abc import Mapping
from typing import Any

from env_runners.prompts.demonstrations import COMPLETION, is_trained
from env_runners.prompts.messages import show
from env_runners.prompts.row_records import Message
from env_runners.prompts.turn_delimiters import calling
from learner.data.chat_cells import chat_in, opens_mapping, parsed
from learner.data.chat_template_columns import KEYWORDS, TOOLS
from learner.data.columns import ColumnReader, HeaderNames, fold
from rewards.base.errors import InputError

# Where a row has several columns of a kind, the first counts.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction")
REPLIES = (COMPLETION, "output", "response")
INPUTS = ("input", "context")  # that go with an instruction
PASSED_ON = ("image", "images", TOOLS, KEYWORDS)
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool"}


class DemonstrationReader(ColumnReader):
    """Gives a whole chat as the prompt, or a plain string with a `completion` column."""

    def __init__(self, renames: Mapping[str, str]) -> None:
        super().__init__({})
        self._ours = {fold(ours): fold(theirs) for ours, theirs in renames.items()}
        self._found: dict[str, None] = {}
        prompts = frozenset(self._ours.get(name, name) for name in (*CHATS, *PROMPTS))
        known = prompts | {*REPLIES, *INPUTS, *self._ours.values()}
        self.header_names = HeaderNames(prompts, frozenset(), known, needs_prompt=True)

    def split(
        self, record: Any, null_padded: bool
    ) -> tuple[str | list[Message], dict[str, Any], list[Any]]:
        if isinstance(record, list):  # a chat and nothing else
            record = {"messages": record}
        if not isinstance(record, dict):
            raise InputError(f'the row is {show(record)}. Write it as {{"messages": [...]}}.')
        cells = self._renamed(record)
        own = {name: cells[name] for name in PASSED_ON if name in cells}
        prompt, columns, images = super().split(own | self._layout(cells), null_padded)
        return prompt if isinstance(prompt, str) else _checked(prompt), columns, images

    def column_names(self) -> list[str]:
        for ours, theirs in self._ours.items():
            if theirs not in self._found:
                raise InputError(self._not_found(ours))
        return super().column_names()

    def _not_found(self, ours: str) -> str:
        return (
            f"`columns` takes {ours} from {self._ours[ours]!r}, but the columns are "
            f"{show(list(self._found))}. Write it as `{{{ours}: one of these}}`."
        )

    def _renamed(self, record: dict[Any, Any]) -> dict[str, Any]:
        """Returns the cells that have a value. A column that the user chose has no rival."""
        cells = {fold(str(name)): value for name, value in record.items()}
        self._found |= dict.fromkeys(cells)
        chosen = {ours: cells.get(theirs) for ours, theirs in self._ours.items()}
        rivals = {*self._ours.values()}
        for kind, others in ((CHATS, REPLIES), (PROMPTS, ()), (REPLIES, ())):
            rivals |= {*kind, *others} if chosen.keys() & kind else set()
        cells = {name: value for name, value in cells.items() if name not in rivals} | chosen
        return {name: value for name, value in cells.items() if value is not None and value != ""}

    def _layout(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        chat, asks, reply = (
            next((name for name in names if name in cells), None)
            for names in (CHATS, PROMPTS, REPLIES)
        )
        system = [{"role": "system", "content": cells["system"]}] if "system" in cells else []
        if chat and not (asks and reply):
            messages = _messages(cells[chat], chat)
            if reply and _role(messages[-1]) != "assistant":
                messages += _replies(cells[reply])
        elif not (asks and reply):
            raise InputError(self._no_layout(cells, asks))
        elif _is_chat(cells[asks]):
            # As in TRL, replies inside the prompt are examples, and aren't trained on.
            asked = [m | {"weight": 0} for m in _messages(cells[asks], asks)]
            messages = asked + _replies(cells[reply])
        elif asks == "prompt":
            return _plain(cells[asks], cells[reply], bool(system))
        else:
            extra = [cells[name] for name in INPUTS if name in cells]
            question = "\n\n".join(_text(part, asks) for part in (cells[asks], *extra))
            messages = [*_history(cells), {"role": "user", "content": question}]
            messages += _replies(cells[reply])
        return {"prompt": messages if _role(messages[0]) == "system" else system + messages}

    def _no_layout(self, cells: Mapping[str, Any], asks: str | None) -> str:
        if missing := [ours for ours, theirs in self._ours.items() if theirs not in self._found]:
            return self._not_found(missing[0])
        if asks and self._found.keys() & {*REPLIES, *(self._ours.get(name) for name in REPLIES)}:
            return "it has no reply. Fill it in or remove the row."
        likely = next((name for name in ("solution", "answer") if name in cells), "NAME")
        yours = f"completion: {likely}" if asks else "question: NAME, completion: NAME"
        return (
            f"it has {'no reply' if asks else 'no chat and no prompt'}; its columns are "
            f"{show(list(cells))}. Give messages, or prompt and completion, or name yours with "
            f"`{{source: ..., columns: {{{yours}}}}}`."
        )


def _text(cell: Any, name: str) -> str:
    if isinstance(cell, bool) or not isinstance(cell, str | int | float) or cell != cell:
        raise InputError(f"the {name} is {show(cell)}. Give text or a list of messages.")
    return str(cell)


def _plain(prompt: Any, completion: Any, has_system: bool) -> dict[str, Any]:
    if has_system or _is_chat(completion):
        raise InputError(
            "the prompt is a plain string, which gets no chat template, but the row has messages "
            "too. Make it a user message with `columns: {question: prompt}`."
        )
    return {"prompt": prompt, COMPLETION: _text(completion, COMPLETION)}


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list | tuple | dict) or chat_in(cell) is not None


def _replies(cell: Any) -> list[Message]:
    if _is_chat(cell):
        return _messages(cell, COMPLETION)
    return [{"role": "assistant", "content": _text(cell, COMPLETION)}]


def _history(cells: Mapping[str, Any]) -> list[Message]:
    """Reads Alpaca's earlier turns, which are pairs of a question and its reply."""
    pairs = cells.get("history", [])
    pairs = parsed(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError(f"history is {show(cells['history'])}. Give [question, reply] pairs.")
    roles = "user", "assistant"
    return [{"role": r, "content": text} for p in pairs for r, text in zip(roles, p, strict=True)]


def _role(message: Message) -> str:
    return fold(str(message.get("role")))


def _messages(cell: Any, name: str) -> list[Message]:
    items = chat_in(cell) or ([cell] if isinstance(cell, dict) else cell)
    if not (isinstance(items, list | tuple) and items and all(isinstance(m, dict) for m in items)):
        raise InputError(
            f"the column {name!r} has {show(cell)}. Give a list of "
            '{"role": "user", "content": "..."}.'
        )
    return [*map(_standard_message, items)]


def _standard_message(message: Message) -> Message:
    if message.get("role") is not None or message.get("from") is None:
        calls = message.get("tool_calls") or message.get("function_call")  # OpenAI's older name
        role = ROLES.get(_role(message), message.get("role"))
        return message | {"role": role} | ({"tool_calls": calls} if calls else {})
    speaker, value = fold(str(message["from"])), message.get("value")
    own = {key: item for key, item in message.items() if key not in ("from", "value")}
    own |= {"role": ROLES.get(speaker, speaker), "content": value}
    if speaker != "function_call":
        return own
    calls = parsed(value) if isinstance(value, str) else value
    return own | {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}


def _checked(messages: list[Message]) -> list[Message]:
    """Puts calls and results in the form that episodes have, and refuses a chat with no reply."""
    checked, asked = [], False
    unanswered: dict[Any, tuple[str, Any]] = {}  # the latest reply's calls
    for message in messages:
        weight = message.pop("weight", message.pop("train", 1))
        if message["role"] == "assistant":
            if weight not in (0, 1):
                raise InputError(f"a reply has weight {show(weight)}. Give 0 or 1.")
            unanswered = _pop_calls(message)
            message = (calling([*unanswered.values()]) if unanswered else {}) | message
            # A greeting before the first question is no reply to anything.
            message |= {} if weight and asked else {"weight": 0}
        elif message["role"] == "tool":
            key = message.get("tool_call_id")
            key = key if isinstance(key, str) and key in unanswered else next(iter(unanswered), "")
            name = unanswered.pop(key)[0] if key in unanswered else message.get("name")
            message = {"role": "tool", "content": message["content"]}
            message |= {"name": name} if name else {}
        asked |= message["role"] not in ("system", "developer", "assistant")
        checked.append(message)
    if not any(map(is_trained, checked)):
        raise InputError(
            "it has no assistant message after a user's, so there is nothing to learn. Add the "
            "reply or remove the row."
        )
    return checked


def _pop_calls(message: Message) -> dict[Any, tuple[str, Any]]:
    """Takes a reply's calls out of it. Returns them by their ids, or else by their places."""
    given = message.pop("tool_calls", None) or []
    if isinstance(given, str) and (value := parsed(given)) is not None:
        given = value
    calls: dict[Any, tuple[str, Any]] = {}
    for place, one in enumerate(given if isinstance(given, list | tuple) else [given]):
        call, own = _call(one), one.get("id")
        calls[own if isinstance(own, str) and own not in calls else place] = call
    return calls


def _call(call: Any) -> tuple[str, dict[str, Any]]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(name := function.get("name"), str) and name:
        arguments = function.get("arguments", function.get("parameters")) or {}
        if isinstance(arguments, str) and opens_mapping(arguments):
            arguments = parsed(arguments)
        if isinstance(arguments, dict):
            return name, arguments
    raise InputError(
        f"a reply has the tool call {show(call)}. Write it as "
        '{"type": "function", "function": {"name": "...", "arguments": {...}}}.'
    )
