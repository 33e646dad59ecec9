"""Adds up how scores and the order within groups have changed, and puts that into words."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from env_runners.episodes.postprocessing import user_text
from env_runners.prompts.chat import Turn
from env_runners.records import Group

WHOLE = "whole reward"
SHOWN, MAX_CHARACTERS = 5, 240  # completions each way, and of each text
ORDERS = {
    "reversed": "a worse completion now beats a better one",
    "split": "all tied, and now they differ",
    "tied": "they differed, and now all tie, so they would teach nothing",
    "ties": "some ties were made or broken",
}

Score = float | None


class Move(NamedTuple):
    size: float  # of the change against its group's mean, which is what a model learns from
    change: float
    text: str


class Changes:
    def __init__(self) -> None:
        self.groups = 0
        self._pairs: dict[str, list[tuple[Score, Score]]] = defaultdict(list)
        self._orders: Counter[str] = Counter()
        self._moves: dict[str, list[Move]] = {"up": [], "down": []}

    def add(self, place: str, stored: dict[str, Any], group: Group, prefix: str) -> None:
        self.groups += 1
        completions, scores = stored["completions"], group.by_function
        for name in dict.fromkeys([*completions[0].get("rewards", {}), *scores]):
            then = [one.get("rewards", {}).get(name) for one in completions]
            self._pairs[prefix + name] += zip(
                then, scores.get(name, [None] * len(then)), strict=True
            )
        before, after = [one.get("reward") for one in completions], group.rewards
        self._pairs[WHOLE] += zip(before, after, strict=True)
        if not any(map(_differ, before, after)):
            return
        self._orders[_order_change(before, after)] += 1
        shifts = [(now or 0.0) - (then or 0.0) for then, now in zip(before, after, strict=True)]
        for index in (n for n in range(len(before)) if _differ(before[n], after[n])):
            details = "".join(
                f"\n    {name}: {_shown(cells[index])}"
                for name, cells in group.scores.extras.items()
                if cells[index] is not None
            )
            text = (
                f"  {_number(before[index])} → {_number(after[index])}, in {place}, from "
                f"{_shown(stored.get('row'))}\n    prompt: {_shown(_last_text(group))}"
                f"\n    reply: {_shown(group.episodes[index].text)}{details}"
            )
            moves = self._moves["up" if shifts[index] > 0 else "down"]
            move = Move(abs(shifts[index] - fmean(shifts)), abs(shifts[index]), text)
            (heapq.heappush if len(moves) < SHOWN else heapq.heappushpop)(moves, move)

    def lines(self) -> Iterator[str]:
        yield f"Rescored {len(self._pairs[WHOLE]):,} completions in {self.groups:,} groups.\n"
        names = sorted(self._pairs, key=lambda name: name == WHOLE)
        width = max(map(len, names))
        yield f"{'':{width}}  Stored mean     Mean now      Changed"
        changed = {name: sum(_differ(*pair) for pair in self._pairs[name]) for name in names}
        for name in names:
            sides = (
                [s for s in side if s is not None] for side in zip(*self._pairs[name], strict=True)
            )
            means = "  ".join(f"{_number(fmean(side) if side else None):>11}" for side in sides)
            yield f"{name:{width}}  {means}  {changed[name]:>11,}"
        if not any(changed.values()):
            yield "\nEvery score is as it was stored."
            return
        reordered = sum(self._orders[kind] for kind in ORDERS)
        yield f"\nThe order changes in {reordered:,} of {self.groups:,} groups."
        yield from (f"  In {self._orders[k]:,}, {ORDERS[k]}." for k in ORDERS if self._orders[k])
        for way, moves in self._moves.items():
            if moves:
                yield f"\nMoved {way} most, against their groups:"
                yield from (move.text for move in sorted(moves, reverse=True))


def _differ(then: Score, now: Score) -> bool:
    if then is None or now is None:
        return then is not now
    return not math.isclose(then, now, rel_tol=1e-12, abs_tol=1e-12)


def _signs(scores: Sequence[Score]) -> list[int]:
    """For each pair, which is ahead. An unscored completion has no advantage, like the mean."""
    mean = fmean([score for score in scores if score is not None] or [0.0])
    values = [mean if score is None else score for score in scores]
    return [(1 if a > b else -1) * _differ(a, b) for a, b in combinations(values, 2)]


def _order_change(before: Sequence[Score], after: Sequence[Score]) -> str:
    then, now = _signs(before), _signs(after)
    if then == now:
        return ""
    if any(a * b < 0 for a, b in zip(then, now, strict=True)):
        return "reversed"
    return "split" if not any(then) else "ties" if any(now) else "tied"


def _last_text(group: Group) -> str:
    return user_text(Turn(group.prompt).messages) if group.prompt else ""


def _number(score: Score) -> str:
    return "none" if score is None else f"{score:.4g}"


def _shown(value: Any) -> str:
    """Quotes a text on one line, so that no control character reaches the terminal."""
    text, half = str(value), MAX_CHARACTERS // 2
    return repr(text if len(text) <= MAX_CHARACTERS else f"{text[:half]}…{text[-half:]}")
