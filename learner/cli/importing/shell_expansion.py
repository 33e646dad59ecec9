"""Expands a shell word's variables and arithmetic, and splits it as a shell would.

What only running the script could tell, such as a command's output, stays in the text as an
`unknown`, through any number of variables.
"""

import ast
import operator
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from learner.cli.importing.shell_parser import DOLLAR, QUOTED, tokenize
from rewards.base.errors import InputError

MAX_VALUE = 1 << 16  # characters; a few lines can double one many times over
MAX_WORK = 1 << 23  # characters in all, since loops and functions repeat lines

_BREAK = "\1"  # separates words
_QUOTES = "\2"  # marks a quoted word, which stays even if it is empty
_UNKNOWN = re.compile("\0([0-9a-f]*)\0")
_PIECE = re.compile(rf"{QUOTED}|{DOLLAR}|\\.", re.DOTALL)
_PIECE_IN_QUOTES = re.compile(rf'{DOLLAR}|\\[$`"\\\n]')
_VARIABLE = re.compile(
    r"(?P<count>#(?=.*@))?(?P<name>\w+|[@*#])(?:\[(?P<index>[@*]|\d{1,9})\])?"
    r"(?:(?P<colon>:?)(?P<operator>[-=+?])(?P<word>.*))?",
    re.DOTALL,
)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: operator.mod,
}


def unknown(source: str) -> str:
    """A placeholder for an unknown value. It is hex, so splitting and quoting leave it whole."""
    return f"\0{source[:40].encode().hex()}\0"


def display(text: str) -> str:
    """The text for a message, with each unknown as the script wrote it."""
    return _UNKNOWN.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def without_unknowns(text: str) -> str:
    return _UNKNOWN.sub("", text)


def unknowns(text: str) -> str:
    """Lists the unknowns in `text` for a message. Empty if it has none."""
    return ", ".join(dict.fromkeys(display(match[0]) for match in _UNKNOWN.finditer(text)))


class Variables:
    """A script's variables, each held as an array. Its arguments are `@`."""

    def __init__(self, script: str, fixed: Mapping[str, str]) -> None:
        self.values = {"HOME": ["~"], "PWD": ["."], "0": [script], "BASH_SOURCE": [script]}
        self.values |= {name: [value] for name, value in fixed.items()}
        numbered = range(1, 1 + max((n for n in range(10) if str(n) in fixed), default=0))
        self.values["@"] = [fixed.get(str(n), unknown(f"${n}")) for n in numbered]
        self.used: set[str] = set()
        self._fixed, self._work = fixed, 0

    def set(self, name: str, value: list[str]) -> None:
        if sum(map(len, value)) + len(value) > MAX_VALUE:
            raise InputError(f"{name} may be {MAX_VALUE:,} characters long at most.")
        if name not in self._fixed:
            self.values[name] = value

    def words(self, word: str) -> list[str]:
        """Expands a word, and splits the result."""
        return [one.replace(_QUOTES, "") for one in self._expand(word).split(_BREAK) if one]

    def text(self, word: str) -> str:
        """Expands a word without splitting it, as on the right of an assignment."""
        return self._expand(word, split=False).replace(_BREAK, " ").replace(_QUOTES, "")

    def count_work(self, characters: int) -> None:
        """Counts a step towards `MAX_WORK`, and refuses a script that exceeds it."""
        self._work += characters + 40
        if self._work > MAX_WORK:
            raise InputError("it repeats too much to follow. Keep only what starts verl.")

    def _expand(self, text: str, split: bool = True, pieces: re.Pattern[str] = _PIECE) -> str:
        def piece(match: re.Match[str]) -> str:
            self.count_work(len(value := self._piece(match[0], split)))
            return value

        self.count_work(len(text))
        return pieces.sub(piece, text)

    def _piece(self, text: str, split: bool) -> str:
        if text[0] == "'":
            return _QUOTES + text[1:-1]
        if text.startswith("$'"):
            return unknown("$'...'") if "\\" in text else _QUOTES + text[2:-1]
        if text[0] == '"':
            is_array = "@" in text and re.fullmatch(DOLLAR, text[1:-1])  # It may have no words.
            return _QUOTES * (not is_array) + self._expand(text[1:-1], False, _PIECE_IN_QUOTES)
        if text[0] == "\\":
            return text[1].replace("\n", "")
        if text.startswith("$(("):
            return self._arithmetic(text)
        if text.startswith(("$(", "`")):
            return _split(self._output(text.removeprefix("$")[1:-1]), split)
        match = _VARIABLE.fullmatch(text[2:-1] if text[1] == "{" else text[1:])
        return self._variable(match, split) if match else unknown(text)

    def _variable(self, match: re.Match[str], split: bool) -> str:
        name, index, operator = match["name"], match["index"] or "0", match["operator"]
        self.used.add(name)
        if name in ("@", "*", "#"):
            name, index = "@", name
        elif name.isdecimal() and name != "0":
            name, index = "@", str(int(name[:9]) - 1)
        items = self.values.get(name, [])
        if match["count"] or index == "#":
            whole = all("=" in item for item in items if unknowns(item))
            return str(len(items)) if whole else unknown(f"${name}")
        items = items[int(index) : int(index) + 1] if index.isdecimal() else items
        is_set = any(items) if match["colon"] else bool(items)
        if operator == "+" and not is_set:
            return ""
        if operator == "+" or (operator in ("-", "=") and not is_set):
            if operator == "=":
                self.set(name, [self.text(match["word"])])
            word = match["word"]
            if split:  # Spaces outside its quotes part words too.
                word = re.sub(rf"({QUOTED}|{DOLLAR})|\s+", lambda part: part[1] or _BREAK, word)
            return self._expand(word, split)
        if not items and (index.isdecimal() or name not in self.values):
            return unknown(f"${match['name']}")
        if index == "@" and not split:
            return _BREAK.join(_QUOTES + item for item in items)
        return _split(" ".join(items), split)

    def _output(self, command: str) -> str:
        """The output of `$(command)`, known only for those that find a script's own folder."""
        found = [str(t) for t in tokenize(command) if t.type == "WORD" and t != "/dev/null"]
        match [word for word in found if not word.startswith("-")]:
            case []:
                return ""
            case ["pwd"]:
                return "."
            case ["dirname", path] if not unknowns(path := self.text(path)):
                return posixpath.dirname(path) or "."
            case ["realpath" | "readlink", path] | ["cd", path, "pwd"]:
                return self.text(path)
        return unknown(f"$({found[0]} ...)")  # Its arguments may be secret.

    def _arithmetic(self, text: str) -> str:
        try:
            return str(self._evaluate(ast.parse(self.text(text[3:-2]).strip(), mode="eval").body))
        except InputError:
            raise
        except (SyntaxError, ValueError, LookupError, ArithmeticError, MemoryError):
            return unknown(text)

    def _evaluate(self, node: Any) -> int:
        if isinstance(node, ast.BinOp):
            result = _OPERATORS[type(node.op)](
                self._evaluate(node.left), self._evaluate(node.right)
            )
            if abs(result) < 2**53:
                return result
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -self._evaluate(node.operand)
        elif isinstance(node, ast.Name):
            self.used.add(node.id)
            return int(self.values[node.id][0])
        elif isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        raise ValueError("This isn't shell arithmetic.")


def _split(text: str, split: bool) -> str:
    return re.sub(r"\s+", _BREAK, text) if split else text
