"""Checks and times `code_tests` on HumanEval, beside the same programs run with no sandbox."""

import argparse
import ast
import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from rewards.records import RewardRequest, ScoredCompletion
from rewards.scorer import Scorer
from rewards.specs import prepare

Problem = dict[str, str]
SWAPS: dict[type, type] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Mod: ast.FloorDiv},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Lt: ast.GtE, ast.Gt: ast.LtE},
    **{ast.LtE: ast.Gt, ast.GtE: ast.Lt, ast.In: ast.NotIn, ast.NotIn: ast.In},
}
TIMED, IN_A_ROW, GROUP, ROUNDS, BARE_TIMEOUT_S = 64, 1000, 8, 5, 5


def solution(problem: Problem) -> str:
    return problem["prompt"] + problem["canonical_solution"]


def with_a_bug(problem: Problem) -> str:
    """Swaps the function's last operator, or has it return its result in a list."""
    tree = ast.parse(solution(problem))
    function = next(n for n in tree.body if getattr(n, "name", "") == problem["entry_point"])
    nodes: list[Any] = [*ast.walk(function)]
    for node in reversed(nodes):
        if type(getattr(node, "op", None)) in SWAPS:
            node.op = SWAPS[type(node.op)]()
            return ast.unparse(tree)
        if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
            node.ops[0] = SWAPS[type(node.ops[0])]()
            return ast.unparse(tree)
    for node in (node for node in nodes if isinstance(node, ast.Return) and node.value):
        node.value = ast.List([node.value])
    return ast.unparse(tree)


def run_bare(problem: Problem, program: str) -> bool:
    source = f"{program}\n{problem['test']}\ncheck({problem['entry_point']})"
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))\n"
    try:
        command = [sys.executable, "-c", limit + source]
        return not subprocess.run(command, capture_output=True, timeout=BARE_TIMEOUT_S).returncode
    except subprocess.TimeoutExpired:
        return False


def score(scorer: Scorer, problem: Problem, *programs: str) -> list[float | None]:
    replies = [ScoredCompletion(f"```python\n{one}\n```", [], []) for one in programs]
    columns = {name: problem[name] for name in ("test", "entry_point")}
    request = RewardRequest(problem["task_id"], problem["prompt"], [], replies, columns)
    return scorer.score(request, strict=True).totals


def each(function: Callable[..., Any], *arguments: list[Any], at_once: int = 8) -> list[Any]:
    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(function, *arguments))


def verdicts(scorer: Scorer, problems: list[Problem]) -> Iterator[str]:
    right, wrong = [*map(solution, problems)], [*map(with_a_bug, problems)]
    scores = each(lambda p, *own: score(scorer, p, *own), problems, right, wrong)
    yield f"Reference solutions that score 1: {sum(s[0] for s in scores):.0f} of {len(problems)}"
    bare = each(run_bare, problems, wrong, at_once=psutil.cpu_count())
    caught = [own[1] for own, passes in zip(scores, bare, strict=True) if not passes]
    missed = [own[1] for own, passes in zip(scores, bare, strict=True) if passes]
    yield f"Planted bugs that fail when run bare: {len(caught)}; {caught.count(0)} score 0"
    yield f"Planted bugs that their tests don't notice: {len(missed)}; {missed.count(1)} score 1"


def speed(scorer: Scorer, problems: list[Problem]) -> Iterator[str]:
    """Times groups of programs that all differ, so that each one is run."""
    chosen = problems[: TIMED // GROUP]
    groups = [[f"{solution(one)}\n# {n}" for n in range(GROUP)] for one in chosen]
    singles = [one for one in chosen for _ in range(GROUP)], [one for own in groups for one in own]
    ways: dict[str, Callable[[], Any]] = {
        "code_tests": lambda: each(lambda p, own: score(scorer, p, *own), chosen, groups),
        "bare": lambda: each(run_bare, *singles, at_once=psutil.cpu_count()),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * ROUNDS:
        start = time.perf_counter()
        ways[name]()
        seconds[name].append(time.perf_counter() - start)
    ours, bare = map(median, seconds.values())
    yield f"{TIMED} programs: {ours:.2f} s, against {bare:.2f} s bare: {ours / bare:.2f} times"


def leftovers(scorer: Scorer, problems: list[Problem]) -> Iterator[str]:
    def held() -> str:
        own = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return (
            f"{len(own)} processes, {sum(one.num_fds() for one in own)} open files, "
            f"{len([*Path(tempfile.gettempdir()).iterdir()])} temporary files, "
            f"{sum(one.memory_info().rss for one in own) >> 20} MiB resident, "
            f"{psutil.virtual_memory().shared >> 20} MiB shared"
        )

    untidy = (
        "import os, time\nopen('/tmp/big', 'wb').write(bytes(1 << 20))\n"
        "if not os.fork():\n    os.setsid()\n    time.sleep(999)\n"
    )
    yield f"Before {IN_A_ROW} programs that each leave a daemon and a file: {held()}"
    passed = sum(
        score(scorer, problems[0], untidy + solution(problems[0]))[0] or 0 for _ in range(IN_A_ROW)
    )
    yield f"After them, of which {passed:.0f} passed: {held()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="HumanEval.jsonl.gz, whose solutions are run bare")
    with gzip.open(parser.parse_args().file) as file:
        problems = [json.loads(line) for line in file]
    with closing(Scorer(prepare(["code_tests"]), 30, workers=1)) as scorer:
        for check in (verdicts, speed, leftovers):
            for line in check(scorer, problems):
                print(line, flush=True)


if __name__ == "__main__":
    main()
