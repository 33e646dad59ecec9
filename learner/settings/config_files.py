"""Settings as text: YAML files, `key=value` arguments, and the record that a run keeps."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from learner.settings import yaml_text
from learner.settings.keys import Trait
from learner.settings.validation import DATA_KEYS, KEYS, Settings, keys_with, marks, without_secrets
from rewards.base import secret_masker
from rewards.base.errors import InputError
from rewards.base.user_code.loading import is_reference
from rewards.base.user_code.pickling import name_of

FORMAT_VERSION = 3
MAX_FILE_BYTES = 1 << 20

TEXT_KEYS = keys_with(Trait.VERBATIM, Trait.PATH, Trait.FOLDER)
PYTHON_MARK = "<from Python: "


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: a config may be 1 MiB at most. Keep data in a file of its own"
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Can't read the config {path}: {error.strerror}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        # Pasted from a web page. YAML would blame another line, or take it for part of a key.
        if found := re.search(r"^( *| *-| *\w+:)\xa0", text, re.MULTILINE):
            line = text.count("\n", 0, found.end()) + 1
            raise InputError(f"line {line} has a no-break space where YAML needs a plain one")
        if not isinstance(values := yaml_text.load(text), dict):
            raise InputError("a config must be lines of the form `key: value`")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def split_arguments(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise InputError(f"{argument!r} must have the form key=value.")
        yield key, text


def read_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    values = {}
    for key, text in split_arguments(arguments):
        try:
            values[key] = text if key in TEXT_KEYS and text != "null" else yaml_text.load(text)
        except ValueError as error:
            raise InputError(
                f"{key}: the value isn't YAML ({error}). Put text in quotes."
            ) from None
    return resolve_paths(values, Path.cwd())


def resolve_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute, since trials and jobs run in other folders."""
    return _map_paths(values, lambda text, certain: _absolute(text, folder, certain))


def _absolute(text: str, folder: Path, certain: bool) -> str:
    """Makes a path absolute. Unless `certain`, text that may be a Hub id or a name is kept."""
    if "://" in text or "\n" in text or "{" in text or not text:
        return text
    path = folder / Path(text).expanduser()
    if certain or is_reference(text) or text.startswith((".", "~")) or os.path.exists(path):  # noqa: PTH110
        return os.path.normpath(path)
    suffixes = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".jinja")
    return os.path.normpath(path) if text.lower().endswith(suffixes) else text


def is_file_list(source: Any) -> bool:
    """Whether a source is a list of files, and not one of rows."""
    listed = isinstance(source, list | tuple) and len(source) > 0
    return listed and all(isinstance(one, str | Path) for one in source)


def _map_paths(values: Mapping[str, Any], change: Callable[[str, bool], str]) -> dict[str, Any]:
    """Applies `change` to each value that may be a path, telling it whether it surely is one."""

    def path(value: Any, certain: bool = False) -> Any:
        return change(os.fspath(value), certain) if isinstance(value, str | Path) else value

    def data(value: Any) -> Any:
        if is_file_list(value):
            return [*map(path, value)]
        if type(value) is not dict or "grid_search" in value:  # Tune has yet to fill that in.
            return path(value)
        if "source" in value:
            return value | {"source": data(value["source"])}
        return {name: data(source) for name, source in value.items()}

    def code(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [code(entry) for entry in value]
        if not isinstance(value, dict) or "fn" not in value:
            return path(value) if isinstance(value, str) and is_reference(value) else value
        if value["fn"] == "reward_model" and isinstance(value.get("args"), dict):
            value = value | {"args": _map_paths(value["args"], change)}
        return value | {"fn": code(value["fn"])}

    by_trait: dict[Trait, Callable[[Any], Any]] = {
        Trait.PATH: path,
        Trait.FOLDER: lambda value: path(value, True),
        Trait.DATA: data,
        Trait.CODE: code,
        Trait.PARTS: lambda parts: _map_parts(parts, lambda keys: _map_paths(keys, change)),
    }
    handlers = {key: handler for trait, handler in by_trait.items() for key in keys_with(trait)}
    handlers["env_config"] = lambda own: (
        own | {"opponent": code(own["opponent"])}
        if type(own) is dict and "opponent" in own
        else own
    )
    return {k: handlers[k](value) if k in handlers else value for k, value in values.items()}


def _map_parts(parts: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Applies `change` to each part of a mixture. Other values are left to validation or Tune."""
    if type(parts) is not dict:
        return parts
    return {name: change(keys) if type(keys) is dict else keys for name, keys in parts.items()}


def resume_conflicts(stored: Mapping[str, Any], settings: Settings) -> dict[str, str]:
    """Describes each key that differs from a stored run's and may not change on resuming."""
    before, now = (_fixed(dict(Settings()) | dict(stored)), _fixed(describe(settings)))
    keys = (key for key in before | now if before.get(key) != now.get(key))
    return {key: f"{key} ({before.get(key)!r}, now {now.get(key)!r})" for key in keys}


def _fixed(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that may not change on resuming, with each part's as `mixture.name.key`."""
    values = without_secrets(values)  # so that a secret may change
    # Only file names count, since each submission of a job unpacks its files somewhere new.
    values = _map_paths(values, lambda text, _: Path(text).name if text.startswith("/") else text)
    keys = [key for key in KEYS if Trait.MAY_CHANGE not in marks(key, Trait)]
    fixed = {key: values[key] for key in keys}
    for name, own in fixed.pop("mixture").items() if type(values["mixture"]) is dict else ():
        fixed[f"mixture.{name}.weight"] = own.get("weight", 1)
        fixed |= {f"mixture.{name}.{key}": own[key] for key in keys if key in own}
    return fixed


def describe(settings: Settings) -> dict[str, Any]:
    """Returns the settings as plain data, with Python objects by name and secrets masked."""

    def plain(value: Any, rows: bool) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) is dict:
            return {str(key): plain(item, rows) for key, item in value.items()}
        if isinstance(value, list | tuple) and (not rows or is_file_list(value)):
            return [plain(item, rows) for item in value]
        return f"{PYTHON_MARK}{name_of(value) if callable(value) else type(value).__name__}>"

    def described(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: plain(value, key in DATA_KEYS) for key, value in values.items()}

    values = described({key: getattr(settings, key) for key in KEYS} | {"mixture": {}})
    return without_secrets(values | {"mixture": _map_parts(settings.mixture, described)})


def refuse_placeholders(values: Mapping[str, Any]) -> None:
    """Refuses the placeholders that a stored config has for Python objects and secrets."""

    def marked(value: Any, rows: bool, mark: str) -> bool:
        if type(value) is dict or (isinstance(value, list) and not rows):
            items = value.values() if isinstance(value, dict) else value
            return any(marked(item, rows, mark) for item in items)
        return isinstance(value, str) and mark in value

    _map_parts(values.get("mixture"), refuse_placeholders)
    own = {key: value for key, value in values.items() if key != "mixture"}
    if keys := [key for key in own if marked(own[key], key in DATA_KEYS, PYTHON_MARK)]:
        raise InputError(
            f"{', '.join(keys)} came from Python, and only a name was stored. Pass the same again."
        )
    mark = {
        key: secret_masker.PROMPT_MASK if key in TEXT_KEYS else secret_masker.MASK for key in own
    }
    if keys := [key for key in own if marked(own[key], key in DATA_KEYS, mark[key])]:
        raise InputError(f"{', '.join(keys)} held a secret, which wasn't stored. Pass it again.")


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml_text.dump({"format_version": FORMAT_VERSION, **values})
