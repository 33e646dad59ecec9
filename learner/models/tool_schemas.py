"""Loads the key `tools`, and makes the JSON schemas that the model is shown."""

from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from env_runners.episodes import python_tool
from env_runners.episodes.tool_calls import tool_schema
from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context
from rewards.base.user_code.loading import load
from rewards.sandbox.selection import Sandbox


def load_tools(settings: Settings) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """Returns the functions, and the schemas of those and of the env's own tools, by name."""
    functions, schemas = {}, {}
    for entry in settings.tools:
        if entry == python_tool.NAME:  # Its own limit must end a cell before the env's does.
            timeout_s = min(python_tool.CELL_TIMEOUT_S, settings.env_timeout_s / 2)
            entry = python_tool.PythonTool(Sandbox.of(settings.sandbox), timeout_s)
        tool = load(entry) if isinstance(entry, str) else entry
        for one in tool if isinstance(tool, list) else [tool]:
            with error_context("tools"):
                schema = tool_schema(one) if isinstance(one, dict) else _function_schema(one)
            if (name := schema["name"]) in schemas:
                raise InputError(f"tools has two named {name}. Give each a name of its own.")
            schemas[name] = schema
            if callable(one):
                functions[name] = one
            elif settings.env is None:
                raise InputError(
                    f"tools: {name} is a schema, which an env must run. Set env, or use a function."
                )
    return functions, schemas


def _function_schema(function: Any) -> dict[str, Any]:
    if isinstance(function, python_tool.PythonTool):
        return python_tool.SCHEMA
    if not getattr(function, "__name__", "").isidentifier():
        raise InputError(f"{function!r:.80} is neither a JSON schema nor a function with a name.")
    try:
        return get_json_schema(function)["function"]
    except Exception as error:  # transformers' errors for these share no base class.
        raise InputError(
            f"{error}\nA tool needs type hints, and a docstring with an `Args:` section."
        ) from None
