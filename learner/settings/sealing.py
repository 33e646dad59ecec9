"""Hands a config's secrets to Tune in a form that reaches its trials, and none of its files."""

import copy
import operator
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import ray
from ray import cloudpickle
from ray.tune.search.sample import Categorical, Function

from learner.settings.validation import DATA_KEYS, KEYS
from rewards.errors import InputError
from rewards.secrets import MARK, known, map_leaves, register, secrets_in, without_words

_PART = "a part"  # in place of a key's name, for the keys of one part of a mixture


class Sealed:
    """A value that holds a secret. A call to a Ray actor carries it along, and a file doesn't.

    Tune treats it as it does any object: searchers and trials' names get a placeholder, and
    `Tuner.restore` puts back the one from the `param_space` that it is given.
    """

    __slots__ = ("value",)  # so that what looks into an object's attributes finds nothing

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __repr__(self) -> str:
        return MARK

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        context = ray._private.worker.global_worker.get_serialization_context
        for_a_call = ray.is_initialized() and context().is_in_band_serialization()
        return Sealed, (self.value,) if for_a_call else ()


def secrets_of(values: Mapping[str, Any]) -> set[str]:
    """The secrets in a config's keys, those in `tune.choice` included."""
    found: set[str] = set()

    def collect(value: Any, name: str) -> Any:
        if isinstance(value, Categorical):
            map_value({"grid_search": value.categories}, name, collect)
        else:
            found.update(secrets_in(value, name))
        return value

    map_keys(values, collect)
    return found


def sealed(values: Mapping[str, Any]) -> dict[str, Any]:
    """With a `Sealed` in place of each value that holds a secret, in search spaces too."""
    register(secrets_of(values))
    return map_keys(values, _seal)


def _seal(value: Any, name: str) -> Any:
    if isinstance(value, Function):
        return Function(lambda config: map_value(value.sample(config), name, _seal))
    if isinstance(value, Categorical):
        choice = copy.copy(value)
        choice.categories = [map_value(one, name, _seal) for one in value.categories]
        return value if all(map(operator.is_, choice.categories, value.categories)) else choice
    return Sealed(value) if secrets_in(value, name) or _has_a_copy(value, name) else value


def _has_a_copy(value: Any, name: str) -> bool:
    """Whether a known secret is in it. A function's pickle has the variables that it uses."""
    secrets, text = without_words(known()), value if isinstance(value, str) else ""
    if secrets and not text and name not in DATA_KEYS:
        with suppress(TypeError, pickle.PicklingError):  # Then Tune can't store it either.
            text = cloudpickle.dumps(value).decode(errors="replace")
    return any(secret in text for secret in secrets)


def unsealed(values: Mapping[str, Any]) -> dict[str, Any]:
    def unseal(value: Any, name: str) -> Any:
        if isinstance(value, Sealed) and value.value is None:
            raise InputError(
                f"{name} held a secret, which Tune's files don't keep. Pass it again, as in "
                "Tuner.restore(path, GRPO, param_space=config, resume_errored=True)."
            )
        return value.value if isinstance(value, Sealed) else value

    return map_keys(values, unseal)


def map_keys(values: Mapping[str, Any], change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """Applies `change` to the leaves of Cohort's keys and RLlib's callbacks, with their names."""
    keys = [key for key in values if key in KEYS or str(key).startswith("callbacks")]
    return dict(values) | {key: map_value(values[key], key, change) for key in keys}


def map_value(value: Any, key: str, change: Callable[[Any, str], Any]) -> Any:
    """Leaves rows alone: they may be millions, and are data rather than settings."""
    if type(value) is dict and list(value) == ["grid_search"]:
        return {"grid_search": [map_value(one, key, change) for one in value["grid_search"]]}
    if type(value) is dict and key == _PART:
        return map_keys(value, change)
    if type(value) is dict and key in (*DATA_KEYS, "mixture"):
        inner = _PART if key == "mixture" else key
        return {name: map_value(one, inner, change) for name, one in value.items()}
    is_list = key in DATA_KEYS and isinstance(value, list | tuple)
    are_rows = is_list and any(isinstance(first, Mapping) for first in value[:1])
    return value if are_rows else map_leaves(value, key, change)
