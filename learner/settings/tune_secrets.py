"""Wraps a config's secrets so that they reach Tune's trials but none of its files."""

import copy
import operator
import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import ray
from ray import cloudpickle
from ray.tune.search.sample import Categorical, Function

from learner.settings.validation import DATA_KEYS, map_keys, map_value
from rewards.base.errors import InputError
from rewards.base.secret_masker import MASK, known, register, secrets_in, without_words


class Sealed:
    """A secret value, which is pickled for a call to a Ray actor and emptied for a file.

    Tune treats it as it does any object: searchers and trials' names get a placeholder, and
    `Tuner.restore` puts back the one from the `param_space` that it is given.
    """

    __slots__ = ("value",)  # so that what looks into an object's attributes finds nothing

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __repr__(self) -> str:
        return MASK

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
    """Wraps each value that holds a secret in `Sealed`, in search spaces too."""
    register(secrets_of(values))
    return map_keys(values, _seal)


def _seal(value: Any, name: str) -> Any:
    if isinstance(value, Function):
        return Function(lambda config: map_value(value.sample(config), name, _seal))
    if isinstance(value, Categorical):
        choice = copy.copy(value)
        choice.categories = [map_value(one, name, _seal) for one in value.categories]
        return value if all(map(operator.is_, choice.categories, value.categories)) else choice
    return (
        Sealed(value) if secrets_in(value, name) or _contains_known_secret(value, name) else value
    )


def _contains_known_secret(value: Any, name: str) -> bool:
    """Whether a value contains a known secret. A function's pickle has the variables it uses."""
    secrets, text = without_words(known()), value if isinstance(value, str) else ""
    if secrets and not text and name not in DATA_KEYS:
        with suppress(TypeError, pickle.PicklingError):  # Then Tune can't store it either.
            text = cloudpickle.dumps(value).decode(errors="replace")
    return any(secret in text for secret in secrets)


def unsealed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Unwraps each `Sealed` value, and refuses one that a file has emptied."""

    def unseal(value: Any, name: str) -> Any:
        if isinstance(value, Sealed) and value.value is None:
            raise InputError(
                f"{name} held a secret, which Tune's files don't keep. Pass it again, as in "
                "Tuner.restore(path, GRPO, param_space=config, resume_errored=True)."
            )
        return value.value if isinstance(value, Sealed) else value

    return map_keys(values, unseal)


def lacks_secrets(values: Mapping[str, Any]) -> bool:
    """Whether a trial's config is from Tune's files, where its `Sealed` values were emptied."""
    try:
        unsealed(values)
    except InputError:
        return True
    return False


def refuse_unsealed(values: Mapping[str, Any]) -> None:
    """Refuses a trial's config that isn't from `sealed`, before Tune has written it anywhere."""
    if "_folder" in values and "_secrets" not in values:
        return  # An earlier release has stored it, and Tune forgets a sweep that fails to restore.
    if keys := [key for key, value in values.items() if secrets_of({key: value})]:
        raise InputError(
            f"{', '.join(keys)} in param_space holds a secret, which Tune would write to its "
            "files. Pass a GRPOConfig as param_space: GRPOConfig().update_from_dict(keys)."
        )
