"""The `math_answer` reward: extracts the answer, and compares it with the gold by Math-Verify."""

import functools
import logging
import re
import threading
from decimal import Decimal
from typing import Any

import math_verify
import sympy

from rewards.builtin.answer_extraction import (
    bracketed,
    has_words,
    marked,
    picked_choices,
    stated_answer,
)
from rewards.builtin.gold_answers import accepted
from rewards.builtin.math_units import replace_literals, to_symbols, units_differ, without_unit
from rewards.builtin.word_answers import gold_phrase, matches_phrase
from rewards.reasoning import after_thinking
from rewards.workers.input_format_probe import text_of
from rewards.workers.truncation import cut_off

# Math-Verify's own time-outs work only in the main thread, and turn a hang into an uncounted 0.
# The worker's limit replaces them, so its warning that they are off would mislead.
for _logger in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_logger).addFilter(lambda record: "is disabled" not in str(record.msg))

_parser_lock = threading.Lock()  # the LaTeX parser's caches are shared between threads

# Math-Verify rounds to six decimal places, which makes all small numbers equal.
RELATIVE_TOLERANCE = 1e-4

_LETTERS = re.compile(r"(?:\\text\w*\{)?\(?[A-J](?:[ ,]*[A-J])*\)?\}?")
# As in `x`, `a_1`, `AB`, `f(x)`, `(x, y)`, `\angle ABC` or `\text{area}`.
_NAME = re.compile(
    r"(?:m?\\[a-zA-Z]+ ?)?(?:[a-zA-Z]|[A-Z]{2,3}|\{[a-zA-Z ]+\})?'*"
    r"(?:_\w|_\{[^{}]*\})?(?:\([\w, ]+\))?"
)
_PERCENT = re.compile(r"\s*\\?%")
# From the ways that people write to LaTeX that Math-Verify reads.
_SPELLINGS: list[tuple[str, Any]] = [
    ("\u2212", "-"),
    (r"^[\s*]+|[\s*.,;]+$", ""),
    (r"(?<!\\)\\[][()]|\\?[$\u20ac\u00a3]", ""),
    (r"(?<=\d)(?:\\[,; ]|\{,\}|,\\!|[ \u00a0\u2009\u202f])(?=\d{3}(?!\d))", ""),
    (r"\u00b0|\^\{?\\circ\}?", ""),
    (r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?![\w.])", lambda m: format(Decimal(m[0]), "f")),
    (r"\*\*", "^"),
    ("\u2260", r" \\ne "),
    ("\u2264", "<="),
    ("\u2265", ">="),
    ("\u03c0", " pi "),
    ("\u221e", r"\\infty "),
    (r"\u221a(\d+|[a-z])", r"sqrt(\1)"),
    ("\u221a", "sqrt"),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])", r"\\\1"),
]


def math_answer(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float | None]:
    """Score 1 if the marked or last stated answer equals the gold; None without gold."""
    scores: list[float | None] = []
    texts = [text_of(completion) for completion in completions]
    for text, cut, gold in zip(texts, cut_off(texts), answer, strict=True):
        verdicts = {_grade(after_thinking(text), one, cut) for one in accepted(gold)}
        scores.append(float(True in verdicts) if verdicts - {None} else None)
    return scores


def _grade(reply: str, gold: str, cut: bool) -> bool | None:
    gold, is_phrase = _gold_answer(gold)
    if _are_choices(gold):
        content = marked(reply, accept_words=False)
        content = marked(reply) if content is None else content
        picked = picked_choices(content or reply, is_marked=content is not None)
        return picked == picked_choices(gold, is_marked=True)
    if is_phrase:
        return matches_phrase(reply, gold)
    return _grade_formula(to_symbols(reply), gold, cut)


@functools.lru_cache(maxsize=64)  # A group has one gold.
def _gold_answer(gold: str) -> tuple[str, bool]:
    """Extract the answer from a gold, which may be a worked solution, and tell if it is words."""
    if words := gold_phrase(marked(gold) or gold):
        return words, True
    return marked(gold := to_symbols(gold), accept_words=False) or gold, False


def _are_choices(gold: str) -> bool:
    """Whether the gold is multiple-choice letters: `C`, `ABD` or `D, A`, but not `BAD`."""
    runs = re.findall("[A-J]{3,}", gold)
    return bool(_LETTERS.fullmatch(gold.strip())) and all(list(r) == sorted(set(r)) for r in runs)


def _grade_formula(reply: str, gold: str, cut: bool) -> bool | None:
    right, content = _value(gold) or "", marked(reply, accept_words=False)
    equations = _is_equation(right)

    def given_answer(equations: bool) -> str:
        if content is None:
            return stated_answer(reply, cut, equations) or ""
        return _value(content, equations) or ""

    # Gold `x = 4` accepts 4, but neither `2x = 4` nor `x + y = 4`.
    given = given_answer(equations or ("=" in right and _is_equation(given_answer(True))))
    # 12.5% is both 12.5 and 0.125, but only beside a number without the sign.
    try_fraction = bool(_PERCENT.search(right)) != bool(_PERCENT.search(given))
    if (numbered := replace_literals(right, given)) is None:
        return False
    right, given = numbered
    if not (golds := _parse_variants(right, try_fraction)):
        return None
    if (equations and "=" not in given) or units_differ(gold, content or reply):
        return False
    givens = _parse_variants(given, try_fraction)
    return any(_equal(one, other) for other in givens for one in golds)


def _is_equation(text: str) -> bool:
    """Whether it relates variables, as `x + y = 4` does, and doesn't just name a value."""
    sides = [side.strip(" $.") for side in re.sub(r"\\[][()]", "", text).split("=")]
    if len(sides) != 2 or any(map(_NAME.fullmatch, sides)):
        return False
    return bool(re.search(r"[a-zA-Z]", re.sub(r"\\[a-zA-Z]+|(?<=\d) ?x ?(?=\d)", "", sides[0])))


def _value(text: str, equations: bool = False) -> str | None:
    return stated_answer(text, equations=equations) if has_words(text) else text


def _parse_variants(text: str, try_fraction: bool) -> list[Any]:
    forms = {_PERCENT.sub(sign, text) for sign in ("", "/100")[: 1 + try_fraction]}
    return [value for form in forms for value in _parse(form)]


def _equal(gold: Any, given: Any) -> bool:
    if all(map(_has_two_unknowns, (gold, given))):  # Math-Verify would go by how they're arranged.
        ratio = sympy.cancel((gold.lhs - gold.rhs) / (given.lhs - given.rhs))
        if ratio.is_number and ratio.is_finite and ratio != 0:
            return True
    if not math_verify.verify(gold, given, timeout_seconds=None):
        return False
    ours, theirs = (sorted(map(abs, _numbers(value))) for value in (gold, given))
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return all(a == b or abs(a - b) <= RELATIVE_TOLERANCE * max(a, b) for a, b in pairs)


def _has_two_unknowns(value: Any) -> bool:
    sides = value.args if isinstance(value, sympy.Eq) else [None]
    scalar = all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in sides)
    return scalar and len(value.free_symbols) > 1


def _numbers(value: Any) -> list[Any]:
    """List the finite numbers in a value, which may be a tuple, set, interval or equation."""
    if isinstance(value, sympy.Expr):
        number = value.evalf() if value.is_number else None
        return [number] if number is not None and number.is_finite else []
    return [number for part in getattr(value, "args", ()) for number in _numbers(part)]


def _parse(text: str) -> list[Any]:
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    for call in reversed(list(re.finditer(r"(\\sqrt|\^)\(", text := without_unit(text.strip())))):
        if (inside := bracketed(text, call.end(), "()")) is not None:
            text = f"{text[: call.end() - 1]}{{{inside}}}{text[call.end() + len(inside) + 1 :]}"
    if re.fullmatch(r"-?(\d{1,3}(,\d{3})+|\d{1,1000})(\.\d+)?", text):
        number = text.replace(",", "")  # LaTeX would read 1,234 as a set
        return [sympy.Float(number) if "." in number else sympy.Integer(int(number))]
    with _parser_lock:
        return math_verify.parse(
            f"\\boxed{{{text}}}",
            [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
            fallback_mode="no_fallback",
            extraction_mode="first_match",
            parsing_timeout=None,
        )
