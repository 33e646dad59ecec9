"""The keys `env` and `tools`, checked on the driver and made ready to travel."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from transformers.utils import get_json_schema

from env_runners.episodes.player import Rules
from env_runners.episodes.text_actions import TextActions
from env_runners.episodes.tools import ToolEnv, as_tool_call, parse_call, split_calls
from env_runners.prompts.chat import Chat, Context, Turn
from learner.settings.validation import Settings
from rewards.errors import InputError
from rewards.user_code.loading import is_reference, load
from rewards.user_code.shipping import Frozen


def rules(settings: Settings, max_prompt_length: int) -> Rules:
    make_env: Callable[[], gym.Env]
    if settings.env is not None:
        options = settings.env_actions, settings.invalid_action_reward
        make_env = partial(_make, _maker(settings.env), settings.env_config, *options)
    elif settings.tools:
        make_env = partial(ToolEnv, _tools(settings), _by_name(tool_schemas(settings)))
    else:
        return Rules(max_prompt_length=max_prompt_length)
    frozen = Frozen(make_env, "env" if settings.env is not None else "tools")
    return Rules(frozen, settings.env_timeout_s, settings.max_turns, max_prompt_length)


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


def _tools(settings: Settings) -> dict[str, Callable[..., Any]]:
    functions = [load(tool) if isinstance(tool, str) else tool for tool in settings.tools]
    tools = {getattr(function, "__name__", ""): function for function in functions}
    if len(tools) < len(functions) or not all(name.isidentifier() for name in tools):
        raise InputError("tools must be functions, each with a name of its own.")
    return tools


def tool_schemas(settings: Settings) -> list[dict[str, Any]]:
    try:
        return [get_json_schema(function) for function in _tools(settings).values()]
    except Exception as error:  # transformers' errors for these share no base class.
        raise InputError(
            f"tools: {error}\nA tool needs type hints, and a docstring with an `Args:` section."
        ) from None


def _by_name(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    return {schema["function"]["name"]: schema["function"] for schema in schemas}


def check_tool_template(chat: Chat) -> None:
    """Many templates leave tools out in silence, or teach a form of call that we can't read."""
    schemas, question = _by_name(chat.template_kwargs["tools"]), {"role": "user", "content": "?"}
    call = next(iter(schemas)), {"argument": "value"}
    reply = {"role": "assistant", "content": "", "tool_calls": [as_tool_call(call)]}
    prompt = chat.render([question])
    written = chat.render([question, reply], add_generation_prompt=False)
    written = written[len(chat.render([question], add_generation_prompt=False)) :]
    text = chat.decode(chat.tokenizer.encode(written, add_special_tokens=False))
    # The text still begins with the role's name.
    attempts = split_calls(text)[1] or split_calls(text[max(0, text.find("{")) :])[1]
    answered = chat.follow(Context([0]), Turn([{"role": "tool", "content": "0result0"}]))
    try:
        readable = [parse_call(attempt, schemas) for attempt in attempts] == [call]
    except ValueError:
        readable = False
    if not all(name in prompt for name in schemas):
        fault = "doesn't describe tools"
    elif not readable:
        fault = f"writes tool calls in a form that Cohort can't read ({written[-200:]!r})"
    elif "0result0" not in chat.tokenizer.decode(answered.ids):
        fault = "leaves out tools' results"
    else:
        return
    raise InputError(
        f"tools is set, but the model's chat template {fault}. Use a model that was trained with "
        "tools, or set chat_template."
    )
