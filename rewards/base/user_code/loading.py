"""Loads `file.py:name` by path, so that the file may have any name, even rewards.py."""

import hashlib
import importlib
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rewards.base.errors import InputError, suggestion
from rewards.base.user_code.pickling import user_modules

# Modules that loading brought in: the loaded file's folder, the module's own file, its source.
_imported: dict[str, tuple[Path, Path, bytes]] = {}
_folders: list[str] = []  # that we added to sys.path, latest first


def is_reference(text: str) -> bool:
    return re.fullmatch(r".+\.py:[^\W\d]\w*", text) is not None


def load(reference: str) -> Any:
    """Return the object that `path/to/file.py:name` names."""
    if not is_reference(reference):
        raise InputError(f"{reference!r} must have the form path/to/file.py:name.")
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{reference}: there is no file {path}.")
    names = vars(_import_file(path))
    if name not in names:
        known = [key for key, value in names.items() if callable(value)]
        raise InputError(f"{path} defines no {name!r}.{suggestion(name, known)}")
    return names[name]


def user_traceback(error: BaseException) -> str:
    """Format a traceback without the frames that led from Cohort to the user's code."""
    ours = ("rewards.base.user_code", "rewards.workers", "env_runners.", "learner.", "asyncio.")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _import_file(path: Path) -> ModuleType:
    """Import a file, or reuse its module if neither it nor a sibling has been edited since."""
    source = path.read_bytes()
    name = "_cohort_user_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    edited = any(not p.is_file() or p.read_bytes() != old for _, p, old in _imported.values())
    if name in _imported and not edited:
        return sys.modules[name]
    for other, (folder, _, _) in list(_imported.items()):
        # Two folders may each have a sibling of the same name.
        if edited or (folder != path.parent and not other.startswith("_cohort_user_")):
            del _imported[other]
            sys.modules.pop(other, None)
    _append_to_path(str(path.parent))

    before = set(sys.modules) - {name}
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load:\n{user_traceback(error)}") from None
    finally:
        for new, file in user_modules().items():
            if new not in before and file.is_relative_to(path.parent):
                _imported[new] = (path.parent, file, file.read_bytes())
    return module


def _append_to_path(folder: str) -> None:
    """Make siblings importable, but behind installed packages so that they shadow none."""
    if folder in _folders or folder not in sys.path:
        _folders[:] = [folder, *(other for other in _folders if other != folder)]
        sys.path[:] = [entry for entry in sys.path if entry not in _folders] + _folders
    importlib.invalidate_caches()
