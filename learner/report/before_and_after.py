"""Compares a run's first evaluation with its last, prompt by prompt."""

import json
import math
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.special import stdtrit

from learner.storage.run_files import ROLLOUTS, parse_group

MAX_CHARACTERS = 300


class PromptResult(NamedTuple):
    row: str
    prompt: str
    reward: float  # the mean over its completions
    reply: str  # one whose reward is closest to that
    identity: int | None  # of its whole prompt, which an env that failed may never have shown


def before_and_after(run: Path, examples: int, warm_up: int = 0) -> list[dict[str, Any]]:
    """A comparison for each held-out set, with up to `examples` prompts won and as many lost.

    A run that was evaluated between its `warm_up` and what followed gets one for each phase.
    """
    found = (re.fullmatch(r"(\d+)-evaluation\.jsonl", p.name) for p in (run / ROLLOUTS).glob("*"))
    files = sorted((int(match[1]), run / ROLLOUTS / match[0]) for match in found if match)
    # The latest evaluations that were scored alike.
    alike = [list(own) for _, own in groupby(files, key=lambda file: _scoring_id(file[1]))]
    if not (files := next((own for own in reversed(alike) if len(own) > 1), [])):
        return []
    if between := [file for file in files[1:-1] if file[0] == warm_up]:
        phases = {"warm-up": (files[0], *between), "GRPO": (*between, files[-1])}
        return [
            one | {"phase": phase}
            for phase, (first, last) in phases.items()
            for one in _comparisons(first, last, examples // 2)
        ]
    return _comparisons(files[0], files[-1], examples)


def _comparisons(
    first: tuple[int, Path], last: tuple[int, Path], examples: int
) -> list[dict[str, Any]]:
    before, after = dict(_results(first[1])), dict(_results(last[1]))
    sets: dict[str, list[tuple[PromptResult, PromptResult]]] = {}
    for key in (key for key in before if key in after):
        # The rows may change when a run resumes.
        if len({before[key].identity, after[key].identity} - {None}) <= 1:
            sets.setdefault(key[0], []).append((before[key], after[key]))
    each, iterations = examples // max(1, len(sets)), [first[0], last[0]]
    return [{"set": n, "iterations": iterations} | _compare(sets[n], each) for n in sets]


def _scoring_id(path: Path) -> str | None:
    """Identifies the reward settings with which an evaluation was scored."""
    with path.open("rb") as file:
        line = file.readline()
    return parse_group(line, path, 1).get("measure") if line else None


def _compare(pairs: list[tuple[PromptResult, PromptResult]], examples: int) -> dict[str, Any]:
    def change(pair: tuple[PromptResult, PromptResult]) -> float:
        return pair[1].reward - pair[0].reward

    def shown(result: PromptResult) -> dict[str, Any]:
        return {key: value for key, value in result._asdict().items() if key != "identity"}

    def listed(sign: int) -> dict[str, Any]:
        own = sorted((p for p in pairs if sign * change(p) > 0), key=lambda p: -abs(change(p)))
        return {"count": len(own), "examples": [[*map(shown, pair)] for pair in own[:examples]]}

    return {
        "prompts": len(pairs),
        "before": _interval([first.reward for first, _ in pairs]),
        "after": _interval([last.reward for _, last in pairs]),
        "change": _interval([*map(change, pairs)]),
        "won": listed(+1),
        "lost": listed(-1),
    }


def _interval(values: list[float]) -> dict[str, float | None]:
    """The mean, and the margin of its 95% Student's t interval."""
    size = len(values)
    margin = float(stdtrit(size - 1, 0.975)) * stdev(values) / math.sqrt(size) if size > 1 else None
    return {"mean": fmean(values), "margin": margin}


def _results(path: Path) -> Iterator[tuple[tuple[str, str], PromptResult]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            group = parse_group(line, path, number)
            if scored := [c for c in group["completions"] if c.get("reward") is not None]:
                mean = fmean(completion["reward"] for completion in scored)
                typical = min(scored, key=lambda completion: abs(completion["reward"] - mean))
                texts = _tail(group.get("prompt")), _tail(typical["messages"])
                failed = all(completion.get("failed") for completion in scored)
                identity = None if failed else hash(json.dumps(group.get("prompt")))
                result = PromptResult(str(group.get("row", "")), texts[0], mean, texts[1], identity)
                yield (str(group.get("set", "")), str(group.get("task"))), result


def _tail(value: Any) -> str:
    """The end of a text or of a chat's last message, where the question or answer stands."""
    if isinstance(value, list):
        value = value[-1].get("content") if value else ""
    if isinstance(value, list):
        value = " ".join(part.get("text", "[image]") for part in value)
    text = str(value or "")
    return text if len(text) <= MAX_CHARACTERS else f"…{text[-MAX_CHARACTERS:]}"
