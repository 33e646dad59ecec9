"""Balances an optimizer step's tokens over the ranks."""

import heapq
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

# Groups are split, which computes a prompt twice, only while a rank has this much over the mean.
TOLERATED_LOAD = 1.1
BATCHES_TO_BALANCE = 4  # for each rank


class GroupSlice(NamedTuple):
    """Some of a group's episodes. Their tree has the shared tokens, and a branch for each."""

    group: int
    episodes: Sequence[int]
    shared_tokens: int
    own_tokens: Sequence[int]  # of all the group's episodes

    @property
    def tokens(self) -> int:
        return self.shared_tokens + sum(map(self.own_tokens.__getitem__, self.episodes))


Unit = Sequence[GroupSlice]  # what goes to one rank as a whole


def _tokens(unit: Unit) -> int:
    return sum(group_slice.tokens for group_slice in unit)


def _halves(unit: Unit) -> list[Unit]:
    if len(unit) > 1:
        return [unit[start::2] for start in (0, 1)]
    return [[unit[0]._replace(episodes=unit[0].episodes[start::2])] for start in (0, 1)]


def balance(task_batches: Sequence[Unit], ranks: int) -> list[list[GroupSlice]]:
    """Balances tree tokens over ranks, splitting task batches and groups only where it must.

    A rank has to fetch all of a task batch to get at any of it.
    """
    if len(task_batches) < BATCHES_TO_BALANCE * ranks:
        task_batches = [[group_slice] for group_slice in chain(*task_batches)]
    units, tried = [(_tokens(unit), unit) for unit in task_batches], []
    while True:
        shares: list[list[Unit]] = [[] for _ in range(ranks)]
        lightest = [(0, rank) for rank in range(ranks)]
        for tokens, unit in sorted(units, key=itemgetter(0), reverse=True):
            load, rank = lightest[0]
            shares[rank].append(unit)
            heapq.heapreplace(lightest, (load + tokens, rank))
        loads = [load for load, _ in sorted(lightest, key=itemgetter(1))]
        tried.append(([loads.count(0), *sorted(loads, reverse=True)], shares))
        heaviest = shares[loads.index(max(loads))]
        divisible = [unit for unit in heaviest if len(unit) > 1 or len(unit[0].episodes) > 1]
        if not divisible or max(loads) <= TOLERATED_LOAD * sum(loads) / ranks:
            _, best = min(tried, key=itemgetter(0))
            return [[*chain(*share)] for share in best]
        units = [(tokens, unit) for tokens, unit in units if unit is not divisible[-1]]
        units += [(_tokens(half), half) for half in _halves(divisible[-1])]
