"""Measures the prefixes that token sequences share."""

from collections.abc import Sequence

import numpy as np


def depth_first(sequences: Sequence[np.ndarray]) -> list[int]:
    """Order the sequences so that each shares its longest prefix with the one before."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def new_tokens(sequences: Sequence[np.ndarray]) -> list[int]:
    """Count the tokens that each sequence, in depth-first order, adds to their prefix tree."""
    return [
        len(sequence) - (shared_length(sequences[index - 1], sequence) if index else 0)
        for index, sequence in enumerate(sequences)
    ]


def tree_size(sequences: Sequence[np.ndarray]) -> int:
    return sum(new_tokens([sequences[index] for index in depth_first(sequences)]))
