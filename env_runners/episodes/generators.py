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
TORCH_DRAWS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
    | {"bernoulli", "binomial", "multinomial", "normal", "poisson"}
    | {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_"}
    | {"uniform_", "kaiming_uniform_", "_standard_gamma", "_sample_dirichlet"}
)
# From the class of a generator that a user's code may hold, to what makes one from a seed.
MAKERS: dict[type, Callable[[int], Any]] = {
    random.Random: random.Random,
    np.random.RandomState: np.random.RandomState,
    np.random.Generator: np.random.default_rng,
}


class Generators(NamedTuple):
    seed: int | None  # None for the process's own
    python: random.Random
    numpy: np.random.RandomState
    torch: torch.Generator
    users: dict[int, Any]  # in place of those that came with the user's code, by their number


_PROCESS = Generators(
    None, vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator, {}
)
_current = ContextVar("generators", default=_PROCESS)  # An async tool inherits its episode's.
_routing = threading.Lock()


def use_own(seed: int) -> None:
    """Gives the calling thread new generators. Equal seeds give equal draws."""
    # Seeded alike, the three would repeat each other's numbers, and those of an env's own seed.
    first, second, third = map(int, np.random.SeedSequence(seed).generate_state(3))
    own = random.Random(first), np.random.RandomState(second), torch.Generator().manual_seed(third)
    _current.set(Generators(seed, *own, {}))


def afresh(make_env: Callable[[], Any]) -> Any:
    """Makes an env on reseeded generators, since the first episode also loads the user's code."""
    if (seed := _current.get().seed) is not None:
        use_own(seed)
    return make_env()


class TorchDraws(TorchFunctionMode):
    """Within this, a thread's draws on the CPU come from the episode's generator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in TORCH_DRAWS and kwargs.get("generator") is None:
            given = (one.device for one in (*args, *kwargs.values()) if torch.is_tensor(one))
            device = kwargs.get("device")
            device = next(given, torch.get_default_device()) if device is None else device
            if torch.device(device).type == "cpu":
                kwargs = kwargs | {"generator": _current.get().torch}
        return func(*args, **kwargs)


class _DelegatingFunction:
    """Stands in for a global function, such as `random.randint`."""

    def __init__(self, module: ModuleType, name: str, kind: str) -> None:
        update_wrapper(self, getattr(module, name))
        self._module, self._name, self._kind = module.__name__, name, kind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(_current.get(), self._kind), self._name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name. The original is a method, and would take a copy of its generator along."""
        return pkgutil.resolve_name, (f"{self._module}:{self._name}",)


def _stand_in(choose: Callable[[Generators], Any], base: type) -> Any:
    """An instance of `base` that passes everything on to one of the caller's generators."""

    class Generator(base):
        pass

    def forwarded(self: Any, name: str) -> Any:
        return getattr(choose(_current.get()), name)

    generator = Generator(np.random.PCG64()) if base is np.random.Generator else Generator()
    Generator.__getattribute__ = forwarded  # type: ignore[method-assign]
    return generator


@contextmanager
def pickled_per_episode() -> Iterator[None]:
    """Within this, a pickled generator, as from the top of an env's file, becomes a stand-in."""
    numbers, table = count(), vars(copyreg)["dispatch_table"]
    for kind in MAKERS:
        table[kind] = lambda generator: (_per_episode, (type(generator), next(numbers)))
    try:
        yield
    finally:
        for kind in MAKERS:
            del table[kind]


def _per_episode(kind: type, number: int) -> Any:
    def choose(own: Generators) -> Any:
        if number not in own.users:
            own.users[number] = MAKERS[kind](derive_seed(own.seed or 0, number) % 2**32)
        return own.users[number]

    return _stand_in(choose, kind)


def _set_bit_generator(bitgen: np.random.BitGenerator) -> None:
    """NumPy's own would write into the stand-in."""
    np.random.RandomState.__init__(_current.get().numpy, bitgen)


def route_globals() -> None:
    """Puts the stand-ins in place, also in modules that have imported the functions by name."""
    with _routing:
        _route_once()


@cache
def _route_once() -> None:
    stand_ins: dict[int, Any] = {id(vars(np.random)["set_bit_generator"]): _set_bit_generator}
    for kind, module in ("python", random), ("numpy", np.random):
        generator = getattr(_PROCESS, kind)
        # networkx, SciPy and scikit-learn draw from the generator itself.
        stand_ins[id(generator)] = _stand_in(attrgetter(kind), type(generator))
        for name, function in vars(module).items():
            if getattr(function, "__self__", None) is generator:
                stand_ins[id(function)] = _DelegatingFunction(module, name, kind)
    # All are found first, so that no original is freed and its id used again.
    found = [
        (names, name, value)
        for names in _namespaces()
        for name, value in names.copy().items()
        if id(value) in stand_ins
    ]
    for names, name, value in found:
        names[name] = stand_ins[id(value)]
    # For `manual_seed` and `get_rng_state`. The draws go through `TorchDraws`.
    vars(torch.random)["default_generator"] = _stand_in(attrgetter("torch"), object)


def _namespaces() -> Iterator[dict[str, Any]]:
    for module in sys.modules.copy().values():
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
    if stats := sys.modules.get("scipy.stats"):  # Each distribution holds NumPy's generator.
        yield from (vars(one) for one in vars(stats).values() if hasattr(one, "_random_state"))
