"""Prepares tests that are Python code: marks each test, and finds the names that they ask for."""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from rewards.base.errors import InputError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SETUP = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.Return)


class Asserts(NamedTuple):
    source: str  # with each test in a `with __test__:`
    names: list[str]  # to take from the program
    labels: list[str]
    use_preamble: bool  # Its imports can take longer than the tests.


def prepare_asserts(source: str, entry_point: str | None, preamble: str) -> Asserts:
    """Prepare a module of asserts, of `test_` functions, or with HumanEval's `check`."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the tests aren't Python: {error}.") from None
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    if "check" in functions.keys() - used:
        if not entry_point:
            raise InputError(
                "the tests define `check`, but no entry_point says what to call it on."
            )
        module.body += ast.parse(f"check({entry_point})").body
    uncalled = (name for name in functions if name.startswith("test") and name not in used)
    module.body += ast.parse("\n".join(f"{name}()" for name in uncalled)).body

    modules, names = _unbound_names(module, preamble, entry_point)
    check = functions.get("check")
    subjects = {*names, *functions, *(one.arg for one in (check.args.args if check else ()))}
    calls = [node for node in module.body if check and _is_call_of(node, "check")]
    labels: list[str] = []

    def mark(body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for node in body:
            if check and len(calls) == 1 and node is calls[0]:
                check.body = [*mark(check.body)]
            elif not isinstance(node, _SETUP) and not subjects.isdisjoint(_reached(node, body)):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
                    node = ast.Assert(node.value)  # `f(1) == 2` alone would always pass.
                labels.append(ast.unparse(node))
                node = ast.With([ast.withitem(ast.Name("__test__", ast.Load()))], [node], lineno=0)
            yield node

    module.body = [*(ast.Import([ast.alias(name)]) for name in modules), *mark(module.body)]
    if not labels or not names or not re.search(r"assert|\braise\b", ast.unparse(module)):
        raise InputError(
            "no test checks the program. Give asserts, `test_` functions or a `check`."
        )
    helpers = _bound(ast.parse(preamble)) - _bound(module) - {*names}
    return Asserts(ast.unparse(module), names, labels, not helpers.isdisjoint(_loaded(module)))


def _is_call_of(node: ast.stmt, name: str) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and getattr(call.func, "id", None) == name


def _loaded(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _reached(node: ast.stmt, body: list[ast.stmt]) -> set[str]:
    """The names that a statement uses, directly or through variables that earlier ones set."""
    names = _loaded(node)
    for earlier in reversed(body[: body.index(node)] if names - vars(builtins).keys() else ()):
        if isinstance(earlier, ast.Assign | ast.AnnAssign) and names & _bound(earlier):
            names |= _loaded(earlier)
    return names


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
                names.add(node.name or "")
    return names


def _unbound_names(
    module: ast.Module, preamble: str, entry_point: str | None
) -> tuple[list[str], list[str]]:
    """Split the names that the tests don't define into standard modules and the program's.

    A program that redefines `abs` or `math` must not change the tests. A built-in's name is the
    program's only if the tests call nothing else, as where the task is to write `sum`.
    """
    unbound = _loaded(module) - _bound(module) - _bound(ast.parse(preamble))
    owners = {getattr(n.value, "id", "") for n in ast.walk(module) if isinstance(n, ast.Attribute)}
    modules = unbound & owners & sys.stdlib_module_names
    names = unbound - modules - vars(builtins).keys()
    if entry_point and entry_point.isidentifier():
        names.add(entry_point)
    return sorted(modules), sorted(names or unbound - modules)
