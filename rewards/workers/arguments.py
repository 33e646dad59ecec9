"""Builds a reward function's arguments, in TRL's convention or in verl's.

Nothing in them is shared between completions or calls, so a function may change what it is given.
"""

import pickle
from collections.abc import Mapping
from itertools import chain, groupby
from types import SimpleNamespace
from typing import Any

from rewards.records import RewardRequest, ScoredCompletion
from rewards.specs import Reward


def trl_arguments(reward: Reward, request: RewardRequest, as_messages: bool) -> dict[str, Any]:
    """Build the TRL arguments that the function takes, except `log_metric` and `log_extra`."""
    answers = request.completions
    prompt = request.prompt_messages if as_messages else request.prompt
    shared = {**request.columns, "prompts": prompt, "prompt_messages": request.prompt_messages}
    own: dict[str, list[Any]] = {
        "completions": [one.messages if as_messages else one.text for one in answers],
        "completion_messages": [one.messages for one in answers],
    }
    arguments: dict[str, Any] = {
        **{name: _copies(shared[name], len(answers)) for name in filter(reward.takes, shared)},
        **{name: [*map(_copy, own[name])] for name in filter(reward.takes, own)},
        "completion_ids": [list(chain(*one.replies)) for one in answers],
        "trainer_state": SimpleNamespace(
            global_step=request.step,
            max_steps=request.max_steps,
            epoch=request.epoch,
            max_completion_length=request.max_completion_length,
            _longest_replies=[max(map(len, one.replies), default=0) for one in answers],
        ),
    }
    return {name: value for name, value in arguments.items() if reward.takes(name)}


def verl_arguments(request: RewardRequest, answer: ScoredCompletion) -> dict[str, Any]:
    """Build one completion's arguments, in the order of verl's `prime` manager."""
    columns = _copy(request.columns)
    nested = columns.get("reward_model")
    gold = nested.get("ground_truth") if isinstance(nested, Mapping) else columns.get("answer")
    added = {"num_turns": _turns(answer), "rollout_reward_scores": {}}
    if "extra_info" not in columns:
        extra_info = added | columns
    elif isinstance(extra_info := columns["extra_info"] or {}, Mapping):
        extra_info = {**extra_info, **added}
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": answer.text,
        "ground_truth": gold,
        "extra_info": extra_info,
    }


def _turns(answer: ScoredCompletion) -> int:
    """Count turns as verl does: the prompt, each reply, and each round of messages after one."""
    runs = groupby(message["role"] == "assistant" for message in answer.messages)
    return 1 + sum(len(list(run)) if is_reply else 1 for is_reply, run in runs)


def copy_option(value: Any) -> Any:
    """Copy lists, dicts and sets, but no other object, which may be a model or a client."""
    if type(value) is dict:
        return {key: copy_option(item) for key, item in value.items()}
    return type(value)(map(copy_option, value)) if type(value) in (list, set, tuple) else value


def _copy(value: Any) -> Any:
    return _copies(value, 1)[0]


def _copies(value: Any, count: int) -> list[Any]:
    """Copy a value `count` times by pickle, which is several times as fast as `deepcopy`."""
    if value is None or type(value) in (str, int, float, bool):
        return [value] * count
    data = pickle.dumps(value)
    return [pickle.loads(data) for _ in range(count)]
