"""What code under bubblewrap can see: Python, the system's libraries and a few packages."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from rewards.sandbox.guest.program import STDIN

PYTHON = Path(sys.executable).resolve()  # outside any virtual environment
# Not all that is installed: that may include the user's project, or a benchmark's answers.
PACKAGES = (
    *("numpy", "scipy", "sympy", "mpmath", "sortedcontainers"),
    *("pandas", "dateutil", "pytz", "six"),
)
SYSTEM_FOLDERS = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
FILES_BYTES = 64 << 20


@cache
def file_arguments(every_package_beside: str | None) -> tuple[str, ...]:
    """List bwrap's arguments for the files and variables. A package may bring all the others."""
    stdlib = Path(sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix})).resolve()
    shown = _outermost([*map(Path, SYSTEM_FOLDERS), stdlib.parent, PYTHON])
    # First, since Python itself may be installed under /tmp.
    arguments: list[str | Path] = ["--perms", "1777", "--size", str(FILES_BYTES), "--tmpfs", "/tmp"]
    arguments += "--chdir", "/tmp"
    # bwrap would make these for their owner alone.
    for folder in sorted({parent for path in shown for parent in path.parents[:-1]}):
        arguments += "--dir", folder
    for path in shown:
        is_link = path.is_symlink() and path.resolve() in shown
        arguments += ("--symlink", path.resolve(), path) if is_link else ("--ro-bind", path, path)
    for folder in _package_folders(shown):
        arguments += "--tmpfs", folder, "--remount-ro", folder

    packages = {f"/packages/{path.name}": path for path in _packages()}
    search_path = ["/packages"]
    if every_package_beside:
        folders = [*(path.parent for path in _paths(every_package_beside)), *_site_folders()]
        packages = {f"/packages/{n}": path for n, path in enumerate(dict.fromkeys(folders))}
        search_path = list(packages)
    arguments += "--dir", "/packages", "--dir", "/dev"
    for inside, path in packages.items():
        arguments += "--ro-bind", path, inside
    for device in ("/dev/null", "/dev/urandom"):
        arguments += "--dev-bind", device, device
    arguments += "--symlink", "/tmp", "/dev/shm", "--symlink", STDIN, "/dev/stdin"
    variables = {
        "HOME": "/tmp",
        "LANG": "C.UTF-8",
        "LD_LIBRARY_PATH": str(stdlib.parent),  # Without /proc, the loader can't find it itself.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",  # so that a program scores the same each time
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    arguments += (word for pair in variables.items() for word in ("--setenv", *pair))
    return tuple(map(str, arguments))


def _outermost(paths: list[Path]) -> list[Path]:
    found = [path for path in dict.fromkeys(paths) if path.exists()]
    return [path for path in found if not any(other in path.parents for other in found)]


def _package_folders(shown: list[Path]) -> list[Path]:
    """The folders of installed packages that lie in what is shown, and so must be covered."""
    found = (path for folder in shown for path in folder.glob("python*/*-packages"))
    return sorted({path.resolve() for path in found if path.is_dir()})


def _site_folders() -> list[Path]:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return [Path(folder) for folder in folders if folder in sys.path and Path(folder).is_dir()]


def _paths(name: str) -> Iterator[Path]:
    if (spec := find_spec(name)) and spec.origin:
        yield Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def _packages() -> Iterator[Path]:
    for path in (path for name in PACKAGES for path in _paths(name)):
        yield from (one for one in (path, path.with_name(f"{path.name}.libs")) if one.exists())
