"""Seeds the random generators of an agent's process, the same for all episodes of a group."""

import gc
import random

import numpy as np
import wrapt
from numpy.random import BitGenerator, SeedSequence


def loaded_generators() -> list[random.Random | BitGenerator]:
    """Find every generator in this process, such as one at the top of the agent's file."""
    kinds = random.Random, BitGenerator
    return [one for one in gc.get_objects() if issubclass(type(one), kinds)]


def seed_process(seed: int, loaded: list[random.Random | BitGenerator]) -> None:
    """Reseed the global and `loaded` generators, which would otherwise repeat in every fork."""
    for one in loaded:
        if isinstance(one, BitGenerator):
            one.state = type(one)([seed, one.random_raw()]).state
        else:
            one.seed(f"{seed} {one.random()}")
    # With one seed, the three would repeat each other's numbers, and those of the agent's `seed`.
    first, second, third = map(int, SeedSequence(seed).generate_state(3))
    random.seed(first)
    np.random.seed(second)
    # Importing torch takes seconds, so it is seeded only once the agent has imported it.
    wrapt.register_post_import_hook(lambda torch: torch.manual_seed(third), "torch")
