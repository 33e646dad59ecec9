"""Finds the command that starts verl in a script, and reads its arguments."""

import re
from collections.abc import Sequence
from pathlib import Path

from learner.cli.importing.hydra_config import OVERRIDE, VERL_DEFAULTS, HydraConfig, config_file
from learner.cli.importing.shell_expansion import display, unknowns
from learner.cli.importing.shell_interpreter import Invocation, ShellScript

VERL_MAIN = "verl.trainer.main_ppo"

_VERL_ARGUMENT = re.compile(r"\s*\+*(actor_rollout_ref|algorithm)\.[\w.]+=|--config-name\b|-cn\b")
_DOTTED = re.compile(r"\+*\w+(\.\w+)+=")
_FLAGS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-dir"}


def read_launch(script: ShellScript, script_folder: Path, config: HydraConfig) -> bool:
    """Fills `config` from the last command that starts verl. Returns whether there is one."""
    config.notes += script.notes
    # Overrides that a missing backslash has cut off from their command.
    orphans = [one for one in script.invocations if _DOTTED.match(one.words[0])]
    launches = [one for one in script.invocations if _starts_verl(one) and one not in orphans]
    launches.sort(key=lambda launch: launch.is_likely)
    if len(launches) > 1:
        places = ", ".join(dict.fromkeys(one.place for one in launches))
        config.notes.append(
            f"verl is started {len(launches)} times ({places}). Only the last of those is read."
        )
    if launches and orphans:
        config.notes.append(
            f"No backslash leads on to {orphans[0].place}, so a shell wouldn't pass its overrides "
            "to verl. They were read all the same."
        )
    for invocation in script.invocations:
        first, *rest = invocation.words
        runs = rest if first in ("bash", "sh", "sbatch", "srun", "exec") else [first]
        for name in (word for word in runs if word.endswith(".sh")):
            config.notes.append(f"{display(name)}, which {invocation.place} runs, wasn't read.")

    program, words = _split_program(launches[-1].words) if launches else (VERL_MAIN, [])
    for launch in launches[-1:]:
        config.environment = {name: " ".join(value) for name, value in launch.variables.items()}
    flags, words = _take_flags(words + [word for orphan in orphans for word in orphan.words])
    _read_config(program, flags, script_folder, config)
    seen: dict[str, str | None] = {}
    repeated, unread = [], []
    for word in filter(str.strip, words):
        if not config.override(word):
            flag = word.partition("=")[0] if word.startswith("-") else ""  # A value may be secret.
            unread.append(display(flag)[:60] or unknowns(word) or "a word that is no KEY=VALUE")
        elif match := OVERRIDE.fullmatch(word.strip()):
            repeated += [match["key"]] * (seen.get(match["key"], match["text"]) != match["text"])
            seen[match["key"]] = match["text"]
    if repeated:
        config.notes.append(f"The last value counts for {', '.join(dict.fromkeys(repeated))}.")
    if unread:
        config.notes.append(
            f"These arguments weren't followed, so any setting in them is missing here: "
            f"{', '.join(dict.fromkeys(unread))}. For a variable, import with VARIABLE=VALUE."
        )
    for key in script.mentioned - seen.keys():
        config.left_out[key] = "the script has it, but wasn't seen to pass it to this run of verl"
    return bool(launches or orphans)


def _starts_verl(invocation: Invocation) -> bool:
    words = invocation.words
    return any(map(_VERL_ARGUMENT.match, words)) or (
        "-m" in words and _split_program(words)[0] == VERL_MAIN
    )


def _split_program(words: list[str]) -> tuple[str, list[str]]:
    """Splits a command into the Python module or file that it runs, and its arguments."""
    for index, word in enumerate(words):
        if _VERL_ARGUMENT.match(word) or _DOTTED.match(word):
            break
        if word.endswith(".py") or (index and words[index - 1] == "-m"):
            return word, words[index + 1 :]
    return words[0], words[1:]


def _take_flags(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separates Hydra's `--config-*` flags from the other arguments."""
    flags, others, left = {}, [], iter(words)
    for word in left:
        name, equals, value = word.partition("=")
        if (name := _FLAGS.get(name, name)) in _FLAGS.values():
            flags[name] = value if equals else next(left, "")
        else:
            others.append(word)
    return flags, others


def _read_config(program: str, flags: dict[str, str], folder: Path, config: HydraConfig) -> None:
    """Reads the config that the flags name, or notes that it wasn't read."""
    is_verl_main = program.removesuffix(".py").replace("/", ".").endswith(VERL_MAIN)
    if not flags and is_verl_main:
        return
    if not is_verl_main and "--config-name" not in flags:
        config.notes.append(
            f"{display(program)} wasn't read, nor any config of its own. The defaults of "
            f"{VERL_MAIN} stand in."
        )
        return
    name = flags.get("--config-name", VERL_DEFAULTS)
    places = [flags.get("--config-path", "config"), *filter(None, [flags.get("--config-dir")])]
    beside = Path(display(program if program.endswith(".py") else program.replace(".", "/"))).parent
    # Hydra looks only beside the program, but that may not be on this machine.
    roots = [
        base / re.sub("^~(?=/|$)", str(Path.home()), place)
        for place in places
        for base in (beside, folder, Path())
        if not unknowns(place + name)
    ]
    for root in roots:
        if path := config_file(root, name):
            config.notes.append(f"{path} was read, for --config-name.")
            config.read(path, root)
            return
    if name.removesuffix(".yaml") != VERL_DEFAULTS or places != ["config"]:
        config.notes.append(
            f"The config {display(name)} (--config-name) wasn't found in "
            f"{' or '.join(map(display, places))} (--config-path), so it wasn't read, and verl's "
            "defaults stand in for all that it sets. Import from where the script runs."
        )
