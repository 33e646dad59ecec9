"""Finds the secrets in a config, and keeps them out of what is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

MARK = "<secret>"
SHORTEST = 4  # Hiding anything shorter wherever it stands would garble messages.

# Not `key` or `eos_token`, which are seldom secret.
_NAME = (
    r"(?:(?:\w+[_-])?(?:(?:api|access|secret|private)[_-]?key|secret|password|passwd|passphrase"
    r"|authorization|credentials?|(?:access|api|auth|bearer|bot|github|hf|hub|refresh|session)"
    r"[_-]?token)|token)"
)
_IS_NAME = re.compile(rf"(?:[\w-]{{1,64}}-)?{_NAME}", re.IGNORECASE)
_IN_ADDRESS = re.compile(
    rf"(://[^\s/:@]{{0,256}}:)([^\s/]{{1,1024}})(?=@)|([?&](?:{_NAME}|key|sig)=)([^\s&#'\"]+)",
    re.IGNORECASE,
)

_known: set[str] = set()  # of every config that this process has read


def masked(value: Any, name: object = "") -> Any:
    """Plain data without its secrets: text under a name like `api_key`, and URLs' passwords.

    From then on, `hidden` knows them too.
    """
    if isinstance(value, Mapping):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if _IS_NAME.fullmatch(str(name)[-128:]):
        _known.update((value, *value.split()[-1:]))  # The second is for `Bearer ...`.
        return MARK
    if "://" not in value:
        return value
    _known.update(match[2] or match[4] for match in _IN_ADDRESS.finditer(value))
    return _IN_ADDRESS.sub(lambda match: (match[1] or match[3]) + MARK, value)


def hidden(message: str) -> str:
    """Libraries and users' code quote their arguments when they fail."""
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) >= SHORTEST:
            message = message.replace(secret, MARK).replace(repr(secret)[1:-1], MARK)
    return message
