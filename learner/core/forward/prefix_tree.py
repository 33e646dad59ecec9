"""Token sequences as a prefix tree, laid out depth first.

In that order a token's descendants follow it without a gap, so token `j` is on the path to token
`i` exactly when `j <= i < ends[j]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from env_runners.shared_prefixes import depth_first, new_tokens


class Tree(NamedTuple):
    """A tree of T tokens."""

    positions: np.ndarray  # [T] depth in the tree
    ends: np.ndarray  # [T] one past the token's last descendant
    paths: list[np.ndarray]  # for each sequence, where its tokens lie


def lay_out(sequences: Sequence[np.ndarray]) -> Tree:
    order = depth_first(sequences)
    added = new_tokens([sequences[index] for index in order])
    positions, ends = np.empty((2, sum(added)), dtype=np.int64)
    paths = {}
    path, size = np.empty(0, dtype=np.int64), 0
    for index, count in zip(order, added, strict=True):
        sequence = sequences[index]
        path = np.concatenate([path[: len(sequence) - count], np.arange(size, size + count)])
        size += count
        positions[path], ends[path] = np.arange(len(path)), size
        paths[index] = path
    return Tree(positions, ends, [paths[index] for index in range(len(sequences))])


def padded(layout: Tree, length: int) -> Tree:
    """Pads the tree once, so that no layer has to. Padding sees only itself."""
    padding = np.arange(len(layout.ends), length)
    positions = np.concatenate([layout.positions, np.zeros_like(padding)])
    return Tree(positions, np.concatenate([layout.ends, padding + 1]), layout.paths)
