"""Hashes the user's code, so that the hash changes when any code that a function uses does.

It is taken from syntax trees, so comments, layout, the file's place and its other functions don't
count. Nor do values that are only known at run time, such as a path or a key from the environment.
"""

import ast
import dis
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

from rewards.base.user_code.loading import is_reference
from rewards.base.user_code.pickling import name_of, user_modules

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_digest(code: Any) -> str:
    """Hash a `file.py:name`, a function, a class, an instance, or a setting that holds some."""
    return hashlib.sha256("\n".join(_hashed_parts(code)).encode()).hexdigest()[:16]


def _hashed_parts(code: Any) -> Iterator[str]:
    if isinstance(code, list | tuple):
        yield from (piece for one in code for piece in _hashed_parts(one))
    elif isinstance(code, Mapping):
        yield from _hashed_parts(code.get("fn"))
    elif isinstance(code, str) and is_reference(code):
        file, _, name = code.rpartition(":")
        yield from _Dependencies(Path(file).parent).of_names(Path(file), {name})
    elif isinstance(code, functools.partial):
        yield from [*_hashed_parts(code.func), *_numbers([*code.args, *code.keywords.values()])]
    elif callable(code):
        yield from _of_object(inspect.unwrap(code))


def _numbers(values: Any) -> Iterator[str]:
    return (repr(value) for value in values if isinstance(value, int | float))


def _of_object(code: Any) -> Iterator[str]:
    yield name_of(code)
    if inspect.ismethod(code):
        code = code.__self__
    if inspect.isfunction(code):
        yield from _numbers(inspect.getclosurevars(code).nonlocals.values())
    elif not isinstance(code, type):
        yield from _numbers(getattr(code, "__dict__", {}).values())
        code = type(code)
    if code.__module__ not in {"__main__", *user_modules()}:
        return
    for function in [code] if inspect.isfunction(code) else vars(code).values():
        if inspect.isfunction(function):
            file = Path(function.__code__.co_filename)
            yield from _Dependencies(file.parent).of_line(file, function.__code__.co_firstlineno)


class _Dependencies:
    """Collects the source of the statements that some code depends on, in a folder's modules."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._seen = folder, set[tuple[Path, int]]()

    def of_line(self, file: Path, line: int) -> Iterator[str]:
        """Yield the source of the functions that start on a line, and of their dependencies."""
        for node in ast.walk(_parsed(file)):
            if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
                first = [*getattr(node, "decorator_list", ()), node][0]
                yield from self._of_node(file, node) if first.lineno == line else ()

    def of_names(self, file: Path, names: set[str] | None) -> Iterator[str]:
        """Yield the source that a module's top-level names depend on. None means all names."""
        for index, statement in enumerate(_parsed(file).body):
            wanted = names is None or not _bound_names(statement).isdisjoint({*names, "*"})
            if wanted and (file, index) not in self._seen:
                self._seen.add((file, index))
                yield from self._of_node(file, statement)

    def _of_node(self, file: Path, node: ast.AST) -> Iterator[str]:
        yield (text := ast.unparse(node))
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                yield from self._imported(file, inner)
        # Inside a function, so that a nested one's `nonlocal` has something to refer to.
        own = {n for x in ast.walk(node) if isinstance(x, ast.Nonlocal) for n in x.names}
        text = f"def _({', '.join(own)}):\n " + text.replace("\n", "\n ") if own else text
        yield from self.of_names(file, set(_globals(compile(text, "", "exec"))))

    def _imported(self, file: Path, node: ast.Import | ast.ImportFrom) -> Iterator[str]:
        names = {alias.name for alias in node.names}
        modules: dict[str, set[str] | None] = dict.fromkeys(sorted(names))
        folder = self._folder
        if isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if node.level else folder
            modules = {f"{node.module or ''}.{name}": None for name in modules}
            modules[node.module or ""] = None if "*" in names else names
        for module, wanted in modules.items():
            path = folder.joinpath(*module.split("."))
            for source in (Path(f"{path}.py"), path / "__init__.py"):
                yield from self.of_names(source, wanted) if source.is_file() else ()


def _parsed(file: Path) -> ast.Module:
    """Parse a file, or a notebook's cell from linecache."""
    if file.is_file():
        return _tree(file.read_bytes())
    return _tree("".join(linecache.getlines(str(file))))


_tree = functools.lru_cache(maxsize=32)(ast.parse)


def _bound_names(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement sets, or whose values it may change."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(_root(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            names.add(_root(node.value.func) if isinstance(node.value.func, ast.Attribute) else "")
    return names


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")


def _globals(code: CodeType) -> Iterator[str]:
    loads = (
        one for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    yield from (one.argval for one in loads)
    for inner in code.co_consts:
        yield from _globals(inner) if isinstance(inner, CodeType) else ()
