"""The `math_answer` reward: we find the answer, and Math-Verify compares it with the gold."""

import logging
import re
import threading
from decimal import Decimal
from typing import Any

import math_verify
import sympy

from rewards.builtin.answers import after_thinking, has_words, marked, stated
from rewards.workers.probe import text_of

# Math-Verify's own time-outs work only in the main thread, and turn a hang into an uncounted 0.
# The worker's limit replaces them, so its warning that they are off would mislead.
for _logger in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_logger).addFilter(lambda record: "is disabled" not in str(record.msg))

_parser_lock = threading.Lock()  # the LaTeX parser's caches are shared between threads


def math_answer(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float | None]:
    """1 if the marked answer, or else the last one stated, equals the gold; None without gold."""
    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        accepted = gold if isinstance(gold, list) else [gold]
        golds = [value for one in accepted for value in _parse(_gold(one))]
        given = _parse(_final(text_of(completion))) if golds else []
        is_right = math_verify.verify(golds, given, timeout_seconds=None)
        scores.append(float(is_right) if golds else None)
    return scores


def _gold(gold: Any) -> str | None:
    # str() would write 0.00001 as 1e-05, in which LaTeX sees Euler's number.
    text = format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)
    return _value(marked(text, accept_words=False) or text)


def _final(completion: str) -> str | None:
    for text in (after_thinking(completion), completion):
        if (content := marked(text, accept_words=False)) is not None:
            return _value(content)
        if value := stated(text):
            return value
    return None


def _value(text: str) -> str | None:
    return stated(text) if has_words(text) else text


def _parse(text: str | None) -> list[Any]:
    text = (text or "").replace("\u2212", "-").strip().strip("*").rstrip(".,;").strip("*")
    text = re.sub(r"^\\[(\[]|\\[)\]]$|\\?[$\u20ac\u00a3]", "", text).strip()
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
