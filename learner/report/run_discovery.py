"""Finds run folders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from learner.storage.run_files import CONFIG, is_run
from rewards.base.errors import InputError

MAX_DEPTH = 3  # a folder of experiments: <experiment>/<trial>/run


def find_runs(folders: Sequence[Path]) -> dict[str, Path]:
    """The runs at or below the folders, each under a name that tells it from the others."""
    if not folders:
        raise InputError("Name a run's output_dir, or a Tune experiment's folder.")
    runs: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} isn't a folder. Name a run's output_dir.")
        if not (found := list(_below(folder.resolve(), MAX_DEPTH))):
            raise InputError(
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
    if is_run(folder):
        yield folder
    elif depth:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and os.access(child, os.R_OK | os.X_OK):
                yield from _below(child, depth - 1)
