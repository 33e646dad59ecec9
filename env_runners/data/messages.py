"""Check a prompt and put it in the form that text chat templates expect."""

import re
import reprlib
from typing import Any

from env_runners.data.row import Message

NO_IMAGES = "and images are not supported yet. Use rows of text only."
_EXAMPLE = '{"role": "user", "content": "..."}'
_ROLES = ("user", "system", "assistant", "tool", "developer")
_IMAGE_KEYS = frozenset({"image", "images", "image_url", "input_image"})

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
_short.maxlevel = 3
show = _short.repr


def clean_prompt(prompt: Any, null_padded: bool) -> str | list[Message]:
    if isinstance(prompt, str):
        if prompt and not prompt.isspace():
            return prompt
    elif isinstance(prompt, (list, tuple)):
        messages = [_clean_message(message, null_padded) for message in prompt]
        for message in messages:
            if message.get("content", "").strip():
                return messages
    elif prompt is not None:
        raise ValueError(f"the prompt is {show(prompt)}. Give a string or a list of {_EXAMPLE}.")
    raise ValueError(f"the prompt is empty ({show(prompt)}). Fill it in or remove the row.")


def holds_image(value: Any) -> bool:
    """False for what text rows of a mixed dataset have there: null, a blank cell, no images."""
    if isinstance(value, (list, tuple)):
        return any(map(holds_image, value))
    if isinstance(value, dict):
        return any(map(holds_image, value.values()))
    return bool(value.strip()) if isinstance(value, (str, bytes)) else value is not None


def _clean_message(message: Any, null_padded: bool) -> Message:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str):
        raise ValueError(f"the message {show(message)} has no role. Write it as {_EXAMPLE}.")
    if role not in _ROLES:
        role = _clean_role(role)
    content = message.get("content")
    if isinstance(content, str) and len(message) == 2:
        return {"role": role, "content": content}

    _refuse_images(message)
    # Deeper down, a null is only padding if Arrow wrote it: in JSON it may be a tool's argument.
    rest = {
        key: _without_nulls(value) if null_padded else value
        for key, value in message.items()
        if value is not None
    }
    rest["role"] = role
    if isinstance(content, (list, tuple)):
        content = "".join(map(_part_text, content))
    if isinstance(content, str):
        return rest | {"content": content}
    if content is None and rest.get("tool_calls"):
        return rest
    raise ValueError(
        f"the content of a {role!r} message is {show(content)}. "
        "Give a string or a list of text parts."
    )


def _clean_role(role: str) -> str:
    """Many templates silently skip a message from "User", yet some have roles of their own."""
    role = role.strip()
    if not re.fullmatch(r"[\w-]+", role, re.ASCII):
        raise ValueError(f"{show(role)} is not a role. Use one such as {', '.join(_ROLES)}.")
    return role.lower() if role.lower() in _ROLES else role


def _part_text(part: Any) -> str:
    if isinstance(part, dict):
        _refuse_images(part)
        if part.get("type") in ("text", "input_text", None) and isinstance(part.get("text"), str):
            return part["text"]
    raise ValueError(
        f'the message part {show(part)} is not text. Write it as {{"type": "text", "text": "..."}}.'
    )


def _refuse_images(item: dict[str, Any]) -> None:
    typed = str(item.get("type")) in _IMAGE_KEYS
    if typed or any(holds_image(item[key]) for key in item.keys() & _IMAGE_KEYS):
        raise ValueError(f"a message holds an image ({show(item)}), {NO_IMAGES}")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
