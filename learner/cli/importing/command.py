"""Tells whose config a file is, and writes out what it comes to."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from learner.cli.importing import trl, verl
from learner.cli.importing.porting import Porting
from learner.cli.importing.shell import Script
from learner.settings import yaml_text
from learner.settings.config_files import read_text, read_yaml, split_arguments
from rewards.errors import InputError, blaming

VERLS = "actor_rollout_ref"


def imported(path: Path, arguments: Sequence[str]) -> str:
    """`arguments` are more of the other trainer's settings, or a script's variables."""
    given = dict(split_arguments(arguments))
    if is_yaml := path.suffix.lower() in (".yaml", ".yml"):
        values = read_yaml(path)
        values = dict(_flat(values)) if VERLS in values else {str(k): v for k, v in values.items()}
        theirs = Porting(values := values | {key: _value(text) for key, text in given.items()})
    else:
        text = read_text(path)
        with blaming(path):
            script = Script(text, given)
        texts = script.overrides | {key: text for key, text in given.items() if "." in key}
        theirs = Porting(
            values := {k: _value(text) for k, text in texts.items() if "$" not in text}
        )
        for key in texts.keys() - values.keys():
            theirs.left_out[key] = (
                "its value comes from running the script, so verl's default stands in. Import with "
                "KEY=VALUE or VARIABLE=VALUE"
            )
        if script.repeated:
            theirs.notes.append(f"The last value counts for {', '.join(sorted(script.repeated))}.")
    with blaming(path):
        is_verls = any(key.startswith(VERLS) for key in (*values, *theirs.left_out))
        if not (is_yaml or is_verls):
            raise InputError(
                f"it sets nothing of {VERLS}. Give a verl script, or TRL's .yaml file."
            )
        (verl if is_verls else trl).convert(theirs)
        if "model_id" not in theirs.keys:
            theirs.notes.append("Set model_id: the file doesn't name a model.")
        keys = theirs.finish()
    heading = (
        f"From {path.name}, with {'verl' if is_verls else 'TRL'}'s defaults where ours differ."
    )
    return "\n".join([*_comments(heading, theirs), yaml_text.dump(keys).rstrip()])


def _flat(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        yield from _flat(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


def _value(text: str) -> Any:
    """As Hydra reads it: what is no number, list or mapping is text."""
    try:
        value = yaml_text.load(text)
    except ValueError:
        return text
    return text if isinstance(value, dict) and not text.startswith("{") else value


def _comments(heading: str, theirs: Porting) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(theirs.left_out.items()):
        by_reason.setdefault(reason, []).append(name)
    left_out = [f"{', '.join(names)}: {reason}." for reason, names in by_reason.items()]
    sections = {heading: theirs.notes} | ({"Left out:": left_out} if left_out else {})
    for title, items in sections.items():
        for text in (title, *(f"- {item}" for item in items)):
            # Wrapping takes out line breaks of any kind, so that no name ends its comment.
            lines = textwrap.wrap(
                " ".join(text.split()), 98, subsequent_indent="  ", break_long_words=False
            )
            yield from (f"# {line}" for line in lines)
