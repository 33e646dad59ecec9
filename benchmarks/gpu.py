"""Checks each GPU path against a plain twin, measures speed, and prints a table for a bug report.

Downloads nothing, and skips what needs a package or a second GPU that is missing. Without a GPU
it runs the checks' CPU forms, on tiny models.
"""

import argparse
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.checks import catalogue
from benchmarks.checks.hardware import survey
from benchmarks.checks.isolation import run_isolated
from benchmarks.checks.run_checks import run_all, why_skipped

SURVEY_LIMIT_S = 120


def parser() -> argparse.ArgumentParser:
    names = " ".join(check.name for check in catalogue.CHECKS)
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"run only the checks with one of these in their names: {names}"
    )
    parser.add_argument("--all", action="store_true", help="without a GPU, the slow forms too")
    parser.add_argument(
        "--time-limit", type=float, default=600, metavar="SECONDS", help="for each check (600)"
    )
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="by default a temporary one")
    return parser


def main() -> int:
    arguments = parser().parse_args()
    try:
        checks = catalogue.select(arguments.names)
        if not arguments.time_limit > 0:
            raise ValueError("--time-limit must be above 0.")
        logs = (arguments.logs or Path(tempfile.mkdtemp(prefix="cohort-gpu-logs-"))).resolve()
        logs.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser().error(str(error))
    print(f"Logs are in {logs}.", flush=True)
    # No check may join a cluster that is running, or reach the Hub.
    os.environ.update(RAY_ADDRESS="local", HF_HUB_OFFLINE="1")
    import_module("torch")  # once, for all the processes that are forked from this one

    found, error, _ = run_isolated(survey, log := logs / "machine.log", SURVEY_LIMIT_S)
    if error:
        sys.exit(f"torch couldn't list this machine's GPUs. {error} Log: {log}")
    machine, slow_too = found[0], arguments.all or bool(arguments.names)
    if not machine.gpus:  # With one, some library might initialise CUDA as it is imported.
        for check in checks:
            if not why_skipped(check, machine, slow_too):
                import_module(check.function.partition(":")[0])
    return run_all(checks, machine, logs, arguments.time_limit, slow_too)


if __name__ == "__main__":
    sys.exit(main())
