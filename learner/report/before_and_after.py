"""Compares two evaluations prompt by prompt: a run's first and last, or two runs' last."""

import json
import math
import re
from collections import Counter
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
    identity: int | None  # of its prompt, which an env that failed may never have shown


def before_and_after(run: Path, examples: int, warm_up: int = 0) -> list[dict[str, Any]]:
    """A comparison for each held-out set, with up to `examples` prompts won and as many lost.

    A run that was evaluated between its `warm_up` and what followed gets one for each phase.
    """
    files = _evaluations(run)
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


def between_runs(baseline: Path, run: Path, examples: int) -> list[dict[str, Any]]:
    """A comparison of two runs' last evaluations, for each held-out set that they share."""
    if not (first := _evaluations(baseline)) or not (last := _evaluations(run)):
        return []
    alike = _scoring_id(first[-1][1]) == _scoring_id(last[-1][1])
    return [one | {"alike": alike} for one in _comparisons(first[-1], last[-1], examples)]


def _evaluations(run: Path) -> list[tuple[int, Path]]:
    found = (re.fullmatch(r"(\d+)-evaluation\.jsonl", p.name) for p in (run / ROLLOUTS).glob("*"))
    return sorted((int(match[1]), run / ROLLOUTS / match[0]) for match in found if match)


def _comparisons(
    first: tuple[int, Path], last: tuple[int, Path], examples: int
) -> list[dict[str, Any]]:
    before, after = dict(_results(first[1])), dict(_results(last[1]))
    sets: dict[str, list[tuple[PromptResult, PromptResult]]] = {}
    for key in (key for key in before if key in after):
        # The rows may differ between runs, or change when one resumes.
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


def _results(path: Path) -> Iterator[tuple[tuple[str, str, int], PromptResult]]:
    """Yields each prompt's result by its set and row, since task numbers depend on a run's seed."""
    with path.open("rb") as file:
        groups = (parse_group(line, path, number) for number, line in enumerate(file, 1))
        found = [
            (g.get("task", 0), str(g.get("set", "")), str(g.get("row", "")), _result(g))
            for g in groups
        ]
    seen = Counter[tuple[str, str]]()  # An env's episodes have no rows to tell them apart.
    for _, name, row, result in sorted(found, key=lambda one: one[0]):
        seen[name, row] += 1
        if result:
            yield (name, row, seen[name, row]), result


def _result(group: dict[str, Any]) -> PromptResult | None:
    if not (scored := [one for one in group["completions"] if one.get("reward") is not None]):
        return None
    mean = fmean(completion["reward"] for completion in scored)
    typical = min(scored, key=lambda completion: abs(completion["reward"] - mean))
    failed = all(completion.get("failed") for completion in scored)
    identity = None if failed else _identity(group.get("prompt"))
    prompt, reply = _tail(group.get("prompt")), _tail(typical["messages"])
    return PromptResult(str(group.get("row", "")), prompt, mean, reply, identity)


def _identity(prompt: Any) -> int:
    """Hashes a prompt without its system message, in which two runs may well differ."""
    if isinstance(prompt, list):
        prompt = [message for message in prompt if message.get("role") != "system"]
    return hash(json.dumps(prompt))


def _tail(value: Any) -> str:
    """The end of a text or of a chat's last message, where the question or answer stands."""
    if isinstance(value, list):
        value = value[-1].get("content") if value else ""
    if isinstance(value, list):
        value = " ".join(part.get("text", "[image]") for part in value)
    text = str(value or "")
    return text if len(text) <= MAX_CHARACTERS else f"…{text[-MAX_CHARACTERS:]}"
