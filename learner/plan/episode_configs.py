"""Builds an `EpisodeConfig`: loads and checks the env, tools or agent, and serialises them."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from env_runners.episodes.agents import api_keys
from env_runners.episodes.agents.fork_server import KEYWORDS
from env_runners.episodes.env_rng import make_env_reseeded, patch_global_rngs, pickled_per_episode
from env_runners.episodes.env_thread import PromptEnv
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.text_actions import TextActions
from env_runners.episodes.tool_templates import find_call_parser
from env_runners.episodes.tools import ToolEnv
from env_runners.prompts.chat import Chat
from learner.models.tool_schemas import load_tools
from learner.plan.catalogue_envs import catalogue_env
from learner.plan.sandboxing import needed_sandbox
from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context
from rewards.base.user_code.loading import is_reference, load
from rewards.base.user_code.pickling import SerializedCallable, name_of, serialize
from rewards.specs import Reward


def episode_config(
    settings: Settings, rewards: list[Reward], chat: Chat, max_prompt_length: int
) -> EpisodeConfig:
    single_turn = EpisodeConfig(
        chat, rewards, settings.reward_timeout_s, settings.reward_workers, max_prompt_length
    )
    single_turn = replace(single_turn, sandbox=needed_sandbox(settings, rewards))
    multi_turn = replace(
        single_turn, timeout_s=settings.env_timeout_s, max_turns=settings.max_turns
    )
    if settings.agent is not None or settings.env is not None or settings.tools:
        patch_global_rngs()  # so that `from random import randint` is pickled by name
    if settings.agent is not None:
        agent = _load_agent(settings.agent)
        given = api_keys.takes_address(agent)
        # What its file builds at the top must be built where the endpoint is in the environment.
        pickled = serialize(agent, "agent", anew=not given)
        return replace(multi_turn, agent=pickled, agent_takes_address=given)
    make_env: Callable[[], Any] = PromptEnv
    if settings.env is not None:
        options = settings.env_config, settings.env_actions, settings.invalid_action_reward
        make_env = catalogue_env(settings) or partial(
            _make_env, _env_factory(settings.env), *options
        )
    if settings.tools:
        tools, schemas = load_tools(settings)
        make_env = partial(ToolEnv, tools, schemas, find_call_parser(chat, schemas), make_env)
    if make_env is PromptEnv:
        return single_turn
    name = "tools" if settings.env is None else "env"
    with pickled_per_episode():
        return replace(
            multi_turn, make_env=SerializedCallable(partial(make_env_reseeded, make_env), name)
        )


def _load_agent(agent: Any) -> Callable[..., Any]:
    with error_context("agent"), api_keys.with_any_keys():
        function = load(agent) if isinstance(agent, str) else agent
        if not callable(function) or isinstance(function, type):
            raise InputError(f"{agent!r} must be a function that runs one episode.")
        signature = inspect.signature(function)
        try:
            if api_keys.takes_address(function):
                signature.bind_partial(base_url="", api_key="")
            signature.bind(**{key: "" for key in KEYWORDS if key in signature.parameters})
        except TypeError as error:
            raise InputError(
                f"{name_of(function)} is called with those of {', '.join(KEYWORDS)} that it names, "
                f"and with base_url needs api_key too, but: {error}."
            ) from None
    return function


def _env_factory(env: Any) -> Callable[..., gym.Env]:
    if not isinstance(env, str):
        return env
    if is_reference(env):
        return load(env)
    try:
        # The spec, since an id that a script registered is unknown to the runners.
        return partial(gym.make, gym.envs.registration._find_spec(env))
    except (gym.error.Error, ImportError) as error:
        raise InputError(f"env is {env!r}, which is no file.py:Class. As an id: {error}") from None


def _copy_config(value: Any) -> Any:
    """Copies deeply, but shares callables, such as models, and whatever can't be copied."""
    if type(value) is dict:
        return {key: _copy_config(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_config, value))
    try:
        return value if callable(value) else deepcopy(value)
    except TypeError:  # It holds a lock or a connection, as a client does.
        return value


def _make_env(
    factory: Callable[..., gym.Env], config: dict[str, Any], names: list[str] | None, invalid: float
) -> gym.Env:
    takes_a_dict = list(inspect.signature(factory).parameters) in (["config"], ["env_config"])
    copied = _copy_config(config)
    env = factory(copied) if takes_a_dict else factory(**copied)  # RLlib's way, or gymnasium's
    space = getattr(env, "action_space", None)
    if isinstance(space, gym.spaces.Discrete) or names:
        return TextActions(env, names, invalid_reward=invalid)
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        raise InputError(f"Its actions are {space}. Wrap it, so that `step` takes text.")
    return env
