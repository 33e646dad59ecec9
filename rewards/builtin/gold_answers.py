"""Lists the answers that a row's gold accepts."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

# As in Search-R1, SQuAD, TriviaQA and verl. Their other keys hold offsets, ids and the like.
_KEYS = {"target", "answer", "text", "value", "aliases", "ground_truth", "golden_answers"}


def accepted(gold: Any) -> list[str]:
    """List the answers in a gold value: one answer, a list, or a mapping that holds them."""
    if hasattr(gold, "tolist"):
        gold = gold.tolist()
    if isinstance(gold, Mapping):
        keys = [key for key in gold if _is_answers_key(key) or len(gold) == 1]
        return accepted([gold[key] for key in keys])
    if isinstance(gold, list | tuple | set | frozenset):
        return [answer for item in gold for answer in accepted(item)]
    if gold is None or (isinstance(gold, float) and math.isnan(gold)):
        return []
    if isinstance(gold, float) and gold.is_integer():  # One empty cell makes a column floats.
        return [str(gold), str(int(gold))]
    if (text := str(gold).strip()).startswith('{"'):  # A CSV can hold a mapping only as JSON.
        with contextlib.suppress(ValueError):
            mapping = json.loads(text)
            return [text, *accepted([mapping[key] for key in filter(_is_answers_key, mapping)])]
    return [text] if text else []


def _is_answers_key(key: Any) -> bool:
    return key in _KEYS or str(key).removesuffix("s") in _KEYS
