"""Reads the value of a Hydra override, which isn't YAML: `{a:1}` is a mapping, and `a #b` text."""

import re
from typing import Any

_TOKEN = re.compile(
    r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[\[\]{},]"""
    r"""|(?:\$\{[^{}]*+\}|\\.|[^\s\[\]{},'"])(?:\$\{[^{}]*+\}|\\.|[^\[\]{},'"])*+|\S""",
    re.DOTALL,
)
_CONSTANTS = {"null": None, "true": True, "false": False}


def read_value(text: str) -> Any:
    """Parses a constant, number, list or mapping. Anything else stays text."""
    stack = [token.strip() for token in _TOKEN.findall(text)][::-1]
    try:
        value = _value(stack)
    except (IndexError, ValueError, RecursionError):
        return text
    return text if stack else value


def _value(stack: list[str]) -> Any:
    if (token := stack.pop()) not in ("[", "{"):
        return _scalar(token)
    items: list[Any] = []
    while stack[-1] not in ("]", "}"):
        items.append(_value(stack) if token == "[" else _entry(stack))
        if stack[-1] == ",":
            stack.pop()
    stack.pop()
    return items if token == "[" else dict(items)


def _entry(stack: list[str]) -> tuple[str, Any]:
    if (token := stack.pop())[0] in "'\"":
        key, (_, rest) = token[1:-1], stack.pop().split(":", 1)
    else:
        key, rest = token.split(":", 1)
    return key.strip(), _scalar(rest.strip()) if rest.strip() else _value(stack)


def _scalar(token: str) -> Any:
    if token[0] in "'\"" and len(token) > 1:
        return token[1:-1].replace(f"\\{token[0]}", token[0])
    if token.lower() in _CONSTANTS:
        return _CONSTANTS[token.lower()]
    if re.fullmatch(r"[-+]?(0|[1-9](_?\d)*)", token):
        return int(token)
    if re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]?\d+)", token, re.IGNORECASE):
        return float(token)
    return re.sub(r"\\([\\()\[\]{}:=, ])", r"\1", token)
