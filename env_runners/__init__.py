"""Tasks in, scored groups out: the runner, its engines and its episodes. Imports `rewards`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from env_runners.episodes.text_actions import TextActions

__all__ = ["TextActions"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `learner.core` can use this package's records without gymnasium.
    if name != "TextActions":
        raise AttributeError(f"module 'env_runners' has no attribute {name!r}")
    return import_module("env_runners.episodes.text_actions").TextActions
