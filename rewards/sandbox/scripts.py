"""Joins modules of `guest` into one script, since Cohort isn't installed in a sandbox."""

import ast
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

PACKAGE = "rewards.sandbox.guest"
FOR_ANNOTATIONS = ("typing", "collections.abc")  # whose imports would double a script's start


@cache
def script(*parts: str) -> str:
    """Return the modules of these names, each after those it imports. Any other part is code."""
    seen: set[str] = set()

    def statements(name: str) -> Iterator[str]:
        if name in seen:
            return
        seen.add(name)
        for node in ast.parse(files(PACKAGE).joinpath(f"{name}.py").read_bytes()).body:
            module = node.module or "" if isinstance(node, ast.ImportFrom) else ""
            if module.startswith(PACKAGE):
                yield from statements(module.rpartition(".")[2])
            elif module not in FOR_ANNOTATIONS:
                yield ast.unparse(node)

    lines = (line for one in parts for line in (statements(one) if one.isidentifier() else [one]))
    return "\n".join(["from __future__ import annotations", *lines, ""])
