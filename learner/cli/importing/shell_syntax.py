"""Parses a shell script into commands, branches and loops. Words stay as they were written."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rewards.errors import InputError


def _nested(opener: str, closer: str, depth: int = 6) -> str:
    inner = f"|{_nested(opener, closer, depth - 1)}" if depth else ""
    return rf"\{opener}(?:[^{opener}{closer}]{inner})*+\{closer}"


_PARENTHESES = _nested("(", ")")
DOLLAR = rf"\$(?:{_PARENTHESES}|{_nested('{', '}')}|[A-Za-z_]\w*|[\d@*#?$!])|`[^`]*+`"
QUOTED = rf"""\$'(?:\\.|[^'\\])*+'|'[^']*+'|"(?:\\.|{DOLLAR}|[^"\\])*+\""""
_TOKEN = re.compile(
    r"(?P<blank>(?:[^\S\n]|\\\n)+|#[^\n]*)"
    r"""|(?P<heredoc><<-?[ \t]*\\?["']?(?P<end>[\w-]+)["']?)"""
    rf"|(?P<word>(?:[<>]|(?=\(\()){_PARENTHESES}"
    rf"""|(?!\d+[<>])(?:{QUOTED}|{DOLLAR}|\\.?|[^\s;|&()<>'"\\])++)"""
    r"|(?P<redirect>\d*&?[<>]+[&|]?)"
    r"|(?P<operator>;;&?|;&|&&|\|[|&]?|[;&()\n])",
    re.DOTALL,
)
_SEPARATORS = ("\n", ";", "&")
_END_OF_ARM = (";;", ";&", ";;&", "esac")


class Array(NamedTuple):
    target: str  # `name=` or `name+=`
    words: list[str]


class Command(NamedTuple):
    line: int
    words: list[str | Array]


class Chain(NamedTuple):
    line: int
    first: "Node"
    operator: str  # `&&`, `||` or a pipe
    second: "Node"


class If(NamedTuple):
    line: int
    arms: list[tuple[list["Node"], list["Node"]]]  # Each has a condition, but for `else`.


class Case(NamedTuple):
    line: int
    word: str
    arms: list[tuple[list[str], list["Node"]]]


class For(NamedTuple):
    line: int
    name: str
    words: list[str]
    body: list["Node"]


class While(NamedTuple):
    line: int
    condition: list["Node"]
    body: list["Node"]
    until: bool


class CommandGroup(NamedTuple):
    body: list["Node"]
    is_subshell: bool


class Function(NamedTuple):
    name: str
    body: "Node"


Node = Command | Chain | If | Case | For | While | CommandGroup | Function


class Token(NamedTuple):
    kind: str
    text: str
    line: int


def tokens(text: str, line: int = 1) -> Iterator[Token]:
    """Without comments. A here-document's body is one token."""
    text = re.sub(r"\\[ \t]+\n", "\\\\\n", text)  # Spaces that nobody sees were never meant.
    start, terminators = 0, list[str]()
    while start < len(text):
        if not (match := _TOKEN.match(text, start)):
            raise InputError(f"line {line} has a quote that is never closed.")
        end = match.end()
        if match["heredoc"]:
            terminators.append(match["end"])
        elif not match["blank"]:
            yield Token(str(match.lastgroup), match[0], line)
        while match[0] == "\n" and terminators:
            last = re.compile(rf"^[ \t]*{terminators.pop(0)}[ \t]*$", re.M).search(text, end)
            yield Token("heredoc", text[end : (end := last.end() if last else len(text))], line)
        start, line = end, line + text.count("\n", start, end)


def parse(text: str, line: int = 1) -> list[Node]:
    return _Parser(text, line).block()


class _Parser:
    def __init__(self, text: str, line: int) -> None:
        kept, is_target = [], False
        for token in tokens(text, line):
            if token.kind == "operator" or (token.kind == "word" and not is_target):
                kept.append(token)
            is_target = token.kind == "redirect"
        self._left = [Token("end", "", line + text.count("\n")), *reversed(kept)]

    def block(self, *ends: str) -> list[Node]:
        """Up to one of `ends`, which is left unread, or else to the end of the text."""
        nodes, line = [], self._next.line
        while self._next.text not in ends and self._next.kind != "end":
            if not self._skip(*_SEPARATORS):
                nodes.append(self._chain())
        if ends and self._next.kind == "end":
            raise InputError(f"what begins on line {line} has no `{ends[-1]}`.")
        return nodes

    @property
    def _next(self) -> Token:
        return self._left[-1]

    def _pop(self) -> str:
        return self._left.pop().text if self._next.kind != "end" else ""

    def _skip(self, *texts: str) -> bool:
        found = self._next.text in texts
        while self._next.text in texts:
            self._pop()
        return found

    def _closed_by(self, end: str) -> list[Node]:
        nodes = self.block(end)
        self._pop()
        return nodes

    def _words_until(self, end: str) -> list[str]:
        words, line = [], self._next.line
        while (word := self._pop()) != end:
            if not word:
                raise InputError(f"what begins on line {line} has no `{end}`.")
            words += [] if word in _SEPARATORS else [word]
        return words

    def _chain(self) -> Node:
        line, node = self._next.line, self._command()
        while self._next.text in ("&&", "||", "|", "|&"):
            operator = self._pop()
            self._skip("\n")
            node = Chain(line, node, operator, self._command())
        return node

    def _command(self) -> Node:
        line = self._next.line
        match first := self._pop():
            case "if":
                return self._if(line)
            case "case":
                return self._case(line)
            case "for":
                name, *words = self._words_until("do") or [""]
                return For(line, name, words[1:] if words else ['"$@"'], self._closed_by("done"))
            case "while" | "until":
                return While(line, self._closed_by("do"), self._closed_by("done"), first == "until")
            case "{" | "(":
                return CommandGroup(self._closed_by("}" if first == "{" else ")"), first == "(")
            case "[[":
                return Command(line, [first, *self._words_until("]]"), "]]"])
        if first == "function" or (self._next.text == "(" and "=" not in first):
            name = self._pop() if first == "function" else first
            self._skip("(", ")", "\n")
            return Function(name, self._command())
        command = Command(line, [self._word(first)])
        while self._next.kind == "word":
            command.words.append(self._word(self._pop()))
        return command

    def _word(self, text: str) -> str | Array:
        if self._next.text != "(" or not re.fullmatch(r"\w+\+?=", text):
            return text
        self._pop()
        return Array(text, self._words_until(")"))

    def _if(self, line: int) -> If:
        node, keyword = If(line, []), "if"
        while keyword != "fi":
            condition = [] if keyword == "else" else self._closed_by("then")
            node.arms.append((condition, self.block("elif", "else", "fi")))
            keyword = self._pop()
        return node

    def _case(self, line: int) -> Case:
        node = Case(line, "".join(self._words_until("in")), [])
        self._skip("\n")
        while self._next.text != "esac":
            patterns = [word for word in self._words_until(")") if word not in ("(", "|")]
            node.arms.append((patterns, self.block(*_END_OF_ARM)))
            if self._next.text in (";&", ";;&"):  # Falling through isn't followed, and is noted.
                node.arms[-1][1].append(Command(self._next.line, [self._next.text]))
            self._skip(*_END_OF_ARM[:-1], "\n")
        self._pop()
        return node
