"""Seeds the generators of an episode's process, alike for a whole group."""

import gc
import importlib.util
import random
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import BitGenerator, SeedSequence


def loaded_generators() -> list[random.Random | BitGenerator]:
    """All in this process, such as one that the agent's file makes at its top."""
    kinds = random.Random, BitGenerator
    return [one for one in gc.get_objects() if issubclass(type(one), kinds)]


def seed_process(seed: int, loaded: list[random.Random | BitGenerator]) -> None:
    """Left alone, a generator would give the same numbers in every fork, whatever the task."""
    for one in loaded:
        if isinstance(one, BitGenerator):
            one.state = type(one)([seed, one.random_raw()]).state
        else:
            one.seed(f"{seed} {one.random()}")
    # Seeded alike, the three would repeat each other's numbers, and those of the agent's `seed`.
    first, second, third = map(int, SeedSequence(seed).generate_state(3))
    random.seed(first)
    np.random.seed(second)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(third)
    else:
        sys.meta_path.insert(0, _TorchSeeder(third))


class _TorchSeeder:
    """Seeds torch if the agent comes to import it, which takes too long to do in advance."""

    def __init__(self, seed: int) -> None:
        self._seed, self._searching = seed, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        spec: Any = importlib.util.find_spec(name)
        self._searching = False
        execute = spec.loader.exec_module

        def execute_and_seed(torch: ModuleType) -> None:
            execute(torch)
            torch.manual_seed(self._seed)

        spec.loader.exec_module = execute_and_seed
        return spec
