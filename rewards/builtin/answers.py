"""Finding the answer that a text marks or states."""

import re

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_VALUE = (
    r"\$\$[^$]{1,500}\$\$|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)"
    r"|\$[^\s$](?:[^\n$]{0,500}[^\s$])?\$(?!\d)"  # "$5 and $6" is money, not LaTeX
    r"|(?<!\S)[^\s$]{0,100}(?:\\[a-zA-Z]|\^)\S{0,500}"  # bare LaTeX
    rf"|(?:(?<![\w)])[-\u2212]\$?)?(?<![\d.])(?:{_NUMBER})(?:/\d+|%)?"
)
# A value, after any decoration and any working such as "12 + 30 =".
_OPENING_VALUE = (
    r"[\s*:]{0,20}(?:(?:[\d $+*/x()=\u00d7\u00f7-]|[.,]\d){1,80}= *)?"
    rf"(?:\\?[$\u20ac\u00a3])??({_VALUE})"
)
# "#### Step 2" and "#### 2. Add" are Markdown headings.
_HASHES = re.compile(r"####(?!#)[ \t]*(?![ \t]|\**\d+[.)] +\**[A-Za-z])([^\n#]+)")


def marked(text: str, accept_words: bool = True) -> str | None:
    r"""The content of the last \boxed{}, <answer></answer> or #### line."""
    found: list[tuple[int, str]] = []
    if (end := text.rfind("</answer>")) >= 0 and (start := text.rfind("<answer>", 0, end)) >= 0:
        found.append((start, text[start + len("<answer>") : end]))
    for match in _HASHES.finditer(text):
        line = match[1].split("</answer>")[0]
        if accept_words or not has_words(line):
            found.append((match.start(), line))
        elif opening := re.match(_OPENING_VALUE, line):
            found.append((match.start(), opening[1]))
    # The last box may be cut off. Trying them all would take quadratic time on a model's loop.
    for match in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))[-2:]):
        if (content := _braced(text, match.end())) is not None:
            found.append((match.start(), content))
            break
    return max(found)[1].strip() if found else None


def stated(text: str) -> str | None:
    """The value after the last "answer is" or "answer:", or else the last value."""
    announced = re.findall(rf"(?i:answer)\**(?: is|:){_OPENING_VALUE}", text, re.DOTALL)
    values = announced or re.findall(_VALUE, text, re.DOTALL)
    return values[-1] if values else None


def after_thinking(text: str) -> str:
    return text.rpartition("</think>")[2]


def has_words(text: str) -> bool:
    """Is there prose, apart from LaTeX commands and their text arguments?"""
    commands = r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+"
    return re.search(r"[^\W\d_]{3}", re.sub(commands, " ", text)) is not None


def _braced(text: str, start: int) -> str | None:
    depth = 1
    for brace in re.compile(r"(?<!\\)[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : brace.start()]
    return None
