"""Handles the words, units and bases beside a number, which Math-Verify would drop."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

_NUMBER = r"(?<![\w.])(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?"
_TEXT = r"\\(?:text\w*|mathrm|mbox) ?\{[ ~]?"
# A number, and the way to the next word. The second group is a \text{ that the word stands in.
_THEN = rf"({_NUMBER})(?:[ ~]|\\[ ,;]){{0,3}}({_TEXT})?"
_POWERS = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9}
_POWERS |= {"trillion": 12, "tenths": -1, "hundredths": -2, "thousandths": -3}
_PARTS = {"halves": 2, "thirds": 3, "fourths": 4, "fifths": 5, "sixths": 6, "eighths": 8}
# What the words after a number make of it.
_FORMS = {
    **{word: f"{{}}/{size}" for word, size in _PARTS.items()},
    **{"squared": "{}^2", "cubed": "{}^3", "factorial": r"\({}!\)"},
    **{"percent": "{}%", "per cent": "{}%"},
    **{"or more": r"\(x \ge {}\)", "or less": r"\(x \le {}\)"},
}
_SCALE = "|".join(_POWERS)


def _with_words(match: re.Match[str]) -> str:
    number, text, words = match[1], match[2] or "", match[3].lower()
    if words in _FORMS:
        return _FORMS[words].format(number) + text
    power = sum(_POWERS.get(word) or _POWERS[word[:-1]] for word in words.split())
    return f"{Decimal(number.replace(',', '')).scaleb(power).normalize():f}{text}"


def _repeating(match: re.Match[str]) -> str:
    tail = Fraction(int(match[3]), (10 ** len(match[3]) - 1) * 10 ** len(match[2]))
    value = Fraction(f"0{match[1]}.{match[2]}0") + tail
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _ascii(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("\u2044", "/").replace("\u2212", "-")


_SCRIPTS = [
    ("[\u00bc-\u00be\u2150-\u215e]", lambda match: f" {_ascii(match)}"),
    ("[\u00b2\u00b3\u00b9\u2070\u2074-\u2079\u207b]+", lambda match: f"^{{{_ascii(match)}}}"),
    ("[\u2080-\u2089]+", lambda match: f"_{{{_ascii(match)}}}"),
]
# A pattern is tried only on a text that has one of its cues, which are far quicker to look for.
_SPELLINGS: list[tuple[Sequence[str], str, Any]] = [
    (["half"], r"(?<![\w./])(\d+) and (?:a|one)[ -]half\b", r"\1.5"),
    (["/"], r"(?<![\w./])(\d+)  ?(\d{1,2})/(\d+)", r"\1\\frac{\2}{\3}"),
    (["\\"], r"(?<!\d)(\d{0,30})\.(\d{0,30})\\(?:overline|bar)\{(\d{1,30})\}", _repeating),
    # In "5 m^2" and "5 squared tiles", the number isn't squared.
    (["^"], r"(?<=\d) ([mck]?m|ft|in|yd|units?)\^(?:[23]|\{[23]\})(?= ?[^ \d=+-]|$)", r" \1"),
    (
        [*_FORMS, *_POWERS],
        rf"{_THEN}(?!(?:squared|cubed) [a-z])"
        rf"((?a:{'|'.join(_FORMS)}|(?:{_SCALE})(?: (?:{_SCALE}))?s?))\b",
        _with_words,
    ),
    (["minus"], r"\bplus or minus (?=\d)", r"\\pm "),
    (["minus", "negative"], r"\b(?:negative|minus) ?(\}?) ?(?=\$?\d)", r"\1-"),
    (["root"], rf"\bsquare root of ({_NUMBER})", r"\\sqrt{\1}"),
    (["\\"], rf"{_TEXT}\}}", ""),
    (["\\!", "{:"], r"(?<=\d)(?:\\!)?(?::|\{:\})(?:\\!)?(?=\d)", ":"),
    ([")_"], r"(?<![\w}])\((\d[\dA-F]*)\)_", r"\1_"),
    (["base"], r"(?<=[\dA-F]) (?:(?:in )?base[ -](\d+)|\(base (\d+)\))", r"_{\1\2}"),
    (["_", "base"], r"(?<=\d)_(?:\{10\}|10\b)", ""),
]
# A number with its base, a time of day, or a ratio of three or more.
_LITERAL = re.compile(
    r"(?<![\w.\\])(?P<digits>[A-F]*\d[\dA-F.]*)_(?P<base>\d+|\{\d+\}|\{?\\text\{\w+\}(?:\})?)"
    r"|(?<![\d:.])(?P<time>\d{1,2}:[0-5]\d(?![\d:.]?\d)|\d+(?::\d+){2,})"
)

# Words before a number that make it a bound, a part or a denial of the answer.
NOT_THE_ANSWER = re.compile(
    r"(?:\bnot|n't|\b(?:less|more|fewer|greater|smaller|larger|other) than|\bhalf of|\btwice"
    r"|\banything but)[ *}$\\(]*$",
    re.IGNORECASE,
)

_UNITS = [
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre"),
    *("km kilometer kilometre", "inch inches", "ft foot feet", "yd yard", "mi mile"),
    *("mg milligram", "g gram", "kg kilogram", "oz ounce", "lb pound", "ton tonne"),
    *("ml milliliter millilitre", "l liter litre", "gal gallon"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month", "year"),
    *("cent", "dollar", "euro", "deg degree", "rad radian"),
    *("am", "pm", "bc bce", "ad ce", "north", "south", "east", "west"),
]
_UNIT_OF = {name: names for names in _UNITS for name in names.split()}
_WITH_WORD = re.compile(rf"{_THEN}([a-z](?:\.?[a-z]){{0,11}})", re.IGNORECASE)


def to_symbols(text: str) -> str:
    """Rewrite "5 million", "negative 5" and "52 in base 8" as formulas."""
    for pattern, script in () if text.isascii() else _SCRIPTS:
        text = re.sub(pattern, script, text)
    lower = text.lower()
    for cues, pattern, replacement in _SPELLINGS:
        if any(cue in lower for cue in cues):
            text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text


def replace_literals(*values: str) -> list[str] | None:
    """Replace each time of day, ratio and number in a base with an integer ID.

    Such literals equal only themselves, so the result is None unless all values have the same ones.
    """

    def name(match: re.Match[str]) -> str:
        if match["time"]:
            return re.sub(r"^0(?=\d)", "", match["time"])
        return f"{match['digits']} {re.sub(r'[{}]', '', match['base'])}"

    first, *others = (sorted(map(name, _LITERAL.finditer(value))) for value in values)
    if any(names != first for names in others):
        return None
    return [_LITERAL.sub(lambda match: str(first.index(name(match)) + 7), v) for v in values]


def without_unit(value: str) -> str:
    """Strip the unit from a lone number, and keep Math-Verify from taking a variable for one."""
    lone = re.fullmatch(r"(?:\\text\{)?([-\d.,]+) ([a-zA-Z.]+)\}?", value)
    if lone and _unit(lone[2]):
        return lone[1]
    has_variables = len(re.findall(r"(?<![\\a-zA-Z])[a-z](?![a-zA-Z])", value)) > 1
    variable = r"(?<=[\d} ])([a-z])$" if has_variables else r"(?<=[\d}])([cdot]|ab|bc)$"
    return re.sub(variable, r"(\1)", value)


def units_differ(gold: str, reply: str) -> bool:
    """Whether the reply's last unit for one of the gold's numbers differs from the gold's."""
    ours = _units(gold)
    return bool(ours) and any(ours.get(n, unit) != unit for n, unit in _units(reply).items())


def _units(text: str) -> dict[str, str]:
    return {number: unit for number, _, word in _WITH_WORD.findall(text) if (unit := _unit(word))}


def _unit(word: str) -> str | None:
    word = word.lower().replace(".", "")
    return _UNIT_OF.get(word) or _UNIT_OF.get(word.removesuffix("s"))
