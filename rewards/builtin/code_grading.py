"""The built-in `code_tests`: runs each completion's program against its row's tests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from rewards.builtin.code_extraction import program_in
from rewards.builtin.code_layouts import CodeTests, tests_of
from rewards.sandbox.selection import Sandbox
from rewards.sandbox.session import SandboxLimits, Stopped
from rewards.workers import outage_wait
from rewards.workers.function_call import wait_for_all
from rewards.workers.input_format_probe import text_of

FAILED_TEST = "failed_test"  # the extra that rollouts show


class CodeVerdict(NamedTuple):
    score: float | None
    failure: str | None = None  # of the first test that failed


async def code_tests(
    completions: list[Any],
    prompts: list[Any] | None = None,
    log_extra: Any = None,
    sandbox: Sandbox = Sandbox(),  # noqa: B008
    *,
    partial: bool = False,
    timeout_s: PositiveFloat = 5.0,
    memory_mb: PositiveInt = 1024,
    max_concurrency: PositiveInt = 32,
    **columns: Any,
) -> list[float | None]:
    """Score 1 if the program passes all tests, or with `partial` the share. None without any."""
    limits, size = SandboxLimits(timeout_s, memory_mb), len(completions)
    lists = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
    lists = {name: cells for name, cells in lists.items() if not name.startswith("completion_")}
    # A group has one row, and often the same program several times.
    row: Any = None
    running: dict[str, asyncio.Future[CodeVerdict]] = {}
    tests, jobs, replies = None, [], 0
    with ThreadPoolExecutor(min(max_concurrency, size) or 1) as threads:
        for index, completion in enumerate(completions):
            own = {name: cells[index] for name, cells in lists.items()}
            prompt = text_of(prompts[index]) if prompts else ""
            if row != (own, prompt):
                row, tests, running = (own, prompt), tests_of(own, prompt), {}
            program = program_in(text_of(completion))
            if program not in running:
                job = threads.submit(run_tests, program, tests, sandbox, limits, partial)
                running[program] = asyncio.wrap_future(job)
                replies += len(tests.labels) + 1 if tests else 0
            jobs.append(running[program])
        # Each program has a limit of its own, so the group's doesn't apply.
        outage_wait.extend(sandbox.patience_s(limits, replies))
        verdicts = await wait_for_all(jobs)
    if log_extra:
        log_extra(FAILED_TEST, [verdict.failure for verdict in verdicts])
    return [verdict.score for verdict in verdicts]


def run_tests(
    program: str, tests: CodeTests | None, sandbox: Sandbox, limits: SandboxLimits, partial: bool
) -> CodeVerdict:
    if tests is None:
        return CodeVerdict(None)
    if not program.strip():
        return CodeVerdict(0.0, "The reply has no program.")
    job = {"kind": tests.kind, "tests": tests.arguments, "partial": partial}
    total, passed, failures = len(tests.labels), 0, list[str]()

    def fail(cause: str) -> None:
        number = passed + len(failures)
        where = (
            f"Test {number + 1} of {total}, {tests.labels[number]}" if number < total else "After"
        )
        failures.append(f"{where}: {cause}")

    with sandbox.start("tester", limits) as session:
        session.send(job | {"program": tests.completed(program)}, replies=total + 1)
        try:
            while (reply := session.receive()).kind in ("passed", "failed"):
                if reply.kind == "passed":
                    passed += 1
                    continue
                fail(reply.text)
                if not partial:
                    break
            if reply.kind == "error" or (not failures and passed < total):
                fail(reply.text if reply.kind == "error" else "it never ran")
        except Stopped as stopped:
            fail(str(stopped))
    if not failures:
        return CodeVerdict(1.0)
    return CodeVerdict(min(passed, total - 1) / total if partial else 0.0, failures[0])
