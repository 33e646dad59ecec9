"""Pickles the user's code by value, for processes that can't see the user's files."""

import csv
import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import io
import linecache
import marshal
import pickle
import sys
import sysconfig
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rewards.base.errors import InputError

_Global = tuple[str, str, str]  # module, name, name of its type
_OURS = {"rewards", "env_runners", "learner"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_registry_lock = threading.Lock()  # cloudpickle's by-value registry is global


def user_modules() -> dict[str, Path]:
    """Map each imported module that no installed package provides to its file."""
    found = {}
    for name, module in sys.modules.copy().items():
        # Looking into a lazy module would make it import things.
        names = vars(module) if type(module) is ModuleType else {}
        file = str(names.get("__file__"))
        if (
            file.endswith(".py")
            and names.get("__name__") == name
            and name not in ("__main__", "__mp_main__")
            and is_user_module(name, file)
            and Path(file).is_file()
        ):
            found[name] = Path(file)
    return found


@functools.cache
def is_user_module(module: str, file: str) -> bool:
    """Whether a module is neither Python's, nor Cohort's, nor an installed package's."""
    package = module.partition(".")[0]
    return not (
        package in _OURS
        or file.startswith((_STANDARD_LIBRARY, "<frozen"))
        or any(part in file for part in ("/site-packages/", "/dist-packages/"))
        or _is_distribution(package)
        or _is_installed(file)
    )


def _is_installed(file: str) -> bool:
    """Whether an installer put the file into any folder, as `pip install --target` does."""
    path = Path(file).absolute()
    return any(
        path.relative_to(folder).parts[0] in _installed_in(folder, folder.stat().st_mtime_ns)
        for folder in path.parents
        if folder.exists()
    )


@functools.cache
def _installed_in(folder: Path, mtime: int) -> set[str]:
    """List the top-level names that installers put into a folder. `mtime` expires the cache."""
    records = (record.read_text().splitlines() for record in folder.glob("*.dist-info/RECORD"))
    return {row[0].partition("/")[0] for lines in records for row in csv.reader(lines) if row}


@functools.cache
def _is_distribution(package: str) -> bool:
    """Whether a package is installed, even in editable mode outside site-packages."""
    return any(importlib.metadata.distributions(name=package))


def name_of(obj: Any) -> str:
    """Return a name for a callable that is the same in every run."""
    while isinstance(obj, functools.partial) and not hasattr(obj, "__name__"):
        obj = obj.func
    return str(getattr(obj, "__name__", type(obj).__name__)).strip("<>")


def serialize(
    obj: Any, name: str = "", codes: list[CodeType] | None = None, anew: bool = False
) -> bytes:
    """Pickle `obj` with the user's code and the present values of the globals that it uses.

    A module's global that can't be pickled, such as a lock or an API client, is made anew on
    arrival by running that module's source. The main script is never run again. `codes` is
    extended by the code that is sent. With `anew`, `obj` itself is made that way, if it is one.
    """
    files = user_modules()
    sources = {n: (str(p), importlib.util.decode_source(p.read_bytes())) for n, p in files.items()}
    with _registry_lock:
        added = set(files) - cloudpickle.list_registry_pickle_by_value()
        for module in added:
            cloudpickle.register_pickle_by_value(sys.modules[module])
        try:
            payload = _dumps(obj, list(files), [] if codes is None else codes, anew)
        except Exception as error:
            raise InputError(
                f"{name or name_of(obj)} can't be sent to other processes, because it uses an "
                f"object that can't be pickled ({error}). Create that object inside the function, "
                "or move both to a file of their own and give the function as file.py:name."
            ) from None
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(sys.modules[module])
    has_user_code = any(module.encode() in payload for module in files)
    return pickle.dumps((sources if has_user_code else {}, payload))


def deserialize(data: bytes) -> Any:
    """Unpickle the result of `serialize`, and make the modules that came with it importable."""
    sources, payload = pickle.loads(data)
    _importer.sources.update(sources)
    if _importer not in sys.meta_path:
        sys.meta_path.append(_importer)
    for file, text in sources.values():  # so that tracebacks show the user's lines
        if not Path(file).exists():
            linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    return _Unpickler(io.BytesIO(payload)).load()


def _dumps(obj: Any, modules: list[str], codes: list[CodeType], anew: bool) -> bytes:
    home = [module for module in modules if anew and module == getattr(obj, "__module__", None)]
    own = _globals_of(home).get(id(obj))
    try:
        return _Pickler({}, {id(obj): own} if own else {}, codes).dumps(obj)
    except Exception:  # Try each global on its own. Any other cause raises again.
        return _Pickler(_globals_of(modules), {}, codes).dumps(obj)


def _globals_of(modules: list[str]) -> dict[int, _Global]:
    return {
        id(value): (module, name, type(value).__name__)
        for module in modules
        for name, value in vars(sys.modules[module]).items()
        if not name.startswith("__")
    }


class _Pickler(cloudpickle.Pickler):
    """Pickles by value, but refers to a module's unpicklable globals by name."""

    def __init__(
        self, untried: dict[int, _Global], by_name: dict[int, _Global], codes: list[CodeType]
    ) -> None:
        self.untried, self.by_name, self.codes = untried, by_name, codes
        self.buffer = io.BytesIO()
        super().__init__(self.buffer)

    def dumps(self, obj: Any) -> bytes:
        self.dump(obj)
        return self.buffer.getvalue()

    def persistent_id(self, obj: Any) -> _Global | None:
        """Name a global if it can't be pickled, even with the globals inside it named."""
        if where := self.untried.pop(id(obj), None):
            try:
                _Pickler(self.untried, self.by_name, self.codes).dumps(obj)
            except Exception:
                self.by_name[id(obj)] = where
        return self.by_name.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file name, which tracebacks need
            self.codes.append(obj)
            return marshal.loads, (marshal.dumps(obj),)
        # Left alone, a function under functools.cache is pickled by name.
        if isinstance(obj, functools._lru_cache_wrapper) and (
            obj.__module__ in {"__main__", *cloudpickle.list_registry_pickle_by_value()}
            or obj.__module__ not in sys.modules
        ):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: _Global) -> Any:
        module, name, kind = pid
        value = getattr(importlib.import_module(module), name, None)
        if type(value).__name__ != kind:
            raise InputError(
                f"{module}.{name} can't be pickled, and importing {module} doesn't make it. "
                "Create it at the top level of that file, or inside the function that uses it."
            )
        return value


class _SourceImporter(importlib.abc.Loader):
    """Imports the modules whose source came with a pickled object."""

    def __init__(self) -> None:
        self.sources: dict[str, tuple[str, str]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self.sources)
        if name not in self.sources and not is_package:
            return None
        return ModuleSpec(name, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self.sources:  # else a folder without __init__.py
            module.__file__, text = self.sources[module.__name__]
            exec(compile(text, module.__file__, "exec"), vars(module))


_importer = _SourceImporter()


class SerializedCallable:
    """A callable that was pickled by value when this was made, and that any process can call."""

    def __init__(self, function: Any, name: str) -> None:
        self._data = serialize(function, name)
        self._function: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_data": self._data, "_function": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._function is None:
            self._function = deserialize(self._data)
        return self._function(*args, **kwargs)
