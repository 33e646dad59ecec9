"""Another trainer's settings on their way to ours, with an account of each that doesn't arrive."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from learner.data.rows import Rows, load_rows
from learner.settings.config_files import anchor
from learner.settings.foreign import FOREIGN, NEEDLESS, RENAMED, ending_in
from learner.settings.validation import Settings
from rewards.errors import InputError
from rewards.user_code.loading import is_reference

NO_SUCH_SETTING = "Cohort has no such setting"


class Porting:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._unread = dict(given)
        self.keys: dict[str, Any] = {}
        self.left_out: dict[str, str] = {}  # and why
        self.notes: list[str] = []

    def take(self, name: str, default: Any = None, kind: Any = Any) -> Any:
        """The setting whose name ends so. If it is null or absent, their `default` holds."""
        keys = [key for key in self._unread if f".{key}".endswith(f".{name}")]
        if (value := ([None] + [self._unread.pop(key) for key in keys])[-1]) is None:
            return default
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{keys[-1]} is {value!r:.200}. {error.errors()[0]['msg']}.") from None

    def take_all(self, name: str) -> dict[str, Any]:
        """A mapping, which may have been given one entry at a time."""
        entries = [key for key in self._unread if f".{name}." in f".{key}"]
        single = {key.partition(f"{name}.")[2]: self._unread.pop(key) for key in entries}
        return dict(self.take(name, {}, dict[str, Any])) | single

    def carry(self, *names: str, **defaults: Any) -> None:
        """Settings whose values hold as they are. `defaults` are theirs, by our key."""
        for name in names:
            key = RENAMED.get(ending_in(RENAMED, name) or "", name.rpartition(".")[2])
            if (value := self.take(name)) is not None:
                self.keys[key] = value
        self.keys |= {key: value for key, value in defaults.items() if key not in self.keys}

    def choose(self, name: str, default: str, ours: Mapping[str, Any]) -> Any:
        """What a choice of theirs comes to. One that Cohort lacks counts as their default."""
        if (choice := self.take(name, default, str)) not in ours:
            self.left_out[name] = f"Cohort has no {choice!r:.60}, so this trains as under {default}"
        return ours.get(choice, ours[default])

    def leave_out(self, prefix: str, reason: str) -> None:
        for key in [key for key in self._unread if f"{key}.".startswith(f"{prefix}.")]:
            self.left_out[key] = reason
            del self._unread[key]

    def rows(self) -> Rows | None:
        """The training rows, which say how long an epoch is."""
        if (dataset := self.keys.get("dataset")) is None:
            self.notes.append("Set dataset: the file doesn't name one.")
            return None
        try:
            _refuse_code(dataset)
            return load_rows(
                anchor({"dataset": dataset}, Path.cwd())["dataset"], needs_prompt=False
            )
        except InputError as error:
            self.notes.append(f"The rows couldn't be counted. {error}")
            return None

    def set_length(self, name: str, epochs: float, rows: Rows | None) -> None:
        """Both trainers drop an epoch's last batch if it is short."""
        size = self.keys["prompts_per_iteration"]
        if rows is None:
            self.left_out[name] = (
                f"set iterations to {epochs:g} * rows / {size}; it is now one pass"
            )
        else:
            self.keys["iterations"] = max(1, round(epochs * max(1, len(rows) // size)))
            self.notes.append(f"iterations is {epochs:g} epochs of {len(rows):,} rows.")

    def report_to(self, names: list[str]) -> None:
        known = ("tensorboard", "wandb", "mlflow")
        self.keys["report_to"] = [name for name in known if name in names]
        if others := sorted(set(names) - {*known, "none", "console"}):
            self.left_out[", ".join(others)] = f"Cohort reports to {', '.join(known)}"

    def finish(self) -> dict[str, Any]:
        """Our keys, checked and in the manual's order, without those that change nothing."""
        for key in self._unread:
            name = ending_in(FOREIGN, key) or ""
            self.left_out[key] = NEEDLESS.get(name) or FOREIGN.get(name, NO_SUCH_SETTING)
        settings, defaults = Settings.parse(self.keys), dict(Settings())
        return {key: self.keys[key] for key, value in settings if value != defaults[key]}


def _refuse_code(source: Any) -> None:
    if isinstance(source, dict | list):
        for one in source.values() if isinstance(source, dict) else source:
            _refuse_code(one)
    elif is_reference(str(source)):
        raise InputError(f"{source} would have to be run.")
