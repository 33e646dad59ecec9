"""Parses chats and mappings that a cell holds as text: JSON, or Python's repr from pandas."""

import ast
import re
from typing import Any

import jiter

from env_runners.prompts.messages import show
from rewards.base.errors import InputError

_OPENS_MAPPING = re.compile(r"""\s*(?:array)?(?:[\[("']\s*)*\{""")
_QUOTE = r"""\\*["'\u201c\u201d\u2018\u2019]*"""
_ROLE_KEY = re.compile(
    rf"\b(?:role|from){_QUOTE}\s*:\s*{_QUOTE}\s*(?:system|developer|user|human|assistant|gpt)\b",
    re.IGNORECASE,
)
_CONTENT_KEY = re.compile(rf"\b(?:content|value|parts|text){_QUOTE}\s*:", re.IGNORECASE)
_CHAT_KEYS = ("messages", "conversations", "conversation", "prompt")


def opens_mapping(text: str) -> bool:
    """Whether the text starts as a mapping or a list of mappings does."""
    return _OPENS_MAPPING.match(text) is not None


def parsed(text: str) -> Any:
    """Parses JSON or a Python literal. Returns None if the text is neither."""
    try:
        value = jiter.from_json(text.encode())
    except ValueError:
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return parsed(value) if isinstance(value, str) else value  # It was encoded twice.


def holds_chat(cell: Any) -> bool:
    """Whether a cell is a chat with a user's message, as a list or as text."""
    if isinstance(cell, str):
        cell = parsed(cell) if opens_mapping(cell) else None
    return isinstance(cell, list | tuple) and any(
        isinstance(item, dict) and item.get("role", item.get("from")) in ("user", "human")
        for item in cell
    )


def chat_in(cell: Any) -> list[Any] | None:
    """Parses a cell whose whole text is a chat into unchecked messages, or returns None."""
    if not (isinstance(cell, str) and opens_mapping(cell)):
        return None
    if not (_ROLE_KEY.search(cell) and _CONTENT_KEY.search(cell)):
        return None
    if (value := parsed(cell)) is None:
        if _has_prose_after(cell):
            return None
        raise InputError(
            f"{show(cell)} looks like a chat, but is neither JSON nor a Python list. Write it "
            "with json.dumps."
        )
    if isinstance(value, dict) and (key := next((k for k in _CHAT_KEYS if k in value), None)):
        if len(value) > 1:
            raise InputError(
                f"{show(cell)} holds a chat under {key!r}, beside other keys. Give each key a "
                "column of its own."
            )
        value = value[key]
    items = list(value) if isinstance(value, list | tuple) else [value]
    return items if any(map(_is_message, items)) else None


def _is_message(item: Any) -> bool:
    if isinstance(item, str):
        return opens_mapping(item)
    if isinstance(item, list):
        return any(map(_is_message, item))
    return isinstance(item, dict) and any(str(key).lower() in ("role", "from") for key in item)


def _has_prose_after(text: str) -> bool:
    """Whether the chat is only quoted, as by a prompt that asks for its summary."""
    end = re.search(r"""["']\s*\}\s*\]?(?=\s*[^\s,\]{}])""", text)
    return end is not None and parsed(text[: end.end()]) is not None
