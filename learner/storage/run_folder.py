"""`output_dir`: a run's config, metrics, rollouts, checkpoints and model."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from learner.settings import config_files
from learner.settings.validation import Settings
from learner.storage.checkpoints import SHARED, Checkpoint, Series
from learner.storage.folder import Folder
from learner.storage.run_files import (
    ADAPTER,
    BEST,
    CHECKPOINTS,
    CONFIG,
    METRICS,
    MODEL,
    RECORD,
    ROLLOUTS,
    STAMP,
    is_run,
    json_line,
    parse_line,
    read_metrics,
    read_stamp,
)
from rewards.errors import InputError, blaming

CHECKPOINTS_LOCK = ".checkpoints.lock"


def _lock(folder: Path, name: str, key: str) -> Any:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / name, timeout=0, thread_local=False).acquire()
    except Timeout:
        raise InputError(
            f"{key}: another run is writing to {folder}. Stop it, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(f"{key}: can't write to {folder}: {error.strerror}.") from None


def checkpoint_folder(path: Path, address: str | None, trial: str | None) -> Folder:
    if address is None:
        return Folder.at(path / CHECKPOINTS)
    with blaming("checkpoint_dir"):
        return Folder.at(address) / trial if trial else Folder.at(address)


def read_record(path: Path) -> dict[str, Any]:
    """Format 1 has none."""
    file = path / RECORD
    return parse_line(file.read_bytes(), "commits", dict, str(file)) if file.exists() else {}


def stored_commits(path: Path, address: str | None, trial: str | None) -> dict[str, str]:
    """Those that the run began with, if it has. On a new machine only its checkpoints know."""
    if record := read_record(path):
        return dict(record["commits"])
    with _reaching(folder := checkpoint_folder(path, address, trial)):
        latest = Series(folder, None).latest() if address else None
    return latest.commits if latest else {}


@contextmanager
def _reaching(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"checkpoint_dir: can't write to {folder}. Check its name and your access: {error}"
        ) from None


class RunFolder:
    """Locked until `locks` closes. A Tune `trial` has its name."""

    def __init__(self, path: Path, trial: str | None, settings: Settings, locks: ExitStack) -> None:
        self.path, self._settings, address = path, settings, settings.checkpoint_dir
        self._elsewhere = address is not None
        locks.enter_context(_lock(path, ".lock", "output_dir"))
        folder = checkpoint_folder(path, address, trial)
        if address and folder.system.type_name == "local":
            locks.enter_context(_lock(Path(folder.path), CHECKPOINTS_LOCK, "checkpoint_dir"))
            locks.callback(folder.delete, CHECKPOINTS_LOCK)
        elif address:
            with _reaching(folder), folder.probe():
                pass
        if (
            settings.metric_for_best_model
            and (path / BEST).exists()
            and not read_stamp(path / BEST)
        ):
            raise InputError(f"output_dir: no run wrote {path / BEST}. Move it out of the way.")
        self.checkpoints = Series(folder, settings.output_dir)
        self._record = {"saved": False} | read_record(path) | {"trial": trial}
        self.unwritten: list[dict[str, Any]] = []  # lines of metrics that the disk had no room for

    def resume_point(self, dataset_fingerprint: str) -> Checkpoint | None:
        """The checkpoint to go on from. Refuses a folder that holds anything but this run."""
        latest = self.checkpoints.latest()
        owner = latest and self._elsewhere and latest.settings["output_dir"]
        # If its folder is gone, the run was moved here, or lived on a machine that is gone too.
        if owner and is_run(Path(owner)) and not self.path.samefile(owner):
            raise InputError(SHARED.format(self.checkpoints.folder, owner))
        names = CONFIG, METRICS, ROLLOUTS, MODEL, ADAPTER
        found = [name for name in names if (self.path / name).exists()]
        if latest is None and not found:
            return None
        if latest is None and self._record["saved"]:
            raise InputError(
                f"output_dir: the run in {self.path} has saved, but {self.checkpoints.folder} "
                "holds no checkpoint. Bring it back, or choose another output_dir to start again."
            )
        if latest is None and (MODEL in found or ADAPTER in found or not is_run(self.path)):
            raise InputError(
                f"output_dir: {self.path} holds {', '.join(found)}, but no checkpoint to go on "
                "from. Choose another folder, so that nothing is overwritten."
            )
        stored = latest.settings if latest else config_files.read_file(self.path / CONFIG)
        changes = config_files.changed(stored, self._settings)
        if latest and latest.dataset_fingerprint != dataset_fingerprint:
            changes.append("dataset (its rows)")
        if changes:
            raise InputError(
                f"output_dir: {self.path} holds another run, which differs in "
                f"{', '.join(changes)}. Choose another folder, or put those keys back to resume."
            )
        return latest

    def begin(self, commits: dict[str, str], unwritten: list[dict[str, Any]]) -> None:
        """`unwritten` are those that the run's checkpoint has kept."""
        text = config_files.to_yaml(config_files.describe(self._settings))
        Folder.at(self.path).write(CONFIG, text.encode())
        self.note(commits=commits)
        if unwritten:
            lines = {m["training_iteration"]: m for m in [*unwritten, *read_metrics(self.path)]}
            self._write_metrics(lines[iteration] for iteration in sorted(lines))

    def note(self, **facts: Any) -> None:
        if (record := self._record | facts) != self._record:
            versioned = {"format_version": config_files.FORMAT_VERSION}
            Folder.at(self.path).write(RECORD, json_line(record | versioned))
            self._record = record

    def _write_metrics(self, lines: Iterable[Mapping[str, Any]]) -> None:
        Folder.at(self.path).write(METRICS, b"".join(map(json_line, lines)))

    def set_start(self, metrics: Mapping[str, Any]) -> None:
        """The line of iteration 0. A run that starts again may have one."""
        later = (line for line in read_metrics(self.path) if line["training_iteration"])
        self._write_metrics([{"training_iteration": 0, **metrics}, *later])

    def modelled(self) -> int:
        """The iteration that model/ is of, or 0."""
        return int(read_stamp(self.path / MODEL).get("iteration", 0))

    def rewind(self, iteration: int) -> None:
        """Forgets later iterations, which are about to be run again."""
        self.unwritten = [m for m in self.unwritten if m["training_iteration"] <= iteration]
        if (self.path / METRICS).exists():
            lines = read_metrics(self.path)
            self._write_metrics(m for m in lines if m["training_iteration"] <= iteration)
        if self.modelled() > iteration:  # or it would pass for that iteration's new model
            (self.path / MODEL / STAMP).unlink()
        for file in (self.path / ROLLOUTS).glob("*.jsonl"):
            match = re.fullmatch(r"(\d{6,})(-evaluation)?", file.stem)
            if match and int(match[1]) > iteration:
                file.unlink()

    def add_metrics(self, *lines: dict[str, Any]) -> None:
        """Whole or not at all. What fails now comes before the next."""
        self.unwritten += lines
        path = self.path / METRICS
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(b"".join(map(json_line, self.unwritten)))
                file.flush()
                os.fsync(file.fileno())  # before a checkpoint says that this iteration happened
        except OSError:
            with suppress(FileNotFoundError):
                os.truncate(path, size)
            raise
        self.unwritten = []
