"""Validates a prompt, converts it to what chat templates expect, and extracts its images."""

import os
import re
import reprlib
from typing import Any

from env_runners.prompts.row_records import Message
from rewards.base.errors import InputError

_EXAMPLE = '{"role": "user", "content": "..."}'
_ROLES = ("user", "system", "assistant", "tool", "developer")
_IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})
IMAGE_MARK = "<image>"  # where verl's and LLaVA's layouts put an image in a message's text

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
_short.maxlevel = 3
show = _short.repr


def clean_prompt(
    prompt: Any, null_padded: bool, loose: list[Any]
) -> tuple[str | list[Message], list[Any]]:
    """Return the prompt and its images, in order. `loose` are the images from other columns.

    A message's content is a string, or, if it has images, a list of parts with bare image parts.
    """
    if isinstance(prompt, str):
        if prompt and not prompt.isspace():
            return prompt, loose
    elif isinstance(prompt, (list, tuple)):
        slots: list[Any] = []  # an image for each image part, or None where it names none
        messages = [_clean_message(message, null_padded, slots) for message in prompt]
        if loose or slots:
            return _with_images(messages, slots, loose)
        for message in messages:
            if message.get("content", "").strip():
                return messages, []
    elif prompt is not None:
        raise InputError(f"the prompt is {show(prompt)}. Give a string or a list of {_EXAMPLE}.")
    raise InputError(f"the prompt is empty ({show(prompt)}). Fill it in or remove the row.")


def image_sources(value: Any) -> list[Any]:
    """List the paths, bytes and image objects in a value, skipping nulls and blanks."""
    if isinstance(value, (list, tuple)):
        return [source for item in value for source in image_sources(item)]
    if isinstance(value, dict):
        given = (value.get(key) for key in ("bytes", "image", "image_url", "url", "path"))
        sources = next(filter(None, map(image_sources, given)), [])
        if not sources and any(value.values()):
            raise InputError(f"{show(value)} isn't an image. Give a path, bytes or a PIL image.")
        return sources
    if isinstance(value, (str, os.PathLike)):
        path = os.fspath(value).strip().removeprefix("file://")
        if re.match(r"\w+://", path):
            raise InputError(f"images aren't downloaded. Save {show(path)} and give its path.")
        return [path] if path else []
    if isinstance(value, bytes) or value is None:
        return [value] if value else []
    if hasattr(value, "__array_interface__"):
        return [value]
    raise InputError(f"{show(value)} isn't an image. Give a path, bytes or a PIL image.")


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def encodable(text: str) -> str:
    """Replace each half of a surrogate pair, which no tokenizer takes, with `?`."""
    return text.encode(errors="replace").decode()


def marked_parts(text: str) -> list[dict[str, str]]:
    """Split a text at its `<image>` marks into text and image parts."""
    pieces = filter(None, re.split(f"({IMAGE_MARK})", text))
    return [{"type": "image"} if p == IMAGE_MARK else {"type": "text", "text": p} for p in pieces]


def _with_images(
    messages: list[Message], slots: list[Any], loose: list[Any]
) -> tuple[list[Message], list[Any]]:
    if not slots:
        users = [message for message in messages if message["role"] == "user"]
        if users and not any(IMAGE_MARK in message["content"] for message in users):
            users[0]["content"] = IMAGE_MARK * len(loose) + users[0]["content"]
        for message in (message for message in users if IMAGE_MARK in message["content"]):
            slots += [None] * message["content"].count(IMAGE_MARK)
            message["content"] = marked_parts(message["content"])
    if (open_slots := sum(slot is None for slot in slots)) != len(loose):
        raise InputError(
            f"the messages have {open_slots} places for images, and {len(loose)} come with them. "
            "Give one image for each place."
        )
    rest = iter(loose)
    return messages, [next(rest) if slot is None else slot for slot in slots]


def _clean_message(message: Any, null_padded: bool, slots: list[Any]) -> Message:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str):
        raise InputError(f"the message {show(message)} has no role. Write it as {_EXAMPLE}.")
    if role not in _ROLES:
        role = _clean_role(role)
    content = message.get("content")
    if isinstance(content, str) and len(message) == 2:
        return {"role": role, "content": content}

    if image_sources([message.get("image"), message.get("images")]):
        raise InputError(
            f"the message {show(message)} has images beside its content. Put each in the content, "
            'as {"type": "image", "image": ...}.'
        )
    # Deeper down, a null is only padding if Arrow wrote it: in JSON it may be a tool's argument.
    rest = {
        key: without_nulls(value) if null_padded else value
        for key, value in message.items()
        if value is not None
    }
    rest["role"] = role
    if isinstance(content, (list, tuple)):
        parts = [_clean_part(part, slots) for part in content]
        if any(part["type"] == "image" for part in parts):
            return rest | {"content": parts}
        content = text_of({"content": parts})
    if isinstance(content, str):
        return rest | {"content": content}
    if content is None and rest.get("tool_calls"):
        return rest
    raise InputError(
        f"the content of a {role!r} message is {show(content)}. Give a string or a list of parts."
    )


def _clean_role(role: str) -> str:
    """Lower-case a standard role, since many templates skip "User". Keep a custom role."""
    role = role.strip()
    if not re.fullmatch(r"[\w-]+", role, re.ASCII):
        raise InputError(f"{show(role)} is not a role. Use one such as {', '.join(_ROLES)}.")
    return role.lower() if role.lower() in _ROLES else role


def _clean_part(part: Any, slots: list[Any]) -> dict[str, str]:
    if isinstance(part, dict):
        kind, text = str(part.get("type")), part.get("text")
        sources = image_sources({k: v for k, v in part.items() if k in ("image", "image_url")})
        if kind in _IMAGE_TYPES and not text:
            sources = sources or image_sources([part.get("url"), part.get("path")])
            if len(sources) <= 1:
                slots.append(sources[0] if sources else None)
                return {"type": "image"}
        elif kind in ("text", "input_text", "None") and isinstance(text, str) and not sources:
            return {"type": "text", "text": text}
    raise InputError(
        f"the message part {show(part)} is neither a text nor an image. Write it as "
        '{"type": "text", "text": "..."} or {"type": "image", "image": ...}.'
    )


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Copy nested data without the keys whose value is null, except those in `keep`."""
    if isinstance(value, dict):
        kept = (key for key, item in value.items() if item is not None or key in keep)
        return {key: without_nulls(value[key], keep) for key in kept}
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    return value
