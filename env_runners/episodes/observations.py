"""Converts any observation of an env to a chat turn."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from PIL import Image

from env_runners.prompts.chat import Turn
from env_runners.prompts.image_loading import decode_image, read_image
from env_runners.prompts.messages import clean_prompt

# A smaller array of bytes is more likely a board than a picture.
MIN_IMAGE_SIDE = 16


def to_turn(observation: Any) -> Turn:
    if isinstance(observation, Turn):
        return observation
    if is_message(observation):
        observation = [observation]
    if not (isinstance(observation, list) and observation and all(map(is_message, observation))):
        observation = [{"role": "user", "content": list(_parts(observation))}]
    else:
        observation = deepcopy(observation)  # An env may go on to change its messages.
    if all(isinstance(message.get("content"), str) for message in observation):
        return Turn(observation)  # even if empty, as a tool's result may be
    content, images = clean_prompt(observation, null_padded=False, loose=[])
    return Turn(content, [decode_image(read_image(image)) for image in images])


def as_content(observation: Any) -> str | list[dict[str, Any]]:
    return observation if isinstance(observation, str) else list(_parts(observation))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "content" in value


def _is_image(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim < 2:
        return isinstance(value, Image.Image)
    return min(value.shape[:2]) >= MIN_IMAGE_SIDE and value.shape[2:] in ((), (3,), (4,))


def _numbers(value: Any) -> str | None:
    """Format a number, an array or a tuple of those. Anything else gives None."""
    if isinstance(value, tuple | list):
        items = list(map(_numbers, value))
        return None if None in items else f"({', '.join(map(str, items))})"
    if isinstance(value, str | Mapping) or _is_image(value):
        return None
    array = np.asarray(value)
    return str((array.astype(float).round(4) if array.dtype.kind == "f" else array).tolist())


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    def text(text: str) -> dict[str, Any]:
        return {"type": "text", "text": text}

    if _is_image(value):
        yield {"type": "image", "image": value}
    elif isinstance(value, str):
        yield text(value or " ")
    elif (numbers := _numbers(value)) is not None:
        yield text(numbers)
    elif is_message(value):
        content = value["content"]
        yield from [text(content)] if isinstance(content, str) else content
    else:
        pairs = value.items() if isinstance(value, Mapping) else ((None, item) for item in value)
        for index, (name, item) in enumerate(pairs):
            if label := "\n" * bool(index) + ("" if name is None else f"{name}: "):
                yield text(label)
            yield from _parts(item)
