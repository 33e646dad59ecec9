"""Converts another trainer's settings to Cohort's keys, and records each one that is left out."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from learner.data.rows import Rows, load_rows
from learner.settings.config_files import resolve_paths
from learner.settings.key_hints import KEY_HINTS, NEEDLESS, RENAMED, longest_suffix
from learner.settings.keys import Several
from learner.settings.validation import KEYS, Settings
from rewards.base.errors import InputError
from rewards.base.user_code.loading import is_reference

# Most of verl's keys begin so. Names here are written without it.
_OPTIONAL_PREFIX = "actor_rollout_ref."


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested mappings to dotted keys."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        yield from flatten(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


class Converter:
    """Reads another trainer's settings, and collects Cohort's in `keys`.

    `finish` reports every setting that was never taken, so code that takes a value and doesn't use
    it must call `leave_out`. A `names` argument holds several names, separated by spaces.
    """

    def __init__(
        self, given: Mapping[str, Any], left_out: dict[str, str], notes: list[str]
    ) -> None:
        self._given, self._taken = given, set[str]()
        self.keys: dict[str, Any] = {}
        self.left_out = left_out  # the reasons, by setting
        self.notes = notes

    def take(self, names: str, default: Any = None, kind: Any = Any) -> Any:
        """Reads one setting under any of its names. A null or absent one gives `default`."""
        keys = [key for key, rest in self._matching(names) if not rest]
        self._taken.update(keys)
        if not (with_values := [key for key in keys if self._given[key] is not None]):
            if default is not None:
                self.left_out |= dict.fromkeys(keys, "it is null, so the default stands in")
            return default
        # A file that lists every key has the default under the names that weren't used.
        key = max(reversed(with_values), key=lambda key: self._given[key] != default)
        value = self._given[key]
        for other in (other for other in with_values if self._given[other] != value):
            self.left_out[other] = f"{key} counts instead"
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{key} is {value!r:.200}. {error.errors()[0]['msg']}.") from None

    def take_all(self, names: str) -> dict[str, Any]:
        """Reads a whole section as a nested mapping."""
        whole = dict(self.take(names, None, dict[str, Any]) or {})
        for key, rest in self._matching(names):
            *parents, last = rest.split(".")
            inner = whole
            for parent in parents:
                if not isinstance(inner.get(parent), dict):
                    inner[parent] = {}
                inner = inner[parent]
            inner |= {last: self._given[key]} if rest else {}
            self._taken.add(key)
        return whole

    def copy(self, *names: str, **defaults: Any) -> None:
        """Copies settings to Cohort's keys. `defaults` are the other trainer's, by our key."""
        for name in names:
            key = RENAMED.get(longest_suffix(RENAMED, name) or "", name.rpartition(".")[2])
            if (value := self.take(name, defaults.get(key))) is not None:
                self.keys[key] = value
        self.keys |= {key: value for key, value in defaults.items() if key not in self.keys}

    def choose(self, names: str, default: str, ours: Mapping[str, Any]) -> Any:
        """Maps a choice through `ours`. One that Cohort lacks is reported, and gives `default`."""
        if (choice := self.take(names, default, str)) not in ours:
            self.leave_out(names, f"Cohort has no {choice!r:.60} built in, so {default} stands in")
        return ours.get(choice, ours[default])

    def leave_out(self, names: str, reason: str) -> None:
        """Reports these settings as left out, or for a section, its keys that weren't taken."""
        for key, rest in self._matching(names):
            if not (rest and key in self._taken):
                self.left_out.setdefault(key, reason)

    def _matching(self, names: str) -> Iterator[tuple[str, str]]:
        """Each key that is one of the names or in such a section, with what follows the name."""
        prefixes = [f"{name}." for name in names.split()]
        for key in self._given:
            short = f"{key.removeprefix(_OPTIONAL_PREFIX)}."
            yield from ((key, short[len(p) : -1]) for p in prefixes if short.startswith(p))

    def rows(self, key: str = "dataset") -> Rows | None:
        """Loads the training rows, to count an epoch. Notes why if it can't."""
        if (dataset := self.keys.get(key)) is None:
            self.notes.append(f"Set {key}: the file doesn't name one.")
            return None
        try:
            _refuse_code(dataset)
            source = resolve_paths({key: dataset}, Path.cwd())[key]
            return load_rows(source, key, needs_prompt=False)
        except InputError as error:
            self.notes.append(f"The rows couldn't be counted. {error}")
            return None

    def epoch_length(self, rows: Rows) -> int:
        """The iterations in an epoch. Both trainers drop a short last batch."""
        return int(max(1, len(rows) // self.keys["prompts_per_iteration"]))

    def set_length(self, name: str, epochs: float, rows: Rows | None) -> None:
        """Sets `iterations` from the setting `name`, which counts epochs."""
        if rows is None:
            size = self.keys["prompts_per_iteration"]
            self.left_out[name] = (
                f"set iterations to {epochs:g} * rows / {size}; it is now one pass"
            )
        else:
            self.keys["iterations"] = max(1, round(epochs * self.epoch_length(rows)))
            self.notes.append(f"iterations is {epochs:g} epochs of {len(rows):,} rows.")

    def report_to(self, name: str, default: list[str]) -> None:
        known, wanted = ("tensorboard", "wandb", "mlflow"), self.take(name, default, Several[str])
        self.keys["report_to"] = [tracker for tracker in known if tracker in wanted]
        if others := sorted(set(wanted) - {*known, "none", "console"}):
            self.left_out[f"{', '.join(others)} in {name}"] = f"choose from {', '.join(known)}"

    def finish(self) -> dict[str, Any]:
        """Cohort's keys, validated and in the manual's order, without those at their default."""
        for key in self._given.keys() - self._taken - self.left_out.keys():
            self.left_out[key] = _advice(key)
        settings, defaults = Settings.parse(self.keys), dict(Settings())
        return {key: self.keys[key] for key, value in settings if value != defaults[key]}


def _advice(key: str) -> str:
    """The hint for a key that wasn't converted, or else for the nearest section around it."""
    parts = key.split(".")
    for end in range(len(parts), 0, -1):
        if name := longest_suffix(KEY_HINTS, ".".join(parts[max(0, end - 4) : end])):
            return NEEDLESS.get(name) or KEY_HINTS[name]
    if ours := next((part for part in (parts[0], parts[-1]) if part in KEYS), None):
        return f"it isn't converted; see whether Cohort's {ours} does the same"
    return "it isn't converted; docs/config.md lists Cohort's keys"


def _refuse_code(source: Any) -> None:
    if isinstance(source, dict | list):
        for one in source.values() if isinstance(source, dict) else source:
            _refuse_code(one)
    elif is_reference(str(source)):
        raise InputError(f"{source} would have to be run.")
