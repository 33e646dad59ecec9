"""Balances an optimizer step's tokens over the ranks."""

import heapq
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

# Groups are split, which computes a prompt twice, only while a rank has this much over the mean.
TOLERATED_LOAD = 1.1
BATCHES_TO_BALANCE = 4  # for each rank


class GroupSlice(NamedTuple):
    """Some of a group's episodes. Their tree has the `stem`, and a branch for each."""

    group: int
    episodes: Sequence[int]
    shared_tokens: int
    own_tokens: Sequence[int]  # of all the group's episodes

    @property
    def tokens(self) -> int:
        return self.shared_tokens + sum(map(self.own_tokens.__getitem__, self.episodes))


class _Unit(NamedTuple):
    tokens: int
    slices: Sequence[GroupSlice]

    @classmethod
    def of(cls, *slices: GroupSlice) -> "_Unit":
        return cls(sum(group_slice.tokens for group_slice in slices), slices)

    @property
    def divisible(self) -> bool:
        return len(self.slices) > 1 or len(self.slices[0].episodes) > 1

    def halves(self) -> list["_Unit"]:
        if len(self.slices) > 1:
            return [_Unit.of(*self.slices[start::2]) for start in (0, 1)]
        (one,) = self.slices
        return [_Unit.of(one._replace(episodes=one.episodes[start::2])) for start in (0, 1)]


def balance(task_batches: Sequence[Sequence[GroupSlice]], ranks: int) -> list[list[GroupSlice]]:
    """Balances tree tokens over ranks, keeping lots and groups whole where that is nearly as even.

    A rank has to fetch all of a lot to get at any of it.
    """
    if len(task_batches) < BATCHES_TO_BALANCE * ranks:
        task_batches = [[group_slice] for task_batch in task_batches for group_slice in task_batch]
    units, tried = [_Unit.of(*task_batch) for task_batch in task_batches], []
    while True:
        hands: list[list[_Unit]] = [[] for _ in range(ranks)]
        lightest = [(0, rank) for rank in range(ranks)]
        for one in sorted(units, key=lambda one: -one.tokens):
            load, rank = lightest[0]
            hands[rank].append(one)
            heapq.heapreplace(lightest, (load + one.tokens, rank))
        loads = [load for load, _ in sorted(lightest, key=itemgetter(1))]
        tried.append(([loads.count(0), *sorted(loads, reverse=True)], hands))
        divisible = [one for one in hands[loads.index(max(loads))] if one.divisible]
        if not divisible or max(loads) <= TOLERATED_LOAD * sum(loads) / ranks:
            _, best = min(tried, key=itemgetter(0))
            return [[group_slice for one in hand for group_slice in one.slices] for hand in best]
        whole = divisible[-1]
        units = [one for one in units if one is not whole] + whole.halves()
