"""Cohort's algorithm and its config."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from learner.shadowing import refuse_shadowing

if TYPE_CHECKING:
    from learner.algorithm import GRPO
    from learner.config import GRPOConfig

__all__ = ["GRPO", "GRPOConfig"]

_MODULES = {"GRPO": "learner.algorithm", "GRPOConfig": "learner.config"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `learner.core` and `cohort --help` don't import Ray.
    if name not in _MODULES:
        raise AttributeError(f"module 'learner' has no attribute {name!r}")
    refuse_shadowing(actors=False)
    return getattr(import_module(_MODULES[name]), name)
