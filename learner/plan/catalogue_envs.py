"""Checks an `env` that names a catalogue, and makes its factory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context, require_extra
from rewards.base.user_code.loading import load

SELF_PLAY = "self"


def catalogue_env(settings: Settings) -> Callable[[], Any] | None:
    """Returns what makes the env, or None if `env` names no catalogue."""
    catalogue, _, name = settings.env.partition(":") if isinstance(settings.env, str) else [""] * 3
    if catalogue not in CATALOGUES:
        return None
    if settings.env_actions:
        raise InputError(f"env_actions is set, but {catalogue}'s envs take text. Remove it.")
    with error_context("env"):
        return CATALOGUES[catalogue](name.strip(), settings)


def _textarena(game: str, settings: Settings) -> Callable[[], Any]:
    require_extra("textarena", "textarena")
    from env_runners.episodes.catalogues.textarena_env import TextArenaEnv, count_players

    options = dict(settings.env_config)
    opponent = options.pop("opponent", SELF_PLAY)
    players = count_players(game, options)
    if players == 1 and "opponent" in settings.env_config:
        raise InputError(f"{game} has one player. Remove opponent from env_config.")
    with error_context("opponent"):
        function = (
            load(opponent) if isinstance(opponent, str) and opponent != SELF_PLAY else opponent
        )
        if opponent != SELF_PLAY and (not callable(function) or isinstance(function, type)):
            raise InputError(f"{opponent!r} must be a function from an observation to an action.")
    return partial(TextArenaEnv, game, players, function if callable(function) else None, options)


def _openenv(url: str, settings: Settings) -> Callable[[], Any]:
    require_extra("websockets", "openenv")
    from env_runners.episodes.catalogues.openenv_env import OpenEnvSession, action_schema

    schema = action_schema(url := url.rstrip("/"))
    return partial(OpenEnvSession, url, schema, settings.env_config, settings.invalid_action_reward)


CATALOGUES = {"textarena": _textarena, "openenv": _openenv}
