"""The file names in a run's folder, and readers of its JSON files. Imports nothing heavy."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rewards.base.errors import InputError

CONFIG, METRICS, ROLLOUTS, IMAGES = "config.yaml", "metrics.jsonl", "rollouts", "images"
MODEL, ADAPTER, BEST, CHECKPOINTS = "model", "adapter", "best", "checkpoints"
EVALUATIONS = "evaluations"  # of `cohort eval`
RECORD = "cohort-run.json"
ROWS = "cohort-rows.json"  # those never solved, and those always solved
STAMP = "cohort.json"  # in a saved model: its iteration and its precision


def json_line(record: Mapping[str, Any]) -> bytes:
    return (json.dumps(record, allow_nan=False, default=str) + "\n").encode()


def is_run(folder: Path) -> bool:
    """Whether a folder has a config that a run wrote, and not a user's of the same name."""
    config = folder / CONFIG
    return config.is_file() and config.read_bytes().startswith(b"format_version:")


def read_stamp(folder: Path) -> dict[str, Any]:
    """Reads a saved model's cohort.json, or returns {} if it has none."""
    file = folder / STAMP
    return parse_line(file.read_bytes(), "iteration", int, str(file)) if file.exists() else {}


def read_record(run: Path) -> dict[str, Any]:
    """Reads a run's cohort-run.json, or returns {} if it has none."""
    file = run / RECORD
    return parse_line(file.read_bytes(), "commits", dict, str(file)) if file.exists() else {}


def read_rows(run: Path) -> dict[str, Any]:
    """Reads a run's cohort-rows.json, or returns {} if it has none."""
    file = run / ROWS
    return parse_line(file.read_bytes(), "iteration", int, str(file)) if file.exists() else {}


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines of metrics.jsonl, but for a last one that is unfinished."""
    path = run / METRICS
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                yield parse_line(line, "training_iteration", int, f"{path} line {number}")


def parse_line(line: bytes, key: str, kind: type, where: str) -> dict[str, Any]:
    """Parses a JSON object, and refuses one that lacks `key`."""
    try:
        record = json.loads(line, parse_constant=lambda _: None)
    except ValueError:
        raise InputError(f"{where} isn't JSON. Mend or remove that line.") from None
    if not isinstance(record, dict) or not isinstance(record.get(key), kind):
        raise InputError(f"{where} has no {key}. Mend or remove that line.")
    return record


def parse_group(line: bytes, path: Path, number: int) -> dict[str, Any]:
    where = f"{path} line {number}"
    group = parse_line(line, "completions", list, where)
    for completion in group["completions"]:
        if not isinstance(completion, dict) or not isinstance(completion.get("messages"), list):
            raise InputError(f"{where} has a completion without messages. Remove that line.")
    return group
