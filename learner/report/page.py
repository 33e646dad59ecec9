"""Puts runs, the chart library and the page's own files into one HTML file."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from string import Template
from typing import Any

from learner.monitoring.health_checks import CHOSEN, FIRST, LATEST, health_warnings, is_warm_up
from learner.report.before_and_after import before_and_after, between_runs
from learner.report.curves import Lines, curves, time_spent
from learner.report.reward_hacking import rising_rewards
from learner.report.rollouts import encode, sample_rollouts
from learner.report.run_discovery import find_runs
from learner.settings.validation import SCORING_KEYS
from learner.storage.configs import read_config
from learner.storage.folder import Folder
from learner.storage.run_files import BEST, CONFIG, read_metrics, read_record, read_rows, read_stamp
from rewards.base.errors import InputError

HEADER = b"<!doctype html>\n<!-- Cohort report -->"
MAX_DATA_BYTES = 13_000_000  # the chart library adds 5 MB
MAX_ROLLOUT_BYTES = 8_000_000
MAX_POINTS = 150_000  # over all runs
MAX_EXAMPLES = 300  # prompts won, and as many lost, over all runs
MAX_LISTED_ROWS = 500  # never solved, and as many always solved, over all runs


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Writes a report on the runs in or below these folders. Overwrites only another report."""
    try:
        _refuse_other_file(output)
        found = find_runs(runs)
        shown = [_describe(name, run, len(found)) for name, run in found.items()]
        _compare_with_first(shown, list(found.values()))
        budget = min(MAX_ROLLOUT_BYTES, MAX_DATA_BYTES - len(encode(shown)))
        page = _render({"runs": shown, "rollouts": sample_rollouts(list(found.values()), budget)})
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from None
    try:
        Folder.at(output.parent).write(output.name, page.encode())
    except OSError as error:
        raise InputError(f"Can't write {output}: {error.strerror or error}.") from None


def _refuse_other_file(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            if file.read(len(HEADER)) == HEADER:
                return
    if output.exists():
        raise InputError(f"{output} exists and isn't a report. Choose another file with -o.")


def _describe(name: str, run: Path, runs: int) -> dict[str, Any]:
    settings = read_config(run / CONFIG)
    lines = [
        {key: value for key, value in line.items() if isinstance(value, int | float)}
        for line in read_metrics(run)
    ]
    changes = read_record(run).get("changes", [])
    since = max((one["iteration"] for one in changes if _is_rescored(one["keys"])), default=0)
    rewards = [m["reward"] for m in lines if "reward" in m and m["training_iteration"] > since]
    ends = max(1, min(FIRST, len(rewards) // 2))
    warm_up = max((int(m["training_iteration"]) for m in lines if is_warm_up(m)), default=0)
    scored_since = max(warm_up, since + bool(since))  # An evaluation at `since` was the old code's.
    return {
        "name": name,
        "settings": settings,
        "iterations": lines[-1]["training_iteration"] if lines else 0,
        "reward": [fmean(rewards[:ends]), fmean(rewards[-ends:])] if rewards else None,
        "curves": curves(lines, MAX_POINTS // runs),
        "warmUp": warm_up,
        "comparisons": before_and_after(run, MAX_EXAMPLES // runs, warm_up),
        "changes": changes,
        "chosen": any(CHOSEN in line for line in lines),
        "rows": _first_rows(read_rows(run), MAX_LISTED_ROWS // runs),
        "best": read_stamp(run / BEST),
        "seconds": time_spent(lines),
        "diagnoses": [
            *rising_rewards(
                [m for m in lines if m["training_iteration"] >= scored_since], settings
            ),
            *_diagnoses([line for line in lines if not is_warm_up(line)], settings),
        ],
    }


def _compare_with_first(shown: list[dict[str, Any]], runs: list[Path]) -> None:
    for described, run in zip(shown[1:], runs[1:], strict=True):
        same_keys = all(
            shown[0]["settings"].get(k) == described["settings"].get(k) for k in SCORING_KEYS
        )
        described["againstFirst"] = [
            one | {"alike": one["alike"] and same_keys}
            for one in between_runs(runs[0], run, MAX_EXAMPLES // len(runs))
        ]


def _first_rows(lists: dict[str, Any], count: int) -> dict[str, Any]:
    kinds = (kind for kind in ("never", "always") if kind in lists)
    return lists | {kind: lists[kind] | {"rows": lists[kind]["rows"][:count]} for kind in kinds}


def _is_rescored(keys: list[str]) -> bool:
    return any(key.endswith(SCORING_KEYS) for key in keys)


def _diagnoses(lines: Lines, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each health warning that the run has had, with its latest text and its iterations."""
    seen: dict[str, dict[str, Any]] = {}
    stride = 1 if len(lines) <= 500 else 5
    for end in reversed(range(len(lines), 0, -stride)):
        history = [*lines[: min(FIRST, end)], *lines[max(FIRST, end - LATEST) : end]]
        iteration = history[-1]["training_iteration"]
        for name, text in health_warnings(history, settings).items():
            latest = {"text": text, "last": iteration, "current": end == len(lines)}
            seen.setdefault(name, {"first": iteration}).update(latest)
    return list(seen.values())


def _render(data: dict[str, Any]) -> str:
    def read(package: str, name: str) -> str:
        return files(package).joinpath(name).read_text(encoding="utf-8")

    scripts = {
        "library": read("plotly", "package_data/plotly.min.js"),
        "script": read("learner.report", "page.js"),
    }
    digests = (hashlib.sha256(script.encode()).digest() for script in scripts.values())
    return Template(read("learner.report", "page.html")).substitute(
        scripts,
        hashes=" ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests),
        style=read("learner.report", "page.css"),
        data=encode(data),
    )
