"""The `a.b=value` words of a shell script, read as text. Variables and sums are filled in.

What only running it could tell, such as a command's output, stays in the value as `$...`.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from rewards.errors import InputError

MAX_VALUE = 1 << 16  # characters; a few lines can double one many times over

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_DOLLAR = rf"\$(?:{_PARENTHESES}|{_BRACES}|\w+)|`[^`]*+`"
_QUOTED = rf"""'[^']*+'|"(?:\\.|{_DOLLAR}|[^"\\])*+\""""
_WORD = re.compile(rf"""#[^\n]*|(?:{_QUOTED}|{_DOLLAR}|\\.|[^\s;|&()<>'"\\])++""", re.DOTALL)
_PIECE = re.compile(rf"{_QUOTED}|{_DOLLAR}|\\.", re.DOTALL)
_PIECE_IN_QUOTES = re.compile(rf'{_DOLLAR}|\\[$`"\\]')
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


class Script:
    """Branches aren't followed: of several values for one name, the last counts."""

    def __init__(self, text: str, fixed: Mapping[str, str]) -> None:
        self.overrides: dict[str, str] = {}
        self.repeated: set[str] = set()
        self._fixed, self._variables = fixed, {"HOME": "~", "PWD": ".", **fixed}
        for match in _WORD.finditer(re.sub(r"^(?![ \t]*#)(.*)\\[ \t]*\n", r"\1", text, flags=re.M)):
            if re.match(r"""["']?\+*[A-Za-z_][\w.]*=""", match[0]):
                name, _, value = self._expand(match[0]).partition("=")
                self._assign(name.lstrip("+"), value)

    def _assign(self, name: str, value: str) -> None:
        if len(value) > MAX_VALUE:
            raise InputError(f"{name} may be {MAX_VALUE:,} characters long at most.")
        if name not in self._fixed:
            known = self.overrides if "." in name else self._variables
            if known.get(name, value) != value:
                self.repeated.add(name)
            known[name] = value

    def _expand(self, text: str, pieces: re.Pattern[str] = _PIECE) -> str:
        size = 0

        def piece(match: re.Match[str]) -> str:
            nonlocal size
            if size > MAX_VALUE:
                return ""
            size += len(value := self._piece(match[0]))
            return value

        return pieces.sub(piece, text)

    def _piece(self, text: str) -> str:
        if text[0] == "'":
            return text[1:-1]
        if text[0] == '"':
            return self._expand(text[1:-1], _PIECE_IN_QUOTES)
        if text[0] == "\\":
            return text[1]
        if text.startswith("$(("):
            try:
                return str(
                    self._number(ast.parse(self._expand(text[3:-2]).strip(), mode="eval").body)
                )
            except (
                SyntaxError,
                ValueError,
                KeyError,
                ArithmeticError,
                RecursionError,
                MemoryError,
            ):
                return text
        if match := re.fullmatch(r"\$(\w+)|\$\{(\w+)(?::?[-=](.*))?\}", text, re.DOTALL):
            if value := self._variables.get(match[1] or match[2]):
                return value
            if match[3] is not None:
                return self._expand(match[3])
            if value is not None:
                return value
        return f"${text}" if text[0] == "`" else text

    def _number(self, node: Any) -> int:
        if isinstance(node, ast.BinOp):
            result = _OPERATORS[type(node.op)](self._number(node.left), self._number(node.right))
            if abs(result) < 2**63:
                return result
        elif isinstance(node, ast.Name):
            return int(self._variables[node.id])
        elif isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        raise ValueError("That is no arithmetic of a shell's.")
