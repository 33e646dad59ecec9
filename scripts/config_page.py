"""Prints docs/config.md from the keys' declarations. `make docs` runs this."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from learner.settings.keys import Keys, Trait
from learner.settings.validation import marks

INTRODUCTION = """\
<!-- Written by `make docs` from learner/settings/keys.py. Make changes there. -->

# Config keys

Keys are flat, and the same in YAML, as `key=value` arguments, on `GRPOConfig` and in a Tune search
space. Paths in a file are relative to that file, and others to the current folder. An unknown key
is an error; for TRL's names, see [Moving over](moving.md#names). A key that the others leave with
no effect, such as `epsilon` under `loss_type: sapo`, draws a warning.

Files are UTF-8 YAML 1.2 of up to 1 MiB, so `2e-5` is a number, `no` is a word and a repeated key is
an error. With its aliases written out, a file may hold 100,000 values, nested 100 deep.
[Secrets](storage.md#secrets) in it aren't stored. The column "Resuming" says whether a key may
change when a run [resumes](storage.md#resuming). A part of a [mixture](data.md#mixtures) may have
its own value of a key that is marked with †. A list of one may be given as its value, as in
`report_to=wandb`.
"""
HEADER = "| Key | Default | Values | Resuming | Meaning |\n|---|---|---|---|---|"
NOUNS = {int: "integer", float: "number", str: "text", dict: "mapping", Any: "any"}
SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def bounds(metadata: Sequence[Any]) -> Iterator[str]:
    for mark in metadata:
        if isinstance(mark, FieldInfo):
            yield from bounds(mark.metadata)
        yield from (
            f"{s} {getattr(mark, name):,}" for name, s in SIGNS.items() if hasattr(mark, name)
        )


def values(kind: Any, metadata: Sequence[Any] = ()) -> list[str]:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        return values(parts[0], [*parts[1:], *metadata])
    if origin in (Union, UnionType):
        return [text for part in parts for text in values(part)]
    if origin is Literal:
        return [f"`{part}`" for part in parts]
    if origin is list:
        return ["list" if parts[0] is Any else f"list of {' or '.join(values(parts[0]))}"]
    fixed = {bool: ["`true`", "`false`"], NoneType: ["`null`"], Callable: ["function"]}
    return fixed.get(origin) or [f"{NOUNS[origin]} {' and '.join(bounds(metadata))}".strip()]


def row(key: str, field: FieldInfo) -> str:
    default = field.default if isinstance(field.default, str) else json.dumps(field.default)
    cells = (
        f"`{key}`" + " †" * (Trait.OF_PART in marks(key, Trait)),
        f"`{default.removesuffix('.0').replace('e-0', 'e-')}`",
        ", ".join(values(field.annotation, field.metadata)),
        "may change" if Trait.MAY_CHANGE in marks(key, Trait) else "fixed",
        " ".join(str(field.description).split()),
    )
    return f"| {' | '.join(cells)} |"


def page() -> str:
    lines = [INTRODUCTION.rstrip()]
    # A comment above a key is the heading of a section.
    headings = {key: text for text, key in re.findall(r"# (.*)\n +(\w+):", inspect.getsource(Keys))}
    for key, field in Keys.model_fields.items():
        lines += ["", f"## {headings[key]}", "", HEADER] if key in headings else []
        lines.append(row(key, field))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
