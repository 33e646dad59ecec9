"""Extracts the final answer from a reply, either whole or not at all."""

import re
from itertools import pairwise
from string import digits

from rewards.builtin.math_units import NOT_THE_ANSWER

FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln|exp"
# Letters that are variables multiplied, and no word.
PRODUCT = "(?!cab|cc)(?:[abc]{2,3}|[xyz]{2,3}|[pqr]{2,3}|mn|uv)"
_TEXT = r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end)\s*\{[^{}]*\}"
_DELIMITED = (
    r"\$\$[^$]{1,500}\$\$|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)"
    r"|\$[^\s$](?:[^\n$]{0,500}[^\s$])?\$(?!\d)"  # "$5 and $6" is money, not LaTeX
)
_OPERATOR = r"[-+/^=<>\u2212\u00d7\u00f7\u00b1\u2260\u2264\u2265]"
_SYMBOL = "|".join(
    [
        _DELIMITED,
        _TEXT,
        r"\\(?:[a-zA-Z]+|[^\n\w])",
        rf"(?<![a-zA-Z])(?:{FUNCTIONS}|{PRODUCT})(?![a-zA-Z])",
        r"\d+(?:[.:]\d+|e[-+]?\d+)*|(?<!\w)\.\d+",
        # A letter alone, where it touches a formula.
        r"(?<=[\d{(^_/*+-])[a-zA-Z](?![a-zA-Z'])",
        rf"(?:(?<={_OPERATOR} )|(?<![\w']))[a-zA-Z](?= ?{_OPERATOR}[^a-zA-Z]|[_(]|\*\*?\w| \d+ ?=)",
        rf"(?<={_OPERATOR} )[a-zA-Z](?![a-zA-Z'])",
        r"(?<=[\w)])\*\*(?=[\d(])|(?<!\*)\*(?!\*)",  # Other pairs are Markdown.
        r"(?<=\d)!(?= ?[-+/*=])",
        _OPERATOR,
        r"[][(){},_%$\u20ac\u00a3\u00b0\u221a\u03c0\u221e]",
        r"(?<![\d%]) | (?!\()",  # "42 (6 times 7)" is a remark, not a product.
    ]
)
_FORMULA = re.compile(rf"(?:{_SYMBOL})++", re.DOTALL)
_HAS_VALUE = re.compile(rf"\d|\\[a-zA-Z]|\u03c0|\u221e|{_DELIMITED}", re.DOTALL)
# What lies between two parts of one answer, as in "12 cats and 35 dogs" or "1, or maybe 2".
_JOINING = re.compile(r"[ ,*]*(?:\w+,? )?(?:and|\(?or(?: \w+){0,2})[ *]*")
ANNOUNCEMENT = re.compile(
    r"(?i:answer)\**(?:(?: to [^\n.,]{1,60}?)? (?:is|(?:must|should|will|would) be)| ?=|:)"
    r"[\s*:]{0,20}"
)
_ARITHMETIC = re.compile(
    r"[-\d.,$ ()/]*[\d)] *(?:(?:[-+*\u2212\u00d7\u00f7]|x(?! *[-+])) *+[\d.,$ ()/]*+)+(?<!x)"
)

# "#### Step 2" and "#### 2. Add" are Markdown headings.
_HASHES = re.compile(r"####(?!#)[ \t]*(?![ \t]|\**\d+[.)] +\**[A-Za-z])([^\n#]+)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_SPACING = r"(?:[\s$]|\\[() ,]|\\q?quad)*"
_BETWEEN_BOXES = re.compile(
    rf"{_SPACING}(?:,|,? ?(?:\\text\{{)? ?(?:and|or)[ }}]*){_SPACING}(?:\w ?= ?)?"
)
MAX_BOXES = 16  # Trying them all would take quadratic time on a model's loop.

_CHOICES = re.compile(r"\(?[A-J]{1,10}\)?(?:(?:[ ,/&]|and|or)+\(?[A-J]\)?)*(?!\w)")


def marked(text: str, accept_words: bool = True) -> str | None:
    r"""Return the content of the last \boxed{}, <answer></answer> or #### line."""
    found: list[tuple[int, str]] = []
    if (end := text.rfind("</answer>")) >= 0 and (start := text.rfind("<answer>", 0, end)) >= 0:
        found.append((start, text[start + len("<answer>") : end]))
    for match in _HASHES.finditer(text):
        line = match[1].split("</answer>")[0]
        if accept_words or not has_words(line):
            found.append((match.start(), line))
        elif _opens_with_value(line := line.lstrip("*: ")):
            found.append((match.start(), _values(_formula_groups(line)[0]) or ""))
    return max(found)[1].strip() if (found := found + _last_boxes(text)) else None


def _last_boxes(text: str) -> list[tuple[int, str]]:
    r"""Return the start and content of the last box. `\boxed{1} or \boxed{2}` is one answer."""
    contents: list[str] = []
    start = 0
    for number, box in enumerate(reversed(list(_BOX.finditer(text))[-MAX_BOXES:])):
        content = bracketed(text, box.end())
        if content is None and number == 0:  # The last one may be cut off.
            continue
        if content is None or (
            contents and not _BETWEEN_BOXES.fullmatch(text, box.end() + len(content) + 1, start)
        ):
            break
        contents, start = [content, *contents], box.start()
    return [(start, ", ".join(dict.fromkeys(contents)))] if contents else []


def stated_answer(text: str, cut: bool = False, equations: bool = False) -> str | None:
    """Return what follows the last "answer is" or "answer:", or else the last values.

    The last values of a text that was `cut` off count only if they are its whole first line.
    With `equations`, a value keeps what stands before its "=".
    """
    for announcement in reversed(list(ANNOUNCEMENT.finditer(text))):
        if _opens_with_value(rest := text[announcement.end() :]):
            return _values(_formula_groups(rest)[0], equations)
    last = next(reversed(_formula_groups(text)), None)
    if last is None or NOT_THE_ANSWER.search(text[: last[0].start() + 1][-20:].rstrip(digits)):
        return None
    values = _values(last, equations)
    return None if cut and values != text.strip().partition("\n")[0].strip("* ") else values


def _opens_with_value(text: str) -> bool:
    return bool((formula := _FORMULA.match(text)) and _HAS_VALUE.search(formula[0]))


def _formula_groups(text: str) -> list[list[re.Match[str]]]:
    """Find the formulas, and group those that "and" or "or" joins."""
    lists: list[list[re.Match[str]]] = []
    for formula in (one for one in _FORMULA.finditer(text) if _HAS_VALUE.search(one[0])):
        if lists and _JOINING.fullmatch(text, lists[-1][-1].end(), formula.start()):
            lists[-1].append(formula)
        else:
            lists.append([formula])
    return lists


def _values(formulas: list[re.Match[str]], equations: bool = False) -> str | None:
    """Join the formulas' results with commas. An unfinished sum, as in a question, gives None."""
    values = []
    for item in (item for formula in formulas for item in _items(formula[0])):
        is_latex = re.search(_DELIMITED, item, re.DOTALL) and not re.search(r"\$ *=", item)
        value = item if equations or is_latex or re.search("[<>]=", item) else _result(item)
        if not value or _ARITHMETIC.fullmatch(value):
            return None
        values.append(value)
    return ", ".join(values)


def _result(equation: str) -> str:
    """Return an equation's last side, unless that only names the value, as in "20 = x"."""
    return re.sub(r"= *[a-zA-Z] *$", "", equation).rpartition("=")[2].strip()


def _items(formula: str) -> list[str]:
    """Split a formula at commas outside brackets, and strip the punctuation of the prose."""
    opened: list[int] = []
    cuts = [-1]
    for mark in re.finditer(rf"{_DELIMITED}|\\,|[][(){{}}]|,(?!\d{{3}}(?!\d))", formula, re.DOTALL):
        if mark[0] in "([{":
            opened.append(mark.start())
        elif mark[0] in ")]}" and opened:
            opened.pop()
        elif mark[0] in ")]}" or (mark[0] == "," and not opened):
            cuts.append(mark.start())
    ends = sorted([*cuts, *opened, len(formula)])
    items = (formula[start + 1 : end] for start, end in pairwise(ends))
    # A dash with a space after it is a bullet.
    trimmed = (re.sub(r"^(?:[ *_/>]|- )+|[-* _/<]+$", "", item) for item in items)
    return [item for item in trimmed if _HAS_VALUE.search(item)]


def picked_choices(text: str, is_marked: bool) -> frozenset[str] | None:
    """Return the multiple-choice letters that a reply marks, announces or begins with."""
    text = re.sub(r"\\(?:text\w*|math\w+)|\\[()]|\\(?= )|[{}*$]", "", text).strip()
    *before, text = re.split(r"(?i:answers?|options?|choices?)(?: is| are|:)[\s:]*", text)
    text = re.sub(r"^(?i:option |choice )", "", text.upper() if len(text) == 1 else text)
    if not (picked := _CHOICES.match(text)):
        return None
    rest = text[picked.end() :]
    # "A" and "I" are words too.
    is_word = picked[0] in ("A", "I") and not re.match(" (because|since|as|is) ", rest)
    goes_on = (is_marked or before) and not is_word and re.match(r" [a-z(]", rest)
    stands_alone = re.match(r"[ \t]*(?:$|[\n.,:;!])", rest) or picked[0].endswith(")")
    letters = frozenset(re.findall("[A-J]", picked[0]))
    return letters if goes_on or stands_alone else None


def has_words(text: str) -> bool:
    """Whether there is prose, apart from LaTeX commands, their text and functions' names."""
    text = re.sub(
        rf"{_TEXT}|\\[a-zA-Z]+|(?<![a-zA-Z])(?:{FUNCTIONS}|{PRODUCT})(?![a-zA-Z])", " ", text
    )
    return re.search(r"[^\W\d_]{3}|\bor\b", text) is not None


def bracketed(text: str, start: int, pair: str = "{}") -> str | None:
    """Return the text from `start` to the bracket that closes the one before `start`."""
    depth = 1
    for bracket in re.compile(rf"(?<!\\)[{pair}]").finditer(text, start):
        depth += 1 if bracket[0] == pair[0] else -1
        if depth == 0:
            return text[start : bracket.start()]
    return None
