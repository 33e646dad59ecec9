"""Decides a shell's `[ ... ]`, or guesses where only running the script could tell."""

import operator
import re
from enum import IntEnum
from fnmatch import fnmatchcase
from itertools import groupby

from learner.cli.importing.shell_expansion import unknowns, without_unknowns


class Truth(IntEnum):
    """A condition's result, known or guessed. "And" is `min`, and "or" is `max`."""

    FALSE = 0
    UNLIKELY = 1
    LIKELY = 2
    TRUE = 3

    @classmethod
    def of(cls, value: bool, is_guess: bool = False) -> "Truth":
        return cls(1 + value if is_guess else 3 * value)

    @property
    def negated(self) -> "Truth":
        return Truth(3 - self)

    @property
    def is_guess(self) -> bool:
        return self in (Truth.UNLIKELY, Truth.LIKELY)


def match_pattern(text: str, pattern: str) -> Truth:
    """Matches a `case` pattern. A command's output is guessed to match, a variable to be empty."""
    sources = unknowns(text + pattern)
    fits = "$(" in sources or fnmatchcase(without_unknowns(text), pattern)
    return Truth.of(fits, is_guess=bool(sources) and pattern != "*")


def evaluate_test(words: list[str], patterns: bool) -> Truth:
    """Evaluates `[ ... ]`, or with `patterns` `[[ ... ]]`. An unknown is guessed to be empty."""
    if "(" in words:
        return Truth.UNLIKELY
    for operators, combine in ((("||", "-o"), max), (("&&", "-a"), min)):
        if any(op in words for op in operators):
            parts = [[*part] for op, part in groupby(words, operators.__contains__) if not op]
            return combine(
                (evaluate_test(part, patterns) for part in parts), default=Truth.UNLIKELY
            )
    is_guess = bool(unknowns("".join(words)))
    match [*map(without_unknowns, words)]:
        case ["!", *_]:
            return evaluate_test(words[1:], patterns).negated
        case [text] | ["-n", text]:
            return Truth.of(bool(text), is_guess)
        case ["-z", text]:
            return Truth.of(not text, is_guess)
        case ["-e" | "-f" | "-d", _]:
            return Truth.LIKELY
        case [left, "=" | "==" | "!=" as sign, right]:
            same = fnmatchcase(left, right) if patterns else left == right
            return Truth.of(same != (sign == "!="), is_guess)
        case [left, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as sign, right]:
            if all(re.fullmatch(r"-?\d{1,18}", number) for number in (left, right)):
                return Truth.of(getattr(operator, sign[1:])(int(left), int(right)), is_guess)
    return Truth.UNLIKELY
