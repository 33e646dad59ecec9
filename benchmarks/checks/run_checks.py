"""Goes through the checks, and prints the table for a bug report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from benchmarks.checks.hardware import Machine
from benchmarks.checks.isolation import run_isolated
from benchmarks.checks.records import Check, Difference, Row
from benchmarks.timing import print_table

LONGEST_ERROR = 400  # characters in the table
PACKAGE_NAMES = {
    "vllm": "vLLM",
    "fla": "flash-linear-attention",
    "vllm_bnb_plugin": "vllm-bnb-plugin",
}


class Result(NamedTuple):
    name: str
    status: str  # passed, failed or skipped
    note: str
    differences: Sequence[Difference] = ()
    rows: Sequence[Row] = ()
    seconds: float | None = None


def why_skipped(check: Check, machine: Machine, slow_too: bool) -> str | None:
    if not machine.gpus and check.cpu_form is None:
        return "No GPU, and it has no CPU form."
    if 0 < machine.gpus < check.gpus:
        return f"It needs {check.gpus} GPUs, and there is {machine.gpus}."
    if machine.gpus and check.bf16 and not machine.has_bf16:
        return "This GPU has no bf16."
    for package in check.packages + (check.gpu_packages if machine.gpus else ()):
        if find_spec(package) is None:
            return f"{PACKAGE_NAMES.get(package, package)} isn't installed."
    if not machine.gpus and check.cpu_form == "slow" and not slow_too:
        return "No GPU. Name it, or give --all, for its slow CPU form."
    return None


def run_all(
    checks: Sequence[Check], machine: Machine, logs: Path, limit_s: float, slow_too: bool
) -> int:
    """Runs the checks, prints the report (after Ctrl-C too), and returns the exit status."""
    results: list[Result] = []
    try:
        for number, check in enumerate(checks, 1):
            print(f"[{number}/{len(checks)}] {check.name}: ", end="", flush=True)
            if reason := why_skipped(check, machine, slow_too):
                results.append(Result(check.name, "skipped", reason))
            else:
                results.append(_run(check, machine, logs / f"{check.name}.log", limit_s))
            print(results[-1].status, flush=True)
    except KeyboardInterrupt:
        rest = [Result(check.name, "skipped", "Interrupted.") for check in checks[len(results) :]]
        _report(results + rest, machine)
        return 130
    _report(results, machine)
    return int(any(result.status == "failed" for result in results))


def _call(check: Check, device: str) -> Iterator[Any]:
    return resolve_name(check.function)(device, **check.arguments)


def _run(check: Check, machine: Machine, log: Path, limit_s: float) -> Result:
    device = "cuda:0" if machine.gpus else "cpu"
    found, error, seconds = run_isolated(partial(_call, check, device), log, limit_s)
    differences = [one for one in found if isinstance(one, Difference)]
    rows = [one for one in found if not isinstance(one, Difference)]
    if not error and not all(difference.passed for difference in differences):
        error = "It differs from its twin by more than the tolerance."
    notes = [] if machine.gpus else ["The CPU's form."]
    if error:
        notes += [error[:LONGEST_ERROR], f"Log: {log}"]
    status = "failed" if error else "passed"
    return Result(check.name, status, " ".join(notes), differences, rows, seconds)


def _report(results: Sequence[Result], machine: Machine) -> None:
    print()
    for _, table in groupby((row for result in results for row in result.rows), key=list):
        print_table(table)
    print_table({"Machine": name, "": text} for name, text in machine.description.items())
    print_table(
        {
            "Check": result.name,
            "Result": "**failed**" if result.status == "failed" else result.status,
            "Difference and tolerance": "; ".join(map(str, result.differences)),
            "Seconds": "" if result.seconds is None else f"{result.seconds:.0f}",
            "Note": result.note.replace("|", r"\|").replace("<", "&lt;"),
        }
        for result in results
    )
    counts = Counter(result.status for result in results)
    print("\n" + ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped")) + ".")
