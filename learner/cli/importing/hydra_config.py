"""Composes a config as Hydra does: files, their `defaults`, overrides and interpolations.

Hydra itself would need verl's own config files, and would run the resolvers that a config names.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from learner.cli.importing.converter import Converter, flatten
from learner.cli.importing.hydra_values import read_value
from learner.cli.importing.shell_expansion import MAX_VALUE, unknowns
from learner.settings.config_files import read_text, read_yaml
from rewards.base.errors import InputError

OVERRIDE = re.compile(
    r"(?P<sign>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)(?:=(?P<text>.*))?", re.DOTALL
)
VERL_DEFAULTS = "ppo_trainer"  # which `verl.convert` knows without the file
MAX_FILES = 200

_INTERPOLATION = re.compile(r"\$\{([^{}]*)\}")
_DEFAULTED = "so verl's default stands in"


class HydraConfig:
    """A config's values by dotted key, with notes on what couldn't be read."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.left_out: dict[str, str] = {}
        self.notes: list[str] = []
        self.environment: dict[str, str] = {}  # for `${oc.env:NAME}`
        self._files, self._sections = 0, set[str]()

    def read(self, path: Path, root: Path, package: str = "") -> None:
        """Merges a file and its `defaults` under `package`. `root` holds the config groups."""
        self._files += 1
        if self._files > MAX_FILES:
            raise InputError(f"defaults name over {MAX_FILES} files. Does {path.name} name itself?")
        values = read_yaml(path)
        entries = values.pop("defaults", None) or []
        if not isinstance(entries, list):
            raise InputError(f"defaults in {path.name} must be a list.")
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                self._merge({package: values} if package else values)
            elif isinstance(entry, dict):
                for group, options in entry.items():
                    for option in options if isinstance(options, list) else [options]:
                        self._include(path, root, package, str(group), option)
            else:
                name, at, target = str(entry).partition("@")
                group, slash, option = name.rpartition("/")
                self._include(path, root, package, (group or slash) + at + target, option)

    def override(self, word: str) -> bool:
        """Applies an override such as `+a.b=1` or `~a.b`. Returns whether it was one."""
        match = OVERRIDE.fullmatch(word.strip())
        if not match or (match["text"] is None and match["sign"] != "~"):
            return False
        key, text = match["key"], match["text"]
        if match["sign"] == "~":
            self._drop(key, f"it is deleted with ~, {_DEFAULTED}")
        elif sources := unknowns(text):
            self._drop(
                key,
                f"its value comes from running the script ({sources}), {_DEFAULTED}. Import with "
                "KEY=VALUE or VARIABLE=VALUE",
            )
        elif ("." in key and "@" not in key) or key in self.values or match["sign"] or "{" in text:
            self._merge({key: read_value(text)})
        else:
            self.left_out[key] = "the config file that it chooses wasn't read"
        return True

    def resolved(self) -> Converter:
        """A converter for the values, with their interpolations resolved."""
        interpolations, values = _Interpolations(self.values, self.environment), {}
        for key, value in self.values.items():
            try:
                values[key] = interpolations.resolve(value, key)
            except (LookupError, RecursionError):
                self.left_out[key] = f"what its ${{...}} stands for isn't known, {_DEFAULTED}"
        return Converter(values, self.left_out, self.notes)

    def _include(self, parent: Path, root: Path, package: str, group: str, option: Any) -> None:
        """Reads the file that an entry of `parent`'s `defaults` names."""
        *keywords, group = group.split() or [""]
        group, _, target = group.partition("@")
        if option is None:
            return
        folder = (root if group.startswith("/") else parent.parent) / group.strip("/")
        if "override" in keywords or not (path := config_file(folder, str(option))):
            if option != VERL_DEFAULTS:
                name = f"{group}/{option}".lstrip("/")
                self.notes.append(
                    f"{name}, in the defaults of {parent.name}, wasn't read, so verl's defaults "
                    "stand in for what it sets."
                )
            return
        if not target and (header := re.match(r"\s*#\s*@package\s+(\S+)", read_text(path))):
            target = f"_global_.{header[1]}"
        place = f"{package}.{target or group.replace('/', '.')}".rpartition("_global_")[2]
        self.read(path, root, ".".join(p for p in place.split(".") if p not in ("", "_here_")))

    def _merge(self, values: Mapping[Any, Any]) -> None:
        for key, value in flatten(values):
            if value != "???":  # Hydra's mark for a value that has yet to be given
                self._drop(key)
                self.values[key] = value
                self._sections.update(".".join(key.split(".", n)[:n]) for n in range(1, 9))
                self._sections.discard(key)

    def _drop(self, key: str, reason: str | None = None) -> None:
        self.values.pop(key, None)
        self.left_out.pop(key, None)
        if key in self._sections:
            self.values = {k: v for k, v in self.values.items() if not k.startswith(f"{key}.")}
        self.left_out |= {key: reason} if reason else {}


def config_file(folder: Path, name: str) -> Path | None:
    paths = (folder / name, folder / f"{name}.yaml", folder / f"{name}.yml")
    try:
        return next((path for path in paths if path.is_file()), None)
    except OSError:
        return None


class _Interpolations:
    def __init__(self, values: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        self._values, self._environment, self._known = values, environment, dict[str, Any]()

    def resolve(self, value: Any, key: str) -> Any:
        """Resolves each `${...}`. Raises LookupError for a missing key or a custom resolver."""
        if isinstance(value, list):
            return [self.resolve(item, key) for item in value]
        if not isinstance(value, str) or not (match := _INTERPOLATION.search(value)):
            return value
        if match[0] == value:
            return self._lookup(match[1].strip(), key)
        text = value[: match.start()] + str(self._lookup(match[1].strip(), key))
        if len(text := text + value[match.end() :]) > MAX_VALUE:
            raise LookupError(key)
        return self.resolve(text, key)

    def _lookup(self, reference: str, key: str) -> Any:
        resolver, _, arguments = reference.partition(":")
        name, comma, default = (part.strip() for part in arguments.partition(","))
        if resolver == "oc.env" and name in self._environment:
            if unknowns(self._environment[name]):
                raise LookupError(name)
            return self._environment[name]
        if resolver == "oc.env" and comma:
            return read_value(default)
        name = name if resolver == "oc.select" else reference
        if levels := len(name) - len(name.lstrip(".")):
            name = ".".join([*key.split(".")[:-levels], name[levels:]])
        if name not in self._known:
            value = self.resolve(self._values[name], name)
            if len(str(value)) > MAX_VALUE:
                raise LookupError(name)
            self._known[name] = value
        return self._known[name]
