"""Finds a user's file that hides one of Cohort's packages, as a rewards.py easily does."""

from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("rewards", "env_runners", "learner")


def refuse_import_conflicts(kind: type[Exception], actors: bool = False) -> None:
    """Ray's actors also import from the current folder, even where this process doesn't.

    The caller gives the `kind` of error, since InputError can't be imported while it is hidden.
    """
    for package in PACKAGES:
        specs = [find_spec(package), PathFinder.find_spec(package, [str(Path.cwd())] * actors)]
        for path in (Path(spec.origin) for spec in specs if spec and spec.origin):
            # A job's working folder may hold a copy of Cohort itself.
            if path.name != "__init__.py" or not path.with_name("py.typed").exists():
                shown = path.parent if path.name == "__init__.py" else path
                raise kind(
                    f"{shown} hides Cohort's own package `{package}`. Rename it, say to "
                    f"my_{shown.name}, here and wherever the config names it."
                )
