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

from rewards.base import secret_detection as detection

MASK = "<secret>"
PROMPT_MASK = f"<{MASK}>"  # in a stored prompt, where `<secret>` may be a tag of the user's own
SHORTEST = 4  # Masking anything shorter wherever it stands would garble messages.
SHORTEST_VARIABLE = 8
PLACEHOLDERS = {"none", "null", "true", "false", "empty", "dummy", MASK, PROMPT_MASK}

_WORD = re.compile(r"[a-z]{1,11}|[A-Z][a-z]{0,10}|[A-Z]{1,11}|\d{1,11}")
# An escape, such as \n or %3D, ends a word too. A number's decimals are no word.
_WORD_START = r"(?:(?<![^\W_])(?<!\d\.)|(?<=\\[nrt])|(?<=%[\dA-F]{2}))"
_WORD_END = r"(?![^\W_]|\.\d)"
_LONG_KEY = re.compile(r"([\w-]{16})[\w-]{8,}")  # Its start gives it away when it is cut short.

_known: frozenset[str] = frozenset()  # the secrets of every config that this process read


def known() -> frozenset[str]:
    return _known


def register(secrets: Iterable[str]) -> bool:
    """Add values that this process masks. Return whether any of them can be masked."""
    global _known
    usable = {one for one in secrets if len(one) >= SHORTEST and one.lower() not in PLACEHOLDERS}
    if not usable <= _known:
        _known |= usable
    return bool(usable)


def hidden(message: str) -> str:
    """Replace every known secret in a text with `MASK`."""
    # Looking for literals is many times quicker than the pattern.
    if any(start in message for start in _prefixes(_known)):
        return pattern(_known).sub(MASK, message)
    return message


def masked(value: Any, name: object = "") -> Any:
    """Mask the secrets in plain data, and register them for `hidden`."""
    register(secrets_in(value, str(name)))

    def mask(leaf: Any, name: str) -> Any:
        if not isinstance(leaf, str):
            return MASK if type(leaf) is int and detection.is_secret(name, leaf) else leaf
        mark = PROMPT_MASK if detection.is_prose(name) else MASK
        text = detection.find_in_text(name, leaf, mark)[0]
        # A path must still lead to its file.
        is_path = re.match(r"/|(?!http)\w+://", text)
        return text if is_path else _whole_pattern(_known).sub(mark, text)

    return map_leaves(value, str(name), mask)


def secrets_in(value: Any, name: str = "") -> set[str]:
    """Find the secrets in nested data, a partial's arguments and an object's attributes."""
    found: set[str] = set()

    def collect(leaf: Any, name: str) -> None:
        if isinstance(leaf, str):
            found.update(detection.find_in_text(name, leaf, MASK)[1])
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
    """Find the secrets in environment variables, skipping paths (`PWD`) and short values."""
    variables = {name: text for name, text in os.environ.items() if not text.startswith("/")}
    return {secret for secret in secrets_in(variables) if len(secret) >= SHORTEST_VARIABLE}


def map_leaves(value: Any, name: str, change: Callable[[Any, str], Any]) -> Any:
    """Apply `change(leaf, name)` to each leaf of nested data. Unchanged parts aren't copied."""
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
    """Name a list item: after its flag in `[--api-key, ...]`, its header, or else its list."""
    if index and isinstance(before := items[index - 1], str):
        is_pair = len(items) == 2 and detection.are_headers(name) and ":" not in before
        is_flag = before[:2] == "--" and "=" not in before and str(items[index])[:2] != "--"
        return before if is_pair or is_flag else name
    return name


def without_words(secrets: Iterable[str]) -> set[str]:
    """Drop short words and numbers, which may be a setting as well as a password."""
    return {secret for secret in secrets if not _WORD.fullmatch(secret)}


def escaped_forms(secrets: Iterable[str]) -> set[str]:
    """Return each secret as it is, and as `repr`, JSON, a URL and HTML escape it."""
    forms = set()
    for secret in secrets:
        raw, escaped = secret.encode(errors="replace"), json.dumps(secret)[1:-1]
        forms |= {secret, repr(secret)[1:-1], repr(raw)[2:-1], html.escape(secret)}
        forms |= {escaped, json.dumps(escaped)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]}
        forms |= {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    return forms


@lru_cache(maxsize=1)
def pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    """Compile a pattern for the secrets in any escaping. Words and numbers match only whole."""
    words = secrets - without_words(secrets)
    cut = [rf"{key[1]}[\w-]*" for key in map(_LONG_KEY.fullmatch, secrets) if key]
    # With `MASK` among them, masking twice is harmless.
    anywhere = _either(escaped_forms(secrets - words) | {MASK})
    return re.compile("|".join([anywhere, *cut, _whole(words)]))


@lru_cache(maxsize=1)
def _prefixes(secrets: frozenset[str]) -> set[str]:
    return {form[:16] for form in escaped_forms(secrets)}


@lru_cache(maxsize=1)
def _whole_pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    return re.compile(_whole(escaped_forms(without_words(secrets))))


def _either(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _whole(texts: Iterable[str]) -> str:
    return f"{_WORD_START}(?:{_either(texts)}){_WORD_END}"
