"""An env's `reset` and `step`, with their results converted inside the env's thread."""

import math
from copy import deepcopy
from typing import Any, NamedTuple

from env_runners.episodes import env_info
from env_runners.episodes.env_thread import TURN, group_seed
from env_runners.episodes.episode_config import row_with_prompt
from env_runners.episodes.observations import to_turn
from env_runners.prompts.chat import Turn
from env_runners.prompts.row_records import Message
from env_runners.records import Ending, Task


class StepResult(NamedTuple):
    turn: Turn
    reward: float | None
    ending: Ending | None
    message: Message | None  # the reply, with its calls parsed
    invalid: bool
    tool_errors: int
    metrics: dict[str, float]
    opponent: env_info.OpponentTurn | None  # if `turn` is for it


def reset(env: Any, task: Task, shown: Turn) -> StepResult:
    own = getattr(env, "shows_prompt", False)
    options = {TURN: shown} if own else deepcopy(row_with_prompt(task.row, shown)) or None
    observation, info = env.reset(seed=group_seed(task), options=options)
    return step_result((observation, None, False, False, info))


def step_result(outcome: tuple[Any, ...]) -> StepResult:
    """Copy what `step` returned, so that no object of the env's escapes."""
    observation, given, terminated, truncated, info = outcome
    if (reward := None if given is None else float(given)) and not math.isfinite(reward):
        raise ValueError(f"The reward is {reward}.")
    ending: Ending | None = "terminated" if terminated else "truncated" if truncated else None
    turn, info = Turn("") if ending else to_turn(observation), env_info.as_mapping(info)
    tools = info.get(env_info.MESSAGE), env_info.is_invalid(info), info.get(env_info.TOOL_ERRORS, 0)
    metrics = env_info.metrics_in(info)
    return StepResult(turn, reward, ending, *tools, metrics, info.get(env_info.OPPONENT))
