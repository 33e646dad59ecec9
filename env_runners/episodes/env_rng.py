"""Gives each env its own copy of the global generators of `random`, NumPy and torch.

Envs run side by side in threads, and Python has no hook for a switch between threads. So the global
functions are replaced by ones that look for the caller's episode. Outside an episode they use the
process's own generators, as before.
"""

import copyreg
import pkgutil
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, update_wrapper
from itertools import count
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from env_runners.records import derive_seed

# The names of torch's functions and methods that take a `generator`.
TORCH_RANDOM_OPS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
    | {"bernoulli", "binomial", "multinomial", "normal", "poisson"}
    | {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_"}
    | {"uniform_", "kaiming_uniform_", "_standard_gamma", "_sample_dirichlet"}
)
# The classes of generator that a user's code may hold, and how to make each from a seed.
CONSTRUCTORS: dict[type, Callable[[int], Any]] = {
    random.Random: random.Random,
    np.random.RandomState: np.random.RandomState,
    np.random.Generator: np.random.default_rng,
}


class Generators(NamedTuple):
    seed: int | None  # None for the process's own
    python: random.Random
    numpy: np.random.RandomState
    torch: torch.Generator
    users: dict[int, Any]  # per-episode versions of those in the user's code, by their number


_PROCESS = Generators(
    None, vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator, {}
)
_current = ContextVar("generators", default=_PROCESS)  # An async tool inherits its episode's.
_routing = threading.Lock()


def seed_thread(seed: int) -> None:
    # With one seed, the three would repeat each other's numbers, and those of an env's own seed.
    first, second, third = map(int, np.random.SeedSequence(seed).generate_state(3))
    own = random.Random(first), np.random.RandomState(second), torch.Generator().manual_seed(third)
    _current.set(Generators(seed, *own, {}))


def make_env_reseeded(make_env: Callable[[], Any]) -> Any:
    """Reseed the generators and make an env, since loading the user's code may have used them."""
    if (seed := _current.get().seed) is not None:
        seed_thread(seed)
    return make_env()


class EpisodeRngMode(TorchFunctionMode):
    """Makes torch's random ops on the CPU use the episode's generator, in this thread."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in TORCH_RANDOM_OPS and kwargs.get("generator") is None:
            given = (one.device for one in (*args, *kwargs.values()) if torch.is_tensor(one))
            device = kwargs.get("device")
            device = next(given, torch.get_default_device()) if device is None else device
            if torch.device(device).type == "cpu":
                kwargs = kwargs | {"generator": _current.get().torch}
        return func(*args, **kwargs)


class _DelegatingFunction:
    """Replaces a global function, such as `random.randint`, and calls the episode's."""

    def __init__(self, module: ModuleType, name: str, kind: str) -> None:
        update_wrapper(self, getattr(module, name))
        self._module, self._name, self._kind = module.__name__, name, kind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(_current.get(), self._kind), self._name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name. The original method would take a copy of its generator along."""
        return pkgutil.resolve_name, (f"{self._module}:{self._name}",)


def _proxy(choose: Callable[[Generators], Any], base: type) -> Any:
    """Make an instance of `base` that forwards every attribute to the caller's generator."""

    class Generator(base):
        pass

    def forwarded(self: Any, name: str) -> Any:
        return getattr(choose(_current.get()), name)

    generator = Generator(np.random.PCG64()) if base is np.random.Generator else Generator()
    Generator.__getattribute__ = forwarded  # type: ignore[method-assign]
    return generator


@contextmanager
def pickled_per_episode() -> Iterator[None]:
    """Pickle generators, such as an env file's globals, as proxies for per-episode ones."""
    numbers, table = count(), vars(copyreg)["dispatch_table"]
    for kind in CONSTRUCTORS:
        table[kind] = lambda generator: (_per_episode, (type(generator), next(numbers)))
    try:
        yield
    finally:
        for kind in CONSTRUCTORS:
            del table[kind]


def _per_episode(kind: type, number: int) -> Any:
    def choose(own: Generators) -> Any:
        if number not in own.users:
            own.users[number] = CONSTRUCTORS[kind](derive_seed(own.seed or 0, number) % 2**32)
        return own.users[number]

    return _proxy(choose, kind)


def _set_bit_generator(bitgen: np.random.BitGenerator) -> None:
    """Replace `np.random.set_bit_generator`, which would write into the proxy."""
    np.random.RandomState.__init__(_current.get().numpy, bitgen)


def patch_global_rngs() -> None:
    """Replace the global functions with proxies, also where modules imported them by name."""
    with _routing:
        _route_once()


@cache
def _route_once() -> None:
    proxies: dict[int, Any] = {id(vars(np.random)["set_bit_generator"]): _set_bit_generator}
    for kind, module in ("python", random), ("numpy", np.random):
        generator = getattr(_PROCESS, kind)
        # networkx, SciPy and scikit-learn draw from the generator itself.
        proxies[id(generator)] = _proxy(attrgetter(kind), type(generator))
        for name, function in vars(module).items():
            if getattr(function, "__self__", None) is generator:
                proxies[id(function)] = _DelegatingFunction(module, name, kind)
    # All are found first, so that no original is freed and its id used again.
    found = [
        (names, name, value)
        for names in _namespaces()
        for name, value in names.copy().items()
        if id(value) in proxies
    ]
    for names, name, value in found:
        names[name] = proxies[id(value)]
    # For `manual_seed` and `get_rng_state`. The draws go through `EpisodeRngMode`.
    vars(torch.random)["default_generator"] = _proxy(attrgetter("torch"), object)


def _namespaces() -> Iterator[dict[str, Any]]:
    for module in sys.modules.copy().values():
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
    if stats := sys.modules.get("scipy.stats"):  # Each distribution holds NumPy's generator.
        yield from (vars(one) for one in vars(stats).values() if hasattr(one, "_random_state"))
