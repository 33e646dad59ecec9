"""The environment of an agent that builds its client the usual way, with no arguments."""

import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
UNSET_KEY = "cohort-sets-this-for-each-episode"
CLIENTS = {"openai": ("OpenAI", "AsyncOpenAI"), "anthropic": ("Anthropic", "AsyncAnthropic")}


def takes_address(agent: Callable[..., Any]) -> bool:
    """Whether the function is given `base_url`. If so, it keeps the user's environment."""
    parameters = inspect.signature(agent).parameters.values()
    return any(one.name == "base_url" or one.kind is one.VAR_KEYWORD for one in parameters)


def pointed_at(base_url: str) -> dict[str, str]:
    """Return this process's environment, with the clients of all frameworks sent to `base_url`."""
    own = dict.fromkeys(KEYS, UNSET_KEY)
    own |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url)
    names = "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"
    own |= dict.fromkeys(names, base_url.removesuffix("/v1"))
    own["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or that SDK would send each episode to OpenAI
    return {k: v for k, v in os.environ.items() if k != "ANTHROPIC_AUTH_TOKEN"} | own


@contextmanager
def with_any_keys() -> Iterator[None]:
    """Let a file be loaded that builds a client at its top, which fails where there is no key."""
    added = [name for name in KEYS if name not in os.environ]
    os.environ.update(dict.fromkeys(added, UNSET_KEY))
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def loaded_clients() -> list[Any]:
    """Find the SDKs' clients that were built before any episode had a key."""
    loaded = (package for package in CLIENTS if package in sys.modules)
    kinds = tuple(getattr(sys.modules[one], name) for one in loaded for name in CLIENTS[one])
    clients = (one for one in gc.get_objects() if issubclass(type(one), kinds))
    return [client for client in clients if client.api_key == UNSET_KEY]


def use_key(key: str, clients: list[Any]) -> None:
    os.environ.update(dict.fromkeys(KEYS, key))
    for client in clients:
        client.api_key = key
