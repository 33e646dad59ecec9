"""Works out which commands a shell script would run, without running any.

It follows variables, arrays, functions, `source`, and the branches and loops that the text decides.
Whatever it can't follow, and each branch that it has to guess, gets a note.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Any, NamedTuple

from lark import Tree

from learner.cli.importing.shell_conditions import Truth, evaluate_test, match_pattern
from learner.cli.importing.shell_expansion import Variables, display, unknown, unknowns
from learner.cli.importing.shell_parser import parse, tokenize
from learner.settings.config_files import read_text
from rewards.base.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=(.*)", re.DOTALL)
_OVERRIDE_KEY = re.compile(r"(?<![\w./$-])[A-Za-z_]\w*+(?:\.\w++)+(?==)")
_ARITHMETIC_TARGET = re.compile(r"\b(\w++)\s*(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)")
_DECLARING = ("export", "declare", "local", "readonly", "typeset")
_NOT_FOLLOWED = {"then", "elif", "else", "fi", "do", "done", "esac", "}", ")", ";;"}
_NOT_FOLLOWED |= {"break", "continue", "return", "alias", ";&", ";;&"}


class Invocation(NamedTuple):
    """A program that the script would run, with its expanded arguments."""

    place: str
    words: list[str]
    variables: Mapping[str, list[str]]
    is_likely: bool  # False in a branch that was guessed not to run


class _Exit(Exception):
    """Ends the script."""


class _Return(Exception):
    """Leaves a function or a sourced file."""


class ShellScript:
    def __init__(self, path: Path, text: str, fixed: Mapping[str, str]) -> None:
        """Interprets `text`. Variables in `fixed` keep their value, whatever it assigns."""
        self.invocations: list[Invocation] = []
        self.mentioned: set[str] = set()  # each `a.b=` outside the comments
        self.variables = Variables(str(path), fixed)
        self._path, self._file, self._notes = path, "", list[str]()
        self._functions: dict[str, Tree] = {}
        self._scopes: list[dict[str, list[str] | None]] = []  # what local variables hide
        self._open_guesses: list[tuple[str, Truth]] = []  # the guessed branches that this is inside
        self._guessed: dict[str, set[str]] = {}  # the names that are set in each of those
        self._has_passed_overrides = False
        try:
            with suppress(_Exit):
                self._run_text(text)
        except RecursionError:
            raise InputError("it is nested too deeply, or calls itself.") from None

    @property
    def notes(self) -> list[str]:
        notes = list(dict.fromkeys(self._notes))
        for place, names in self._guessed.items():
            if used := sorted(name for name in names if "." in name or name in self.variables.used):
                notes.append(
                    f"Only running the script could decide {place}, so its branch is a guess. "
                    f"Check {', '.join(used)}, or import with VARIABLE=VALUE."
                )
        return notes

    def _place(self, line: int) -> str:
        return f"line {line}{self._file}"

    def _run_text(self, text: str) -> None:
        if re.search("[\0-\2]", text):
            raise InputError("it isn't UTF-8 text. Save it as UTF-8.")
        self.variables.count_work(len(text))
        for token in tokenize(text):
            self.mentioned.update(_OVERRIDE_KEY.findall(token))
        with suppress(_Return):
            self._run(parse(text))

    def _run(self, node: Tree[Any]) -> Truth:
        """Interprets a node of the grammar in `shell_parser`. Returns whether it succeeds."""
        self.variables.count_work(0)
        line = 0 if node.meta.empty else node.meta.line
        children: list[Any] = node.children
        match node.data, children:
            case "block", statements:
                return [Truth.TRUE, *map(self._run, statements)][-1]
            case "command", words:
                return self._command(line, words)
            case "chain", [first, "&&", second]:
                return min(before := self._run(first), self._branch(line, before, second))
            case "chain", [first, "||", second]:
                return max(before := self._run(first), self._branch(line, before.negated, second))
            case "chain", [first, _, second]:  # a pipe
                self._run(first)
                self._run(second)
            case "if", arms:
                self._choose(line, arms, lambda test: self._run(*test) if test else Truth.TRUE)
            case "case", [word, *arms]:
                self._choose(line, arms, partial(self._match_any, self.variables.text(word)))
            case "for", [name, *words, body]:
                for value in self._words(words[1:] if words else ['"$@"']):  # The first is `in`.
                    self._set(name, [value])
                    is_guess = bool(unknowns(value)) or not name.isidentifier()
                    self._branch(line, Truth.of(True, is_guess), body)
            case "while", [keyword, condition, body]:
                truth = self._run(condition)
                truth = truth.negated if keyword == "until" else truth
                self._branch(line, min(truth, Truth.LIKELY), body)
            case "subshell", [body]:
                values, result = dict(self.variables.values), self._run(body)
                self.variables.values = values
                return result
            case "function", [name, body]:
                self._functions[name] = body
        return Truth.LIKELY

    def _match_any(self, text: str, patterns: list[str]) -> Truth:
        return max(match_pattern(text, self.variables.text(one)) for one in patterns if one != "|")

    def _choose(self, line: int, arms: list[Any], decide: Callable[[list[Any]], Truth]) -> None:
        """Runs the first arm of an `if` or a `case` that holds, and any earlier one that may."""
        is_reached = Truth.TRUE
        for *condition, body in (arm.children for arm in arms):
            truth = decide(condition)
            self._branch(line, min(is_reached, truth), body)
            if (is_reached := min(is_reached, truth.negated)) is Truth.FALSE:
                return

    def _branch(self, line: int, is_taken: Truth, body: Tree) -> Truth:
        """Runs a branch. An unlikely one is run to name what it would set, and then undone."""
        if not is_taken.is_guess:
            return self._run(body) if is_taken is Truth.TRUE else Truth.LIKELY
        values = dict(self.variables.values)
        self._open_guesses.append((self._place(line), is_taken))
        result = self._run(body)
        self._open_guesses.pop()
        if is_taken is Truth.UNLIKELY:
            self.variables.values = values
        return result

    @contextmanager
    def _scope(self, *names: str) -> Iterator[None]:
        """Restores these variables on exit, and any that `local` declares meanwhile."""
        self._scopes.append({name: self.variables.values.get(name) for name in names})
        try:
            yield
        finally:
            for name, value in self._scopes.pop().items():
                self.variables.values.pop(name, None)
                self.variables.values |= {} if value is None else {name: value}

    def _words(self, words: Iterable[str | Tree]) -> list[str]:
        return [one for w in words if isinstance(w, str) for one in self.variables.words(w)]

    def _set(self, name: str, value: list[str], before: Iterable[str] = ()) -> None:
        self.variables.set(name, [*before, *value])
        if self._open_guesses:
            names = self._guessed.setdefault(self._open_guesses[0][0], set())
            names.update((name, *_OVERRIDE_KEY.findall(" ".join(value))))

    def _assign(self, word: str | Tree) -> None:
        name, index, appends, text = _assignment(word) or ("", "", "", "")
        before = self.variables.values.get(name, []) if appends else []
        if name == "IFS":
            self._notes.append("IFS wasn't followed: words were split and joined at spaces.")
        if isinstance(word, Tree):  # an array
            self._set(name, self._words(word.children[1:]), before)
        elif index:
            self._set(name, [unknown(f"${name}{index}")])
        elif name:
            self._set(name, ["".join(before[:1]) + self.variables.text(text), *before[1:]])

    def _command(self, line: int, written: list[str | Tree]) -> Truth:
        """Makes a command's assignments, then expands its words and invokes it."""
        count = next((n for n, word in enumerate(written) if not _assignment(word)), len(written))
        assignments, written = written[:count], written[count:]
        if written and written[0] in _DECLARING:
            assignments = written[1:]
        if not written or written[0] in _DECLARING:
            for word in assignments:
                if written[:1] == ["local"] and self._scopes and (parts := _assignment(word)):
                    self._scopes[-1].setdefault(parts[0], self.variables.values.get(parts[0]))
                self._assign(word)
            return Truth.of(True, is_guess=bool(re.search(r"\$\(|`", str(assignments))))
        if written[0] == "!":
            return self._command(line, written[1:]).negated
        if written[0] == "[[":
            return evaluate_test(
                [self.variables.text(str(word)) for word in written[1:-1]], patterns=True
            )
        words = self._words(written)
        with self._scope(*(parts[0] for word in assignments if (parts := _assignment(word)))):
            for word in assignments:
                self._assign(word)
            return self._invoke(line, words)

    def _invoke(self, line: int, words: list[str]) -> Truth:
        """Runs a function or a builtin, or records any other program."""
        values, place = self.variables.values, self._place(line)
        match words:
            case [name, *arguments] if name in self._functions:
                with self._scope("@"), suppress(_Return):
                    self.variables.set("@", arguments)
                    return self._run(self._functions[name])
            case ["true" | "false" | ":" as name, *_]:
                return Truth.of(name != "false")
            case ["[", *test, "]"] | ["test", *test]:
                return evaluate_test(test, patterns=False)
            case ["getopts", *_] if not values["@"]:
                return Truth.FALSE
            case ["shift", *count] if re.fullmatch("[0-9]?", number := "".join(count)):
                self._set("@", values["@"][int(number or 1) :])
            case ["set", "--", *arguments]:
                self._set("@", arguments)
            case ["unset", *names]:
                for name in filter(str.isidentifier, names):
                    self._set(name, [""])
            case ["read" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                for name in filter(str.isidentifier, names):
                    self._set(name, [unknown(f"${name}")])
            case [first, *_] if first == "let" or first.startswith("(("):
                for name in map("".join, _ARITHMETIC_TARGET.findall(" ".join(words))):
                    self._set(name, [unknown(f"${name}")])
                return Truth.UNLIKELY
            case ["return", *_] if not self._open_guesses:
                raise _Return
            case ["exit", *_] if not self._open_guesses and self._has_passed_overrides:
                raise _Exit  # An earlier one would only be a check of the environment.
            case ["source" | ".", name, *_]:
                self._source_file(place, name)
            case ["eval", *code]:
                return self._run(parse(" ".join(code), line))
            case ["cd" | "pushd", *folder] if folder != ["."]:
                self._notes.append(f"The script changes folder on {place}. Check relative paths.")
            case [first, *_] if first in _NOT_FOLLOWED:
                self._notes.append(f"`{first}` on {place} wasn't followed.")
            case [first, *_] if first not in ("echo", "printf"):
                self._record_program(line, words)
        return Truth.LIKELY

    def _record_program(self, line: int, words: list[str]) -> None:
        for shell, flag, code in zip(words, words[1:], words[2:], strict=False):
            if re.fullmatch(r"(.*/)?(ba|z)?sh", shell) and re.fullmatch(r"-\w*c", flag):
                self._run(parse(code, line))
                return
        self.variables.count_work(len(values := dict(self.variables.values)))
        is_likely = all(truth is Truth.LIKELY for _, truth in self._open_guesses)
        self.invocations.append(Invocation(self._place(line), words, values, is_likely))
        self._has_passed_overrides |= any(map(_OVERRIDE_KEY.match, words))

    def _source_file(self, place: str, name: str) -> None:
        paths = (folder / expanduser(name) for folder in (Path(), self._path.parent))  # noqa: PTH111
        try:
            if unknowns(name) or not (path := next(filter(Path.is_file, paths), None)):
                raise InputError("it wasn't found.")
            text = read_text(path)
            parse(text)
        except (InputError, OSError) as error:
            self._notes.append(
                f"{display(name)}, which {place} sources, wasn't read, so nothing that it sets is "
                f"here: {error}"
            )
            return
        outer, self._file = self._file, f" of {name}"
        self._run_text(text)
        self._file = outer


def _assignment(word: str | Tree) -> tuple[str, ...] | None:
    """An assignment's name, index, `+` and value, or None for any other word."""
    match = _ASSIGNMENT.fullmatch(str(word.children[0]) if isinstance(word, Tree) else word)
    return match.groups("") if match else None
