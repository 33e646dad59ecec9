"""Grades an answer that is a word or a short phrase, such as "even" or "no solution"."""

import re

from rewards.builtin.answer_extraction import ANNOUNCEMENT, FUNCTIONS, PRODUCT, marked

MAX_PLAIN_WORDS = 3  # Longer gold is prose with no answer in it, unless it is marked as text.

_MARKUP = re.compile(r"\\(?:text\w*|math[a-z]{2}|mbox|operatorname)|\\[][()]|[{}*$\"`()]")
_PHRASE = re.compile(r"[^\W\d_]+(?:(?:['-]|,? )[^\W\d_]+)*")
# Two letters without a vowel are variables too.
_FORMULA = re.compile(
    rf"[a-zA-Z]|[^\Waeiou]{{2}}|{PRODUCT}|(?:{FUNCTIONS})(?: [a-z])?|[a-z](?:[ ,-]+[a-z])+", re.A
)
# What may follow the answer, as against "yes or no" and "yes, no".
_AFTER = r"\s*$|\s*[\n.!;:]|,? (?:because|since|as)\b|, (?!or\b|and\b|but\b|maybe\b)\S+ \S"


def gold_phrase(gold: str) -> str | None:
    """Return the gold's words, or None if it is a formula or long prose."""
    words, is_text = _plain(gold), re.fullmatch(r"\W*\\(?:text\w*|mbox)\{[^{}]*\}\W*", gold)
    words = words.removesuffix(".")
    if not _PHRASE.fullmatch(words) or len(words) == 1:
        return None
    if not is_text and (_FORMULA.fullmatch(words) or re.search(r"\w\W*[(*]\W*\w", gold)):
        return None
    return words if is_text or len(words.split()) <= MAX_PLAIN_WORDS else None


def matches_phrase(reply: str, words: str) -> bool:
    """Whether the reply marks those words, announces them as its answer, or begins with them."""
    given = marked(reply)
    given = ANNOUNCEMENT.split(reply if given is None else given)[-1]
    return bool(re.match(rf"{re.escape(words.casefold())}(?:{_AFTER})", _plain(given).casefold()))


def _plain(text: str) -> str:
    return re.sub(r"(?:[ \t~]|\\[ ,;])+", " ", _MARKUP.sub("", text)).strip()
