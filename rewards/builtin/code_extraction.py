"""Finds the program in a reply."""

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from rewards.reasoning import after_thinking

# An opening fence may follow text on its line, if it names the language.
_OPENING = re.compile(
    r"(?:^[ \t]*(?P<bare>`{3,}+)[ \t]*(?P<other>[\w+#-]*)"
    r"|(?<!`)(?P<fence>`{3,}+)[ \t]*(?P<python>python3?|py))[ \t]*\r?\n",
    re.IGNORECASE | re.MULTILINE,
)
_PYTHON = ("python", "python3", "py")


class CodeBlock(NamedTuple):
    language: str
    code: str
    closed: bool


def blocks(text: str) -> Iterator[CodeBlock]:
    """Yield the fenced blocks of Markdown text, without the indentation of a list around them."""
    start = 0
    while opening := _OPENING.search(text, start):
        fence = opening["bare"] or opening["fence"]
        closing = re.compile(rf"(?<!`){fence}`*+(?:[ \t]*\r?$|(?=</answer>))", re.MULTILINE)
        end = closing.search(text, opening.end())
        code = text[opening.end() : end.start() if end else None]
        language = (opening["other"] or opening["python"] or "").lower()
        yield CodeBlock(
            language, textwrap.dedent(code) if opening[0][0] in " \t" else code, bool(end)
        )
        start = end.end() if end else len(text)


def program_in(reply: str) -> str:
    """Return the last block of Python after any thought, or else the reply itself.

    A block that names the language wins over one that doesn't, which is often the program's output,
    and a closed block wins over one that was cut off.
    """
    text = after_thinking(reply)
    found = [block for block in blocks(text) if block.language in (*_PYTHON, "")]
    if not found:
        return text
    best = max(reversed(found), key=lambda block: (block.closed, bool(block.language)))
    before = text.partition("```")[0]
    # A model that continues its prompt's block only closes it.
    return before if not (best.closed or best.language) and before.strip() else best.code
