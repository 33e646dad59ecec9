"""The rules of a run's episodes, checked on the driver and made ready to travel."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from env_runners.episodes.player import Rules
from env_runners.episodes.text_actions import TextActions
from env_runners.episodes.tools import ToolEnv
from env_runners.prompts.chat import Chat
from learner.models.tool_templates import call_reader, load_tools
from learner.settings.validation import Settings
from rewards.errors import InputError
from rewards.specs import Reward
from rewards.user_code.loading import is_reference, load
from rewards.user_code.shipping import Frozen


def rules(settings: Settings, rewards: list[Reward], chat: Chat, max_prompt_length: int) -> Rules:
    common = rewards, settings.reward_timeout_s, settings.reward_workers, max_prompt_length
    if settings.env is not None:
        options = settings.env_config, settings.env_actions, settings.invalid_action_reward
        make_env = Frozen(partial(_make, _maker(settings.env), *options), "env")
    elif settings.tools:
        tools, schemas = load_tools(settings)
        make_env = Frozen(partial(ToolEnv, tools, schemas, call_reader(chat, schemas)), "tools")
    else:
        return Rules(*common)
    return Rules(*common, make_env, settings.env_timeout_s, settings.max_turns)


def _maker(env: Any) -> Callable[..., gym.Env]:
    if not isinstance(env, str):
        return env
    if is_reference(env):
        return load(env)
    try:
        # The spec, since an id that a script registered is unknown to the runners.
        return partial(gym.make, gym.envs.registration._find_spec(env))
    except (gym.error.Error, ImportError) as error:
        raise InputError(f"env is {env!r}, which is no file.py:Class. As an id: {error}") from None


def _make(
    maker: Callable[..., gym.Env], config: dict[str, Any], names: list[str] | None, invalid: float
) -> gym.Env:
    takes_a_dict = list(inspect.signature(maker).parameters) in (["config"], ["env_config"])
    env = maker(dict(config)) if takes_a_dict else maker(**config)  # RLlib's way, or gymnasium's
    space = getattr(env, "action_space", None)
    if isinstance(space, gym.spaces.Discrete) or names:
        return TextActions(env, names, invalid_reward=invalid)
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        raise InputError(f"Its actions are {space}. Wrap it, so that `step` takes text.")
    return env
