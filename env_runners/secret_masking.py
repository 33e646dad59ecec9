"""Masks secrets in what a runner reports, since the process that stores it may not know them."""

from dataclasses import replace
from typing import Any

from env_runners.group_summary import GroupSummary
from env_runners.records import Dropped
from env_runners.rollout_json import Rollout
from rewards.base.secret_masker import MASK, hidden, known

# A password such as `user` or `image` mustn't change the fields that readers of rollouts go by.
FIXED_FIELDS = ("role", "type", "file", "ending", "token_ids")
USERS_FIELDS = ("extras", "arguments")


def masked_outcome(outcome: GroupSummary | Dropped) -> GroupSummary | Dropped:
    """Mask the secrets in a summary's messages and in the names of its metrics."""
    if isinstance(outcome, Dropped):
        return replace(outcome, detail=hidden(outcome.detail))
    metrics: dict[str, list[float]] = {}
    for name, values in outcome.scores.metrics.items():
        metrics.setdefault(hidden(name), []).extend(values)
    notes, failure = [*map(hidden, outcome.scores.notes)], hidden(outcome.scores.failure)
    scores = replace(outcome.scores, metrics=metrics, notes=notes, failure=failure)
    return outcome._replace(scores=scores, env_failure=hidden(outcome.env_failure))


def masked_rollout(rollout: Rollout) -> Rollout:
    """Mask each string before it is encoded, so that the line stays valid JSON."""
    line = _masked(rollout[0], from_user=False)
    for given, stored in zip(rollout[0]["completions"], line["completions"], strict=True):
        if stored["messages"] != given["messages"]:  # The ids would spell the secret out.
            stored["token_ids"] = None
    return line, rollout[1]


def _masked(value: Any, from_user: bool) -> Any:
    """Mask nested data. In data `from_user`, keys and numbers may be secrets too."""
    if isinstance(value, str):
        return hidden(value)
    if isinstance(value, list | tuple):
        return [_masked(item, from_user) for item in value]
    if not isinstance(value, dict):
        return MASK if from_user and type(value) is int and str(value) in known() else value
    if from_user:
        return {_masked(key, True): _masked(item, True) for key, item in value.items()}
    return {
        key: item if key in FIXED_FIELDS else _masked(item, key in USERS_FIELDS)
        for key, item in value.items()
    }
