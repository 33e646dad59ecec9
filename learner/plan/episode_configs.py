"""The rules of a run's episodes, checked on the driver and made ready to travel."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from env_runners.episodes.agents.fork_server import KEYWORDS
from env_runners.episodes.env_rng import make_env_reseeded, patch_global_rngs, pickled_per_episode
from env_runners.episodes.envs import PromptEnv
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.text_actions import TextActions
from env_runners.episodes.tool_templates import find_call_parser
from env_runners.episodes.tools import ToolEnv
from env_runners.prompts.chat import Chat
from learner.models.tool_schemas import load_tools
from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context
from rewards.base.user_code.loading import is_reference, load
from rewards.base.user_code.pickling import SerializedCallable, name_of, serialize
from rewards.specs import Reward


def episode_config(
    settings: Settings, rewards: list[Reward], chat: Chat, max_prompt_length: int
) -> EpisodeConfig:
    waits = settings.reward_timeout_s, settings.reward_workers
    plain = EpisodeConfig(chat, rewards, *waits, max_prompt_length)
    longer = replace(plain, timeout_s=settings.env_timeout_s, max_turns=settings.max_turns)
    if settings.agent is not None or settings.env is not None or settings.tools:
        patch_global_rngs()  # so that `from random import randint` travels by name
    if settings.agent is not None:
        return replace(longer, agent=serialize(_agent(settings.agent), "agent"))
    make_env: Callable[[], Any] = PromptEnv
    if settings.env is not None:
        options = settings.env_config, settings.env_actions, settings.invalid_action_reward
        make_env = partial(_make, _maker(settings.env), *options)
    if settings.tools:
        tools, schemas = load_tools(settings)
        make_env = partial(ToolEnv, tools, schemas, find_call_parser(chat, schemas), make_env)
    if make_env is PromptEnv:
        return plain
    name = "tools" if settings.env is None else "env"
    with pickled_per_episode():
        return replace(
            longer, make_env=SerializedCallable(partial(make_env_reseeded, make_env), name)
        )


def _agent(agent: Any) -> Callable[..., Any]:
    with error_context("agent"):
        function = load(agent) if isinstance(agent, str) else agent
        if not callable(function) or isinstance(function, type):
            raise InputError(f"{agent!r} must be a function that runs one episode.")
        signature = inspect.signature(function)
        try:
            signature.bind_partial(base_url="", api_key="")
            signature.bind(**{key: "" for key in KEYWORDS if key in signature.parameters})
        except TypeError as error:
            raise InputError(
                f"{name_of(function)} is called with those of {', '.join(KEYWORDS)} that it names, "
                f"and needs base_url and api_key, but: {error}."
            ) from None
    return function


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


def _own_copy(value: Any) -> Any:
    """A deep copy that shares what can be called, as a model can, or can't be copied."""
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_own_copy, value))
    try:
        return value if callable(value) else deepcopy(value)
    except TypeError:  # It holds a lock or a connection, as a client does.
        return value


def _make(
    maker: Callable[..., gym.Env], config: dict[str, Any], names: list[str] | None, invalid: float
) -> gym.Env:
    takes_a_dict = list(inspect.signature(maker).parameters) in (["config"], ["env_config"])
    own = _own_copy(config)
    env = maker(own) if takes_a_dict else maker(**own)  # RLlib's way, or gymnasium's
    space = getattr(env, "action_space", None)
    if isinstance(space, gym.spaces.Discrete) or names:
        return TextActions(env, names, invalid_reward=invalid)
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        raise InputError(f"Its actions are {space}. Wrap it, so that `step` takes text.")
    return env
