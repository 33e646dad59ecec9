"""The built-in rewards that check a text's form or length."""

import re
from typing import Any

from pydantic import PositiveInt

from rewards.builtin.answer_extraction import marked
from rewards.builtin.gold_answers import accepted
from rewards.reasoning import after_thinking, is_one_thought_and_a_reply
from rewards.workers.input_format_probe import text_of


def exact_match(
    completions: list[Any], answer: list[Any], *, ignore_case: bool = False, **kwargs: Any
) -> list[float | None]:
    """Score 1 if the marked answer, or else the whole reply, is the gold; None without gold."""

    def final(text: str) -> str:
        text = (marked(text) or text).strip()
        return text.casefold() if ignore_case else text

    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        golds = {final(one) for one in accepted(gold)} - {""}
        scores.append(float(final(after_thinking(text_of(completion))) in golds) if golds else None)
    return scores


def regex_match(
    completions: list[Any], *, pattern: re.Pattern[str], full: bool = False, **kwargs: Any
) -> list[float]:
    """Score 1 if the pattern is found in the completion or, with `full`, matches all of it."""
    match = re.fullmatch if full else re.search
    return [float(bool(match(pattern, text_of(completion)))) for completion in completions]


def think_format(completions: list[Any], **kwargs: Any) -> list[float]:
    """Score 1 for one closed thought and then a reply. The template may have opened it."""
    return [float(is_one_thought_and_a_reply(text_of(one))) for one in completions]


def soft_length_penalty(
    completion_ids: list[list[int]],
    trainer_state: Any = None,
    *,
    max_length: PositiveInt | None = None,
    buffer: PositiveInt | None = None,
    **kwargs: Any,
) -> list[float]:
    """DAPO's penalty: 0, then falling to -1 over the last `buffer` tokens before `max_length`."""
    lengths = [len(ids) for ids in completion_ids]
    if max_length is None:
        # The run's own limit is for one reply, so an episode's longest reply is what counts.
        lengths = getattr(trainer_state, "_longest_replies", lengths)
    limit = max_length or getattr(trainer_state, "max_completion_length", 0)
    if not limit:
        raise ValueError("soft_length_penalty needs max_length when called outside a run.")
    span = min(buffer or max(limit // 5, 1), limit)
    return [max(-1.0, min(0.0, (limit - span - length) / span)) for length in lengths]
