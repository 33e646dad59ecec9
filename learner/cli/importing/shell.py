"""Works out which commands a shell script would run, without running any.

It follows variables, arrays, functions, `source`, and the branches and loops that the text decides.
Whatever it can't follow, and each branch that it has to guess, gets a note.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

from learner.cli.importing import shell_syntax as syntax
from learner.cli.importing.shell_conditions import Truth, holds, matches
from learner.cli.importing.shell_words import Variables, shown, unknown, unknowns
from learner.settings.config_files import read_text
from rewards.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=(.*)", re.DOTALL)
_OVERRIDE_KEY = re.compile(r"(?<![\w./$-])[A-Za-z_]\w*+(?:\.\w++)+(?==)")
_CHANGED_BY_A_SUM = re.compile(r"\b(\w++)\s*(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)")
_DECLARING = ("export", "declare", "local", "readonly", "typeset")
_NOT_FOLLOWED = {"then", "elif", "else", "fi", "do", "done", "esac", "}", ")", ";;"}
_NOT_FOLLOWED |= {"break", "continue", "return", "alias", ";&", ";;&"}


class Invocation(NamedTuple):
    place: str
    words: list[str]
    variables: Mapping[str, list[str]]
    is_likely: bool  # False in a branch that was guessed not to run


class _Exit(Exception):
    """Ends the script."""


class _Return(Exception):
    """Leaves a function or a sourced file."""


class Script:
    def __init__(self, path: Path, text: str, fixed: Mapping[str, str]) -> None:
        """`fixed` are variables that keep their value, whatever the script assigns."""
        self.invocations: list[Invocation] = []
        self.mentioned: set[str] = set()  # each `a.b=` outside the comments
        self.variables = Variables(str(path), fixed)
        self._path, self._file, self._notes = path, "", list[str]()
        self._functions: dict[str, syntax.Node] = {}
        self._scopes: list[dict[str, list[str] | None]] = []  # what local variables hide
        self._undecided: list[tuple[str, Truth]] = []  # the guessed branches that this is inside
        self._guessed: dict[str, set[str]] = {}  # the names that are set in each of those
        self._has_passed_overrides = False
        try:
            with suppress(_Exit):
                self._source(text)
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

    def _source(self, text: str) -> None:
        if re.search("[\0-\2]", text):
            raise InputError("it isn't UTF-8 text. Save it as UTF-8.")
        self.variables.spend(len(text))
        for token in syntax.tokens(text):
            self.mentioned.update(_OVERRIDE_KEY.findall(token.text))
        with suppress(_Return):
            self._block(syntax.parse(text))

    def _block(self, nodes: Iterable[syntax.Node]) -> Truth:
        """Returns whether the last one succeeds."""
        return [Truth.TRUE, *map(self._run, nodes)][-1]

    def _run(self, node: syntax.Node) -> Truth:
        self.variables.spend(0)
        match node:
            case syntax.Command():
                return self._command(node)
            case syntax.Chain(line, first, "&&", second):
                return min(before := self._run(first), self._branch(line, before, [second]))
            case syntax.Chain(line, first, "||", second):
                return max(before := self._run(first), self._branch(line, before.negated, [second]))
            case syntax.Chain(_, first, _, second):
                self._block((first, second))
            case syntax.If(line, arms):
                self._choose(line, ((self._block(test), body) for test, body in arms))
            case syntax.Case(line, word, arms):
                text, fill = self.variables.text(word), self.variables.text
                truths = ([matches(text, fill(one)) for one in patterns] for patterns, _ in arms)
                best = (max(each, default=Truth.FALSE) for each in truths)
                self._choose(line, zip(best, (body for _, body in arms), strict=True))
            case syntax.For(line, name, words, body):
                for value in self._words(words):
                    self._set(name, [value])
                    is_guess = bool(unknowns(value)) or not name.isidentifier()
                    self._branch(line, Truth.of(True, is_guess), body)
            case syntax.While(line, condition, body, until):
                truth = self._block(condition)
                self._branch(line, min(truth.negated if until else truth, Truth.LIKELY), body)
            case syntax.CommandGroup(body, is_subshell):
                values, result = dict(self.variables.values), self._block(body)
                if is_subshell:
                    self.variables.values = values
                return result
            case syntax.Function(name, body):
                self._functions[name] = body
        return Truth.LIKELY

    def _choose(self, line: int, arms: Iterable[tuple[Truth, list[syntax.Node]]]) -> None:
        is_reached = Truth.TRUE
        for truth, body in arms:
            self._branch(line, min(is_reached, truth), body)
            if (is_reached := min(is_reached, truth.negated)) is Truth.FALSE:
                return

    def _branch(self, line: int, is_taken: Truth, body: list[syntax.Node]) -> Truth:
        """An unlikely one is read too, to name what it would set, and then undone."""
        if not is_taken.is_guess:
            return self._block(body) if is_taken is Truth.TRUE else Truth.LIKELY
        values = dict(self.variables.values)
        self._undecided.append((self._place(line), is_taken))
        result = self._block(body)
        self._undecided.pop()
        if is_taken is Truth.UNLIKELY:
            self.variables.values = values
        return result

    @contextmanager
    def _scope(self, *names: str) -> Iterator[None]:
        self._scopes.append({name: self.variables.values.get(name) for name in names})
        try:
            yield
        finally:
            for name, value in self._scopes.pop().items():
                self.variables.values.pop(name, None)
                self.variables.values |= {} if value is None else {name: value}

    def _words(self, words: Iterable[str | syntax.Array]) -> list[str]:
        return [one for w in words if isinstance(w, str) for one in self.variables.words(w)]

    def _set(self, name: str, value: list[str], before: Iterable[str] = ()) -> None:
        self.variables.set(name, [*before, *value])
        if self._undecided:
            names = self._guessed.setdefault(self._undecided[0][0], set())
            names.update((name, *_OVERRIDE_KEY.findall(" ".join(value))))

    def _assign(self, word: str | syntax.Array) -> None:
        name, index, appends, text = _assignment(word) or ("", "", "", "")
        before = self.variables.values.get(name, []) if appends else []
        if name == "IFS":
            self._notes.append("IFS wasn't followed: words were split and joined at spaces.")
        if isinstance(word, syntax.Array):
            self._set(name, self._words(word.words), before)
        elif index:
            self._set(name, [unknown(f"${name}{index}")])
        elif name:
            self._set(name, ["".join(before[:1]) + self.variables.text(text), *before[1:]])

    def _command(self, command: syntax.Command) -> Truth:
        line, written = command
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
            return self._command(syntax.Command(line, written[1:])).negated
        if written[0] == "[[":
            return holds([self.variables.text(str(word)) for word in written[1:-1]], patterns=True)
        words = self._words(written)
        with self._scope(*(parts[0] for word in assignments if (parts := _assignment(word)))):
            for word in assignments:
                self._assign(word)
            return self._invoke(line, words)

    def _invoke(self, line: int, words: list[str]) -> Truth:
        values, place = self.variables.values, self._place(line)
        match words:
            case [name, *arguments] if name in self._functions:
                with self._scope("@"), suppress(_Return):
                    self.variables.set("@", arguments)
                    return self._run(self._functions[name])
            case ["true" | "false" | ":" as name, *_]:
                return Truth.of(name != "false")
            case ["[", *test, "]"] | ["test", *test]:
                return holds(test, patterns=False)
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
                for name in map("".join, _CHANGED_BY_A_SUM.findall(" ".join(words))):
                    self._set(name, [unknown(f"${name}")])
                return Truth.UNLIKELY
            case ["return", *_] if not self._undecided:
                raise _Return
            case ["exit", *_] if not self._undecided and self._has_passed_overrides:
                raise _Exit  # An earlier one would only be a check of the environment.
            case ["source" | ".", name, *_]:
                self._read(place, name)
            case ["eval", *code]:
                return self._block(syntax.parse(" ".join(code), line))
            case ["cd" | "pushd", *folder] if folder != ["."]:
                self._notes.append(f"The script changes folder on {place}. Check relative paths.")
            case [first, *_] if first in _NOT_FOLLOWED:
                self._notes.append(f"`{first}` on {place} wasn't followed.")
            case [first, *_] if first not in ("echo", "printf"):
                self._program(line, words)
        return Truth.LIKELY

    def _program(self, line: int, words: list[str]) -> None:
        for shell, flag, code in zip(words, words[1:], words[2:], strict=False):
            if re.fullmatch(r"(.*/)?(ba|z)?sh", shell) and re.fullmatch(r"-\w*c", flag):
                self._block(syntax.parse(code, line))
                return
        self.variables.spend(len(values := dict(self.variables.values)))
        is_likely = all(truth is Truth.LIKELY for _, truth in self._undecided)
        self.invocations.append(Invocation(self._place(line), words, values, is_likely))
        self._has_passed_overrides |= any(map(_OVERRIDE_KEY.match, words))

    def _read(self, place: str, name: str) -> None:
        paths = (folder / expanduser(name) for folder in (Path(), self._path.parent))  # noqa: PTH111
        try:
            if unknowns(name) or not (path := next(filter(Path.is_file, paths), None)):
                raise InputError("it wasn't found.")
            text = read_text(path)
            syntax.parse(text)
        except (InputError, OSError) as error:
            self._notes.append(
                f"{shown(name)}, which {place} sources, wasn't read, so nothing that it sets is "
                f"here: {error}"
            )
            return
        outer, self._file = self._file, f" of {name}"
        self._source(text)
        self._file = outer


def _assignment(word: str | syntax.Array) -> tuple[str, ...] | None:
    """Its name, index, `+` and value."""
    match = _ASSIGNMENT.fullmatch(word.target if isinstance(word, syntax.Array) else word)
    return match.groups("") if match else None
