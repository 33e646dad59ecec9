"""Finds run folders, and reads their metrics."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

CONFIG, METRICS, ROLLOUTS = "config.yaml", "metrics.jsonl", "rollouts"
MAX_DEPTH = 3  # a folder of experiments: <experiment>/<trial>/run


def find_runs(folders: Sequence[Path]) -> dict[str, Path]:
    """The runs at or below the folders, each under a name that tells it from the others."""
    if not folders:
        raise ValueError("Name a run's output_dir, or a Tune experiment's folder.")
    runs: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"{folder} isn't a folder. Name a run's output_dir.")
        if not (found := list(_below(folder.resolve(), MAX_DEPTH))):
            raise ValueError(
                f"{folder} holds no run: no {CONFIG} that Cohort wrote is in it or below it. "
                "Name a run's output_dir, or a Tune experiment's folder."
            )
        runs += found
    trials = {run.parent if run.name == "run" and len(runs) > 1 else run: run for run in runs}
    if len(trials) < len(set(runs)):
        trials = {run: run for run in runs}
    root = os.path.commonpath([trial.parent for trial in trials])
    return {str(trial.relative_to(root)): run for trial, run in trials.items()}


def _below(folder: Path, depth: int) -> Iterator[Path]:
    config = folder / CONFIG
    if config.is_file() and config.read_bytes().startswith(b"format_version:"):
        yield folder
    elif depth:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and os.access(child, os.R_OK | os.X_OK):
                yield from _below(child, depth - 1)


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """A last line that is still being written, or that a crash cut short, is left out."""
    path = run / METRICS
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                yield parse_line(line, "training_iteration", int, f"{path} line {number}")


def parse_line(line: bytes, key: str, kind: type, where: str) -> dict[str, Any]:
    """A JSON object that has `key`."""
    try:
        record = json.loads(line, parse_constant=lambda _: None)
    except ValueError:
        raise ValueError(f"{where} isn't JSON. Mend or remove that line.") from None
    if not isinstance(record, dict) or not isinstance(record.get(key), kind):
        raise ValueError(f"{where} has no {key}. Mend or remove that line.")
    return record
