"""Cohort's algorithm and its config."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from learner.import_conflicts import refuse_import_conflicts

if TYPE_CHECKING:
    from learner.algorithm import GRPO
    from learner.config import GRPOConfig
    from rewards.base.errors import InputError

__all__ = ["GRPO", "GRPOConfig", "InputError"]

_MODULES = {
    "GRPO": "learner.algorithm",
    "GRPOConfig": "learner.config",
    "InputError": "rewards.base.errors",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `learner.core` and `cohort --help` don't import Ray.
    if name not in _MODULES:
        raise AttributeError(f"module 'learner' has no attribute {name!r}")
    refuse_import_conflicts(ValueError)
    return getattr(import_module(_MODULES[name]), name)
