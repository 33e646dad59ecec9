"""Runs each request as a notebook's cell, and replies with what it printed."""

import ast
import io
import os
import sys
from typing import Any

from rewards.sandbox.guest.channel import (
    Channel,
    contents,
    described,
    program_globals,
    scratch_file,
    shortened,
)

MAX_CHARACTERS = 4000


def run_cell(source: str, names: dict[str, Any]) -> str:
    """Run code, and print the value of a last expression. Return the error that ends it, if any."""
    try:
        tree = ast.parse(source, "cell")
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "cell", "exec", dont_inherit=True), names)
        if last:
            sys.displayhook(eval(compile(ast.Expression(last.value), "cell", "eval"), names))  # type: ignore[attr-defined]
    except BaseException as error:
        frame, where = error.__traceback__, ""
        while frame:
            if frame.tb_frame.f_code.co_filename == "cell":
                where = f" (line {frame.tb_lineno})"
            frame = frame.tb_next
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            return described(error) + where
    return ""


def run_cells() -> None:
    channel, names, own = Channel(), program_globals("__main__"), os.getpid()
    output = scratch_file()
    for source in channel:
        os.ftruncate(output, 0)
        for stream in (1, 2):
            os.dup2(output, stream)
        unbuffered = io.FileIO(1, "w", closefd=False)
        sys.stdout = sys.stderr = io.TextIOWrapper(
            unbuffered, "utf-8", "replace", write_through=True
        )
        error = run_cell(source, names)
        if os.getpid() != own:  # The cell has forked.
            os._exit(0)
        printed = shortened(contents(output), MAX_CHARACTERS)
        channel.send("error" if error else "output", printed + error)


if __name__ == "__main__":
    run_cells()
