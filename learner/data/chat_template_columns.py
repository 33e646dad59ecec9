"""Reads a row's `tools` and `chat_template_kwargs` columns, as keywords of the chat template."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from env_runners.prompts.messages import show, without_nulls
from env_runners.prompts.row_records import Message
from learner.data.chat_cells import opens_mapping, parsed
from rewards.base.errors import InputError

logger = logging.getLogger("cohort")

TOOLS, KEYWORDS = "tools", "chat_template_kwargs"
MAX_TRIALS = 1000

_SCHEMA = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}'
_PARAMETERS = ("input_schema", "inputSchema")  # as Anthropic and MCP name them
# These steer `apply_chat_template` itself, and are the run's to set.
_RESERVED = frozenset(
    {"add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}
    | {"conversation", "messages", "return_dict", "return_assistant_tokens_mask"}
)


class TemplateColumns:
    """Validates and parses one dataset's `tools` and `chat_template_kwargs` columns.

    Their cells are stored as written and read again for each row that is served, so that they
    count in the fingerprint as any other column does.
    """

    def __init__(self, needs_prompt: bool) -> None:
        self._needs_prompt = needs_prompt
        self._names: dict[str, str] = {}  # as the dataset spells them
        self._seen: set[tuple[str, str]] = set()
        self._warned = False
        self.first_uses: list[int] = []  # the rows that first have a keyword or a tool

    def find(self, columns: Iterable[str]) -> None:
        """Records how the dataset spells the two columns."""
        for name in columns:
            ours = name.strip().lower()
            if ours in (TOOLS, KEYWORDS) and (first := self._names.setdefault(ours, name)) != name:
                raise InputError(
                    f"columns {first!r} and {name!r} both give the {ours}. Rename one."
                )

    def check(
        self, index: int, row: tuple[str | list[Message], dict[str, Any], list[Any]], padded: bool
    ) -> None:
        """Refuses a row whose cells can't reach the template."""
        if not self._names:
            return
        prompt, columns, images = row
        kwargs = self.kwargs(columns, padded)
        if kwargs and self._needs_prompt and isinstance(prompt, str) and not images:
            _check_plain_prompt(prompt, kwargs)
        elif len(self.first_uses) < MAX_TRIALS:
            used = {(KEYWORDS, name) for name in kwargs}
            used |= {(TOOLS, tool["function"]["name"]) for tool in kwargs.get(TOOLS, ())}
            if not used <= self._seen:
                self._seen |= used
                self.first_uses.append(index)
        cell = columns.get(self._names.get(TOOLS, TOOLS))
        if not (TOOLS in kwargs or self._warned or _is_blank(cell)):
            self._warned = True
            logger.warning(
                "The column 'tools' holds %s, which is no schema, so prompts don't show it.",
                show(cell),
            )

    def kwargs(self, columns: Mapping[str, Any], padded: bool) -> dict[str, Any]:
        """A row's keywords for the chat template. As in TRL, `tools` among the keywords wins."""
        cells = {ours: columns.get(name) for ours, name in self._names.items()}
        keywords = _keywords(cells.get(KEYWORDS), padded)
        tools = _tools(keywords.pop(TOOLS, cells.get(TOOLS)), padded)
        return keywords | ({TOOLS: tools} if tools else {})

    def unpadded(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Removes Arrow's null padding from the two columns, so that an agent can send them on."""
        return columns | {name: without_nulls(columns[name]) for name in self._names.values()}


def _is_blank(cell: Any) -> bool:
    """Whether a cell is empty, null or NaN, as a value or as text."""
    if isinstance(cell, str):
        return cell.strip().lower() in ("", "[]", "{}", "null", "none", "nan")
    return not cell or cell != cell  # pandas has NaN there.


def _check_plain_prompt(prompt: str, kwargs: Mapping[str, Any]) -> None:
    """Refuses keywords for a string, which no template reads, unless it already shows the tools."""
    if kwargs.keys() - {TOOLS}:
        column = KEYWORDS
    elif all(_describes(prompt, tool["function"]) for tool in kwargs[TOOLS]):
        return
    else:
        column = TOOLS
    raise InputError(
        f"the prompt is a plain string, which gets no chat template, so the column {column!r} "
        "would be left out. Make it a user message with `columns: {question: prompt}`, or keep "
        f"the column for reward functions alone with `columns: {{other_{column}: {column}}}`."
    )


def _describes(prompt: str, function: Mapping[str, Any]) -> bool:
    text = str(function.get("description", "")).strip()
    forms = (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
    return function["name"] in prompt and any(form in prompt for form in forms)


def _keywords(cell: Any, null_padded: bool) -> dict[str, Any]:
    if _is_blank(cell):
        return {}
    value = parsed(cell) if isinstance(cell, str) else without_nulls(cell) if null_padded else cell
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise InputError(
            f'{KEYWORDS} is {show(cell)}. Give a mapping, such as {{"enable_thinking": false}}.'
        )
    keywords = {key: item for key, item in value.items() if item is not None}
    if reserved := keywords.keys() & _RESERVED:
        raise InputError(f"{KEYWORDS} has {min(reserved)!r}, which a row can't set. Remove it.")
    return keywords


def _tools(cell: Any, null_padded: bool) -> list[dict[str, Any]]:
    """A cell's tool schemas in OpenAI's form. Words and lists of names give none."""
    if isinstance(cell, str):
        if not opens_mapping(cell):
            return []
        if (value := parsed(cell)) is None:
            raise InputError(f"{TOOLS} is {show(cell)}, which is broken JSON. Use json.dumps.")
        return _tools(value, null_padded=False)
    if isinstance(cell, list | tuple):
        each = [_tools(item, null_padded) for item in cell if not _is_blank(item)]
        if any(each) and not all(each):
            raise InputError(f"{TOOLS} is {show(cell)}. Write every item as {_SCHEMA}.")
        return [tool for tools in each for tool in tools]
    if callable(cell):
        raise InputError(
            f"{TOOLS} holds the function {show(cell)}. Give its schema, from transformers' "
            "get_json_schema, or list it under the key tools to have it run."
        )
    if not isinstance(cell, dict):
        return []
    # A JSON file that `datasets` wrote is padded too, but there a default may really be null.
    tool = without_nulls(cell, keep=() if null_padded else ("default", "const"))
    return [_openai_schema(tool)] if tool else []


def _openai_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Puts a schema in OpenAI's form, changing nothing else, so that the prompt equals TRL's."""
    if "function" not in tool:
        own = {key: item for key, item in tool.items() if (key, item) != ("type", "function")}
        tool = {"type": "function", "function": own}
    function = tool["function"]
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(name, str) and name.strip()):
        raise InputError(
            f"{TOOLS} holds {show(function)}, which isn't a function's schema. Write it as "
            f"{_SCHEMA}, or move the column aside with `columns: {{other_tools: tools}}`."
        )
    if "arguments" in function:
        raise InputError(
            f"{TOOLS}: {name} has the key 'arguments', which templates may leave out. Name it "
            "parameters, or move the column aside with `columns: {other_tools: tools}`."
        )
    named = {"parameters" if key in _PARAMETERS else key: item for key, item in function.items()}
    return tool | {"function": named}
