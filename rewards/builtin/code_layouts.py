"""Reads a row's tests and its own solution, in the layouts of the common code datasets."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from textwrap import dedent
from typing import Any, NamedTuple

from rewards.base.errors import InputError, error_context
from rewards.builtin.code_asserts import prepare_asserts
from rewards.builtin.code_extraction import blocks, program_in

TEST_COLUMNS = (
    *("test", "test_list", "input_output", "verification_info"),
    *("tests", "test_cases", "official_tests", "answer"),
)
SOLUTION_COLUMNS = ("canonical_solution", "code", "gold_standard_solution", "solutions", "solution")
# LeetCode's and Codewars' problems take these for granted.
USUAL_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import ceil, comb, factorial, floor, gcd, inf, isqrt, lcm, log, log2, sqrt
"""
SHOWN = 300  # characters of a test


class CodeTests(NamedTuple):
    kind: str  # asserts, calls or stdio
    arguments: dict[str, Any]  # for that method of the tester's
    labels: list[str]  # each test, as rollouts show it
    stub: str = ""  # the start of a function, which a program may go on from

    def completed(self, program: str) -> str:
        is_body = self.stub and program.lstrip("\r\n")[:1] in (" ", "\t")
        return f"{self.stub}\n{program}" if is_body else program


class _LongInteger(int):
    """Python refuses to read or write over 4,300 decimal digits, and APPS has more."""

    def __repr__(self) -> str:
        return hex(self)


def tests_of(columns: Mapping[str, Any], prompt: str) -> CodeTests | None:
    """Return a row's tests, or None if it has none."""
    columns = _folded(columns)
    for name in TEST_COLUMNS:
        if _is_empty(cell := columns.get(name)):
            continue
        with error_context(f"the column {name}"):
            value = _parsed(cell)
            if name == "answer" and not _holds_tests(value):  # It may be another task's gold.
                continue
            if tests := _read(value, columns, prompt):
                return tests
    return None


def solution_of(columns: Mapping[str, Any]) -> str | None:
    """Return a row's own solution as a program, or the first of several."""
    for name in SOLUTION_COLUMNS:
        value = _parsed(_folded(columns).get(name))
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str) and value.strip():
            return program_in(value)
    return None


def _folded(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): cell for name, cell in columns.items()}


def _is_empty(cell: Any) -> bool:
    return cell is None or isinstance(cell, float) or (isinstance(cell, str) and not cell.strip())


def _json(text: str) -> Any:
    return json.loads(text, parse_int=lambda n: _LongInteger(Decimal(n)) if n[999:] else int(n))


def _parsed(cell: Any) -> Any:
    """Read a list or a mapping that was saved as JSON or as Python's own text."""
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for read in (_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return read(cell.strip())
    return cell


def _holds_tests(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, Mapping):
        return not first.keys().isdisjoint({"inputs", "input", "functional", "test_cases"})
    return isinstance(first, str) and bool(re.search(r"^\s*assert\b", first, re.MULTILINE))


def _read(value: Any, columns: Mapping[str, Any], prompt: str) -> CodeTests | None:
    if not value:
        return None
    if isinstance(value, str) or all(isinstance(item, str) for item in _listed(value)):
        return _asserts("\n".join(map(dedent, _listed(value))), columns, prompt)
    if isinstance(value, list) and all(isinstance(case, Mapping) for case in value):
        inputs, outputs = ([case.get(key) for case in value] for key in ("input", "output"))
        return _cases(inputs, outputs, value[0].get("fn_name") or _function_name(value[0]))
    if not isinstance(value, Mapping):
        raise InputError(f"{value!r:.100} is neither code nor inputs with their outputs.")
    if (language := value.get("language") or "python") not in ("python", "python3"):
        raise InputError(f"its tests are for {language}, and code_tests runs only Python.")
    for key in ("test_cases", "functional", "assert_case"):
        if value.get(key) is not None:
            return _read(_parsed(value[key]), columns, prompt)
    inputs, outputs = (_parsed(value.get(f"{key}s", value.get(key))) for key in ("input", "output"))
    return _cases(inputs, outputs, value.get("fn_name"))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _function_name(case: Mapping[str, Any]) -> str | None:
    return (case.get("metadata") or {}).get("func_name")


def _asserts(source: str, columns: Mapping[str, Any], prompt: str) -> CodeTests:
    cells = (columns.get(name) for name in ("test_imports", "test_setup_code"))
    setup = [line for cell in cells if not _is_empty(cell) for line in _listed(_parsed(cell))]
    entry_point = None if _is_empty(named := columns.get("entry_point")) else str(named).strip()
    stub = _stub(prompt, entry_point) if entry_point else ""
    tests = prepare_asserts("\n".join([*setup, source]), entry_point, stub)
    own = stub if tests.use_preamble else ""
    arguments = {"source": tests.source, "names": tests.names, "preamble": stub, "helpers": own}
    return CodeTests("asserts", arguments, [label[:SHOWN] for label in tests.labels], stub)


def _stub(prompt: str, entry_point: str) -> str:
    """Return the code in a prompt that begins the function, with its imports and helpers."""
    for code in (*(block.code for block in blocks(prompt)), prompt):
        with suppress(SyntaxError, ValueError):
            if any(getattr(node, "name", None) == entry_point for node in ast.parse(code).body):
                return code
    return ""


def _cases(inputs: Any, outputs: Any, function: str | None) -> CodeTests | None:
    lists = isinstance(inputs, list) and isinstance(outputs, list)
    if not lists or len(inputs) != len(outputs) or (not function and None in (*inputs, *outputs)):
        raise InputError("it needs a list of inputs, and an output for each.")
    if not inputs:
        return None
    if not function:
        texts = [
            (_text(given), _text(wanted)) for given, wanted in zip(inputs, outputs, strict=True)
        ]
        labels = [
            f"input {given[:SHOWN]!r}, expected {wanted[:SHOWN]!r}" for given, wanted in texts
        ]
        return CodeTests("stdio", {"cases": texts}, labels)
    if all(isinstance(given, str) for given in inputs):  # As in verl: JSON, an argument to a line.
        try:
            inputs = [[*map(_json, given.strip().splitlines())] for given in inputs]
            outputs = [_json(one) if isinstance(one, str) else one for one in outputs]
        except ValueError as error:
            raise InputError(
                f"the arguments or results of {function} aren't JSON: {error}."
            ) from None
    # Some of APPS's rows put each result in a list of its own.
    wrapped = all(isinstance(one, list) and len(one) == 1 for one in outputs)
    calls = [
        ([*map(_integer_keys, _listed(given))], [wanted, *(wanted if wrapped else ())])
        for given, wanted in zip(inputs, outputs, strict=True)
    ]
    labels = [f"{function}(*{given!r:.{SHOWN}}) == {ok[-1]!r:.{SHOWN}}" for given, ok in calls]
    return CodeTests("calls", {"name": function, "preamble": USUAL_IMPORTS, "cases": calls}, labels)


def _text(value: Any) -> str:
    return "\n".join(map(str, _listed(value)))


def _integer_keys(value: Any) -> Any:
    """Undo what JSON does to a mapping whose keys were all integers."""
    if isinstance(value, dict) and all(re.fullmatch(r"-?[1-9]\d*|0", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value
