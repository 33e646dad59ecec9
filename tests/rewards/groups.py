"""Requests and scorers for the tests."""

import contextlib

from rewards.records import RewardRequest, ScoredCompletion
from rewards.scorer import Scorer
from rewards.specs import prepare

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]


def group(*completions, prompt_messages=CHAT, **columns):
    return RewardRequest(
        origin="train.jsonl line 12",
        prompt=prompt_messages[-1]["content"],
        prompt_messages=prompt_messages,
        completions=[
            ScoredCompletion(
                text, [{"role": "assistant", "content": text}], [list(range(len(text)))]
            )
            for text in completions
        ],
        columns=columns,
        step=7,
        max_completion_length=10,
    )


def scoring(*entries, timeout_s=60, workers=1):
    return contextlib.closing(Scorer(prepare(entries), timeout_s, workers))
