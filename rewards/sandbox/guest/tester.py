"""Runs one program against a row's tests, and replies `passed` or `failed` for each.

The program's process is forked before the tests are read, so they are nowhere in its memory.
"""

import builtins
import os
import sys
from collections.abc import Callable
from typing import Any

from rewards.sandbox.guest.channel import Channel, described, program_globals, shortened
from rewards.sandbox.guest.program import Program
from rewards.sandbox.guest.proxies import Connection, ProgramEnded
from rewards.sandbox.guest.values import Pipe

TOLERANCE = 1e-6  # absolute and relative, for an answer that isn't an integer
SHOWN = 200  # characters of a value


class Mismatch(Exception):
    pass


class Tester:
    """`with tester:` is one test."""

    def __init__(self, channel: Channel, program: Connection, job: dict[str, Any]) -> None:
        self._channel, self._program, self._job = channel, program, job

    def __enter__(self) -> None:
        self._program.last_result = []

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None and not self._program.ended:
            self._channel.send("passed")
            return False
        self._channel.send("failed", self._cause(error))
        if self._program.ended or not self._job["partial"]:
            os._exit(0)
        return True

    def _cause(self, error: BaseException | None) -> str:
        if error is None or self._program.ended:
            return "the program exited"
        if isinstance(error, Mismatch):
            return str(error)
        if isinstance(error, AssertionError) and self._program.last_result:
            return f"the last call returned {self._shown(self._program.last_result[0])}"
        return described(error)

    def _shown(self, value: Any) -> str:
        try:
            return shortened(repr(value), SHOWN)
        except (Exception, ProgramEnded):
            return "an object that can't be shown"

    def run(self) -> None:
        try:
            getattr(self, f"_run_{self._job['kind']}")(**self._job["tests"])
            self._channel.send("error" if self._program.ended else "done", "the program exited")
        except BaseException as error:
            self._channel.send("error", self._cause(error))

    def _load(self, preamble: str) -> None:
        for source in filter(None, (preamble, self._job["program"])):
            self._program.ask("load", source)

    def _find(self, name: str) -> Any:
        if not (found := self._program.ask("find", name)):
            raise NameError(f"the program doesn't define {name}")
        return found[0]

    def _run_asserts(self, source: str, names: list[str], preamble: str, helpers: str) -> None:
        self._load(preamble)
        own = program_globals("tests")
        exec(compile(helpers, "prompt.py", "exec", dont_inherit=True), own)
        for name in names:
            own.pop(name, None)
            if not hasattr(builtins, name) or self._program.ask("find", name):
                own[name] = self._find(name)
        exec(compile(source, "tests.py", "exec", dont_inherit=True), own | {"__test__": self})

    def _run_calls(self, name: str, preamble: str, cases: list[tuple[Any, list[Any]]]) -> None:
        self._load(preamble)
        for arguments, accepted in cases:
            with self:
                result = self._find(name)(*arguments)
                if not any(_same_value(result, one) for one in accepted):
                    raise Mismatch(f"it returned {self._shown(result)}")

    def _run_stdio(self, cases: list[tuple[str, str]]) -> None:
        for text, expected in cases:
            with self:
                output, problem = self._program.ask("run", self._job["program"], text)
                if problem or not _same_output(output, expected):
                    raise Mismatch(shortened(problem, 400) or f"it printed {self._shown(output)}")


def _all_pairs(same: Callable[[Any, Any], bool], given: Any, expected: Any) -> bool:
    return len(given) == len(expected) and all(map(same, given, expected))


def _close(given: float, expected: float) -> bool:
    return given == expected or abs(given - expected) <= TOLERANCE * max(1, abs(expected)) < 1e300


def _same_value(given: Any, expected: Any) -> bool:
    """Compare with a value from JSON, which has neither tuples nor keys that aren't strings."""
    if isinstance(given, list | tuple) and isinstance(expected, list):
        return _all_pairs(_same_value, given, expected)
    if isinstance(given, dict) and isinstance(expected, dict):
        given, expected = ({str(k): v for k, v in one.items()} for one in (given, expected))
        return given.keys() == expected.keys() and all(
            _same_value(given[key], expected[key]) for key in given
        )
    if type(given) in (int, float) and type(expected) is float:
        return _close(given, expected)
    return bool(given == expected)


def _same_word(given: str, expected: str) -> bool:
    try:
        is_decimal = "." in expected and expected.lstrip("-").replace(".", "", 1).isdigit()
        return given == expected or (is_decimal and _close(float(given), float(expected)))
    except ValueError:
        return False


def _same_output(given: str, expected: str) -> bool:
    """Compare line by line and word by word, without blank lines."""
    lines = ([*filter(None, map(str.split, text.splitlines()))] for text in (given, expected))
    return _all_pairs(lambda ours, theirs: _all_pairs(_same_word, ours, theirs), *lines)


def test_one_program() -> None:
    channel, down, up = Channel(), os.pipe(), os.pipe()
    sys.setrecursionlimit(100_000)
    if not os.fork():
        try:
            channel.close()
            os.close(down[1])
            Program(Pipe(down[0], up[1])).serve()
        finally:
            os._exit(0)
    os.close(up[1])
    os.close(down[0])
    for job in channel:
        Tester(channel, Connection(Pipe(up[0], down[1])), job).run()
        os._exit(0)


if __name__ == "__main__":
    test_one_program()
