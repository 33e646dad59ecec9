"""Detects which trainer a config is for, converts it, and formats the result."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from learner.cli.importing import trl, trl_sft, verl
from learner.cli.importing.converter import Converter, flatten
from learner.cli.importing.hydra_config import HydraConfig
from learner.cli.importing.shell_interpreter import ShellScript
from learner.cli.importing.verl_launch import read_launch
from learner.settings import yaml_text
from learner.settings.config_files import read_text, read_yaml, split_arguments
from rewards.base.errors import InputError, error_context

VERL_SECTIONS = {"actor_rollout_ref", "algorithm", "trainer", "defaults"}
SFT = "TRL's SFTTrainer"
CONVERTERS = {"verl": verl.convert, "TRL": trl.convert, SFT: trl_sft.convert}


def imported(path: Path, arguments: Sequence[str]) -> str:
    """The file as Cohort's YAML. `arguments` override its settings or a script's variables."""
    given = dict(split_arguments(arguments))
    if path.suffix.lower() not in (".yaml", ".yml"):
        trainer, config = "verl", _from_script(path, given)
    elif _is_verl_config(values := read_yaml(path)):
        trainer, config = "verl", _from_hydra(path, given)
    else:
        values |= {key: _yaml_value(text) for key, text in given.items()}
        trainer = SFT if trl_sft.is_sft_config(path, values) else "TRL"
        config = Converter(dict(flatten(values)), left_out={}, notes=[])
    # A setting that seems wrong is often one that couldn't be read.
    unread = list(_bullets(config.notes + _left_out(config)))
    try:
        CONVERTERS[trainer](config)
        keys = config.finish()
    except InputError as error:
        context = ["This may be why:", *unread] if unread else []
        raise InputError("\n".join([f"{path}: {error}", *context])) from None
    if "model_id" not in keys:
        config.notes.append("Set model_id: the file doesn't name a model.")
    heading = " ".join(f"From {path.name}, with {trainer}'s defaults where ours differ.".split())
    comments = [heading, *_bullets(config.notes)]
    comments += ["Left out:", *_bullets(_left_out(config))] if config.left_out else []
    return "\n".join([*(f"# {line}" for line in comments), yaml_text.dump(keys).rstrip()])


def _is_verl_config(values: dict[str, Any]) -> bool:
    return any(str(key).partition(".")[0] in VERL_SECTIONS for key in values)


def _from_hydra(path: Path, given: dict[str, str]) -> Converter:
    hydra = HydraConfig()
    hydra.read(path, path.parent)
    return _apply_arguments(hydra, given)


def _from_script(path: Path, given: dict[str, str]) -> Converter:
    text, hydra = read_text(path), HydraConfig()
    fixed = {name: value for name, value in given.items() if name.isidentifier() or name.isdigit()}
    with error_context(path):
        script = ShellScript(path, text, fixed)
        if not read_launch(script, path.parent, hydra):
            notes = ["nothing in it starts verl. Give a verl script, or TRL's .yaml file."]
            raise InputError("\n".join(notes + list(_bullets(hydra.notes))))
    used = script.variables.used | ({*"123456789"} if "@" in script.variables.used else set())
    return _apply_arguments(hydra, {key: value for key, value in given.items() if key not in used})


def _apply_arguments(hydra: HydraConfig, given: dict[str, str]) -> Converter:
    """Applies the command's arguments, as environment variables or as Hydra overrides."""
    for key, text in given.items():
        if f"oc.env:{key}" in str(hydra.values):
            hydra.environment[key] = text
        elif key.isidentifier() and key not in hydra.values:
            hydra.left_out[key] = "nothing that was read has such a variable or key"
        elif not hydra.override(f"{key}={text}"):
            raise InputError(f"{key!r} is neither one of verl's keys nor a variable's name.")
    return hydra.resolved()


def _yaml_value(text: str) -> Any:
    """Parses an argument's value as YAML, but keeps plain text such as `Note: 1` as it is."""
    try:
        value = yaml_text.load(text)
    except ValueError:
        return text
    is_text = isinstance(value, str | dict) and not text.startswith(("{", "'", '"'))
    return text if is_text else value


def _left_out(config: Converter) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(config.left_out.items()):
        by_reason.setdefault(reason, []).append(name)
    return [f"{', '.join(names)}: {reason}." for reason, names in by_reason.items()]


def _bullets(items: list[str]) -> Iterator[str]:
    """Wraps items as bullets, without control characters, which could end a YAML comment."""
    for item in items:
        text = " ".join("".join(c if c.isprintable() else " " for c in item).split())
        yield from textwrap.wrap(
            f"- {text}", 98, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
