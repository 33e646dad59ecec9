"""Covers a grid of parameters with a few of its rows."""

from itertools import combinations, product

import pytest


def pairwise(*axes):
    """All rows of a grid. Those that aren't needed to show every pair of values are `thorough`."""
    rows = [*product(*(range(len(axis)) for axis in axes))]
    pairs = {row: set(combinations(enumerate(row), 2)) for row in rows}
    missing, needed = set().union(*pairs.values()), set()
    while missing:
        needed.add(best := max(rows, key=lambda row: len(pairs[row] & missing)))
        missing -= pairs[best]
    return [
        pytest.param(
            *(axis[index] for axis, index in zip(axes, row, strict=True)),
            marks=() if row in needed else pytest.mark.thorough,
        )
        for row in rows
    ]
