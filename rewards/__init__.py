"""Text in, scores out. Exports the built-in reward functions, and imports nothing of Ray."""

from importlib import import_module
from typing import Any

# Imported on first use: Math-Verify and the OpenAI client each take about a second.
_MODULES = {
    "code_tests": "code_grading",
    "exact_match": "rules",
    "judge": "llm_judge",
    "math_answer": "math_grading",
    "reasoning_gym": "reasoning_gym_grading",
    "regex_match": "rules",
    "reward_model": "classifier",
    "soft_length_penalty": "rules",
    "think_format": "rules",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.builtin.{_MODULES[name]}"), name)
