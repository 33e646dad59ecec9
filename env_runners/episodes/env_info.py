"""Reads flags and metrics from an env's `info`, which may hold anything."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

INVALID = "invalid_action"
MESSAGE, TOOL_ERRORS = "cohort/message", "cohort/tool_errors"  # from `ToolEnv`
OPPONENT = "cohort/opponent"  # an `OpponentTurn`, where the observation is the opponent's
MAX_DEPTH = 3
LARGEST = 1e300  # so that a batch's sum is finite too


class OpponentTurn(NamedTuple):
    play: Callable[[str], tuple[Any, ...]]  # as `step`, with the opponent's action
    choose: Callable[[], str] | None  # gives that action, unless the policy is to
    is_first: bool  # of its turns in this game


def as_mapping(info: Any) -> Mapping[Any, Any]:
    return info if isinstance(info, Mapping) else {}


def is_invalid(info: Any) -> bool:
    value = as_mapping(info).get(INVALID)
    return bool(value if isinstance(value, str | list | tuple | dict) else _number(value))


def metrics_in(info: Any, name: str = "env", depth: int = MAX_DEPTH) -> dict[str, float]:
    """Flatten the numbers in `info` into metrics, named by their paths under `name`."""
    if (number := _number(info)) is not None:
        return {name: number}
    found: dict[str, float] = {}
    for key, value in as_mapping(info).items() if depth else ():
        if key not in (INVALID, MESSAGE, TOOL_ERRORS):
            found |= metrics_in(value, f"{name}/{key}", depth - 1)
    return found


def _number(value: Any) -> float | None:
    if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
        value = value.item()
    return float(value) if isinstance(value, Real) and abs(value) < LARGEST else None  # type: ignore[operator]
