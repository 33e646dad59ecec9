"""Tells whose config a file is, and writes out what it comes to."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from learner.cli.importing import trl, verl
from learner.cli.importing.hydra import Composition
from learner.cli.importing.launch import read_launch
from learner.cli.importing.porting import Porting, flat
from learner.cli.importing.shell import Script
from learner.settings import yaml_text
from learner.settings.config_files import read_text, read_yaml, split_arguments
from rewards.errors import InputError, blaming

VERLS_SECTIONS = {"actor_rollout_ref", "algorithm", "trainer", "defaults"}


def imported(path: Path, arguments: Sequence[str]) -> str:
    """`arguments` are more of the other trainer's settings, or a script's variables."""
    given = dict(split_arguments(arguments))
    if path.suffix.lower() not in (".yaml", ".yml"):
        trainer, theirs = "verl", _from_script(path, given)
    elif _is_verls(values := read_yaml(path)):
        trainer, theirs = "verl", _from_hydra(path, given)
    else:
        values |= {key: _yaml_value(text) for key, text in given.items()}
        trainer, theirs = "TRL", Porting(dict(flat(values)))
    # A setting that seems wrong is often one that couldn't be read.
    unread = list(_lines(theirs.notes + _left_out(theirs)))
    try:
        (verl if trainer == "verl" else trl).convert(theirs)
        keys = theirs.finish()
    except InputError as error:
        context = ["This may be why:", *unread] if unread else []
        raise InputError("\n".join([f"{path}: {error}", *context])) from None
    if "model_id" not in keys:
        theirs.notes.append("Set model_id: the file doesn't name a model.")
    heading = " ".join(f"From {path.name}, with {trainer}'s defaults where ours differ.".split())
    comments = [heading, *_lines(theirs.notes)]
    comments += ["Left out:", *_lines(_left_out(theirs))] if theirs.left_out else []
    return "\n".join([*(f"# {line}" for line in comments), yaml_text.dump(keys).rstrip()])


def _is_verls(values: dict[str, Any]) -> bool:
    return any(str(key).partition(".")[0] in VERLS_SECTIONS for key in values)


def _from_hydra(path: Path, given: dict[str, str]) -> Porting:
    config = Composition()
    config.read(path, path.parent)
    return _overridden(config, given)


def _from_script(path: Path, given: dict[str, str]) -> Porting:
    text, config = read_text(path), Composition()
    fixed = {name: value for name, value in given.items() if name.isidentifier() or name.isdigit()}
    with blaming(path):
        script = Script(path, text, fixed)
        if not read_launch(script, path.parent, config):
            notes = ["nothing in it starts verl. Give a verl script, or TRL's .yaml file."]
            raise InputError("\n".join(notes + list(_lines(config.notes))))
    used = script.variables.used | ({*"123456789"} if "@" in script.variables.used else set())
    return _overridden(config, {key: value for key, value in given.items() if key not in used})


def _overridden(config: Composition, given: dict[str, str]) -> Porting:
    for key, text in given.items():
        if f"oc.env:{key}" in str(config.values):
            config.environment[key] = text
        elif key.isidentifier() and key not in config.values:
            config.left_out[key] = "nothing that was read has such a variable or key"
        elif not config.override(f"{key}={text}"):
            raise InputError(f"{key!r} is neither one of verl's keys nor a variable's name.")
    return config.resolved()


def _yaml_value(text: str) -> Any:
    """What is no number, list or mapping is text."""
    try:
        value = yaml_text.load(text)
    except ValueError:
        return text
    is_text = isinstance(value, str | dict) and not text.startswith(("{", "'", '"'))
    return text if is_text else value


def _left_out(theirs: Porting) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(theirs.left_out.items()):
        by_reason.setdefault(reason, []).append(name)
    return [f"{', '.join(names)}: {reason}." for reason, names in by_reason.items()]


def _lines(items: list[str]) -> Iterator[str]:
    """Without line breaks or control characters, so that no name can end its comment."""
    for item in items:
        text = " ".join("".join(c if c.isprintable() else " " for c in item).split())
        yield from textwrap.wrap(
            f"- {text}", 98, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
