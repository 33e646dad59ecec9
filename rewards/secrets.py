"""Finds the secrets in a config, and masks them by value in what is stored or shown."""

import html
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from urllib.parse import quote, quote_plus

from rewards import secret_detection as detection

MARK = "<secret>"
PROMPT_MARK = f"<{MARK}>"  # in a stored prompt, where `<secret>` may be a tag of the user's own
SHORTEST = 4  # Masking anything shorter wherever it stands would garble messages.
SHORTEST_VARIABLE = 8
PLACEHOLDERS = {"none", "null", "true", "false", "empty", "dummy", MARK, PROMPT_MARK}

_WORD = re.compile(r"[a-z]{1,11}|[A-Z][a-z]{0,10}|[A-Z]{1,11}|\d{1,11}")
# An escape, such as \n or %3D, ends a word too. A number's decimals are no word.
_WORD_START = r"(?:(?<![^\W_])(?<!\d\.)|(?<=\\[nrt])|(?<=%[\dA-F]{2}))"
_WORD_END = r"(?![^\W_]|\.\d)"
_LONG_KEY = re.compile(r"([\w-]{16})[\w-]{8,}")  # Its start gives it away when it is cut short.

_known: frozenset[str] = frozenset()  # of every config that this process has read


def known() -> frozenset[str]:
    return _known


def register(secrets: Iterable[str]) -> bool:
    """Makes this process mask these values. Returns whether any of them can be masked."""
    global _known
    usable = {one for one in secrets if len(one) >= SHORTEST and one.lower() not in PLACEHOLDERS}
    if not usable <= _known:
        _known |= usable
    return bool(usable)


def hidden(message: str) -> str:
    """The text with `MARK` in place of every known secret."""
    # Looking for literals is many times quicker than the pattern.
    if any(start in message for start in _starts(_known)):
        return pattern(_known).sub(MARK, message)
    return message


def masked(value: Any, name: object = "") -> Any:
    """Plain data without its secrets. From then on, `hidden` knows them too."""
    register(secrets_in(value, str(name)))

    def mask(leaf: Any, name: str) -> Any:
        if not isinstance(leaf, str):
            return MARK if type(leaf) is int and detection.is_secret(name, leaf) else leaf
        mark = PROMPT_MARK if detection.is_prose(name) else MARK
        text = detection.find_in_text(name, leaf, mark)[0]
        # A path must still lead to its file.
        return text if re.match(r"/|(?!http)\w+://", text) else _copies(_known).sub(mark, text)

    return map_leaves(value, str(name), mask)


def secrets_in(value: Any, name: str = "") -> set[str]:
    """Those in nested data, in a partial function's arguments and in an object's own text."""
    found: set[str] = set()

    def collect(leaf: Any, name: str) -> None:
        if isinstance(leaf, str):
            found.update(detection.find_in_text(name, leaf, MARK)[1])
        elif type(leaf) is int and detection.is_secret(name, leaf):
            found.add(str(leaf))
        elif isinstance(leaf, partial):
            map_leaves([leaf.func, leaf.args, leaf.keywords], "", collect)
        elif isinstance(leaf, MethodType):
            collect(leaf.__self__, name)
        elif not isinstance(leaf, type | FunctionType | ModuleType):
            attributes = getattr(leaf, "__dict__", {}).items()
            map_leaves({key: own for key, own in attributes if isinstance(own, str)}, "", collect)

    map_leaves(value, name, collect)
    return found


def secrets_in_environment() -> set[str]:
    """Those in this process's variables. Paths and short values are settings, as `PWD` is."""
    variables = {name: text for name, text in os.environ.items() if not text.startswith("/")}
    return {secret for secret in secrets_in(variables) if len(secret) >= SHORTEST_VARIABLE}


def map_leaves(value: Any, name: str, change: Callable[[Any, str], Any]) -> Any:
    """Applies `change` to each leaf, with the name that says what it is.

    What has no changed leaf is shared, not copied.
    """
    if isinstance(value, Mapping):
        # A JSON schema may describe an argument named `credentials`.
        inherits = detection.holds_secrets(name) and "type" not in value
        old = dict(value)
        names = [name if inherits or key == "grid_search" else str(key) for key in old]
    elif isinstance(value, list | tuple):
        old = dict(enumerate(value))
        names = [_name_of_item(value, index, name) for index in old]
    else:
        return change(value, name)
    new = {key: map_leaves(old[key], own, change) for key, own in zip(old, names, strict=True)}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, Mapping):
        return new
    return tuple(new.values()) if isinstance(value, tuple) else list(new.values())


def _name_of_item(items: Sequence[Any], index: int, name: str) -> str:
    """The item before it in `[--api-key, ...]` and in a header's pair, and else the list's."""
    if index and isinstance(before := items[index - 1], str):
        is_pair = len(items) == 2 and detection.are_headers(name) and ":" not in before
        is_flag = before[:2] == "--" and "=" not in before and str(items[index])[:2] != "--"
        return before if is_pair or is_flag else name
    return name


def without_words(secrets: Iterable[str]) -> set[str]:
    """Leaves out short words and numbers, which may be a setting as well as a password."""
    return {secret for secret in secrets if not _WORD.fullmatch(secret)}


def spellings(secrets: Iterable[str]) -> set[str]:
    """Each secret as it is, and as `repr`, JSON, a URL and HTML write it."""
    forms = set()
    for secret in secrets:
        raw, escaped = secret.encode(errors="replace"), json.dumps(secret)[1:-1]
        forms |= {secret, repr(secret)[1:-1], repr(raw)[2:-1], html.escape(secret)}
        forms |= {escaped, json.dumps(escaped)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]}
        forms |= {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    return forms


@lru_cache(maxsize=1)
def pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    """Matches a word or a number only as a whole. Matches `MARK`, so masking twice is harmless."""
    words = secrets - without_words(secrets)
    cut = [rf"{key[1]}[\w-]*" for key in map(_LONG_KEY.fullmatch, secrets) if key]
    return re.compile("|".join([_either(spellings(secrets - words) | {MARK}), *cut, _whole(words)]))


@lru_cache(maxsize=1)
def _starts(secrets: frozenset[str]) -> set[str]:
    return {form[:16] for form in spellings(secrets)}


@lru_cache(maxsize=1)
def _copies(secrets: frozenset[str]) -> re.Pattern[str]:
    return re.compile(_whole(spellings(without_words(secrets))))


def _either(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _whole(texts: Iterable[str]) -> str:
    return f"{_WORD_START}(?:{_either(texts)}){_WORD_END}"
