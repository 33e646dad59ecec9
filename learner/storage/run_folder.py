"""Locks, checks and writes a run's `output_dir`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from learner.settings import config_files
from learner.settings.validation import Settings
from learner.storage.checkpoints import SHARED_FOLDER, Checkpoint, CheckpointSeries
from learner.storage.configs import read_config
from learner.storage.folder import Folder
from learner.storage.model_folder import finish_replacing
from learner.storage.run_files import (
    ADAPTER,
    BEST,
    CHECKPOINTS,
    CONFIG,
    METRICS,
    MODEL,
    RECORD,
    ROLLOUTS,
    ROWS,
    STAMP,
    is_run,
    json_line,
    read_metrics,
    read_record,
    read_stamp,
)
from rewards.base.errors import InputError, error_context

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
    """Returns where a run's checkpoints go, given its `output_dir` and `checkpoint_dir`."""
    if address is None:
        return Folder.at(path / CHECKPOINTS)
    with error_context("checkpoint_dir"):
        return Folder.at(address) / trial if trial else Folder.at(address)


def earlier_start(
    path: Path, address: str | None, trial: str | None
) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns the Hub commits that a run began with, and its last checkpoint's keys, if any."""
    with _explaining_errors(folder := checkpoint_folder(path, address, trial)):
        latest = CheckpointSeries(folder, None).latest() if address or path.is_dir() else None
    # On a new machine only its checkpoints know the commits.
    commits = read_record(path).get("commits", latest.commits if latest else {})
    return dict(commits), latest.settings if latest else {}


@contextmanager
def _explaining_errors(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"checkpoint_dir: can't write to {folder}. Check its name and your access: {error}"
        ) from None


def write_config(path: Path, settings: Settings) -> None:
    Folder.at(path).write(CONFIG, config_files.to_yaml(config_files.describe(settings)).encode())


class RunFolder:
    """A run's `output_dir`, locked until `locks` closes. `trial` is a Tune trial's name."""

    def __init__(self, path: Path, trial: str | None, settings: Settings, locks: ExitStack) -> None:
        self.path, self._settings, address = path, settings, settings.checkpoint_dir
        locks.enter_context(_lock(path, ".lock", "output_dir"))
        folder = checkpoint_folder(path, address, trial)
        if address and folder.system.type_name == "local":
            locks.enter_context(_lock(Path(folder.path), CHECKPOINTS_LOCK, "checkpoint_dir"))
            locks.callback(folder.delete, CHECKPOINTS_LOCK)
        elif address:
            with _explaining_errors(folder), folder.probe():
                pass
        for name in (MODEL, ADAPTER, BEST):
            finish_replacing(path / name)
        if (
            settings.metric_for_best_model
            and (path / BEST).exists()
            and not read_stamp(path / BEST)
        ):
            raise InputError(f"output_dir: no run wrote {path / BEST}. Move it out of the way.")
        self.checkpoints = CheckpointSeries(folder, settings.output_dir)
        self._record: dict[str, Any] = {"saved": False} | read_record(path) | {"trial": trial}
        self.unwritten: list[dict[str, Any]] = []  # lines of metrics that a full disk refused

    def resume_point(
        self, dataset_fingerprint: str, contents: Mapping[str, Any]
    ) -> Checkpoint | None:
        """Returns the checkpoint to resume from, if any. Refuses a folder of another run."""
        latest = self.checkpoints.latest()
        owner = latest and self._settings.checkpoint_dir and latest.settings["output_dir"]
        # If its folder is gone, the run was moved here, or lived on a machine that is gone too.
        if owner and is_run(Path(owner)) and not self.path.samefile(owner):
            raise InputError(SHARED_FOLDER.format(self.checkpoints.folder, owner))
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
        stored = latest.settings if latest else read_config(self.path / CONFIG)
        changes = config_files.resume_conflicts(stored, self._settings)
        if latest:
            # A template is the same by its text, whichever file holds it.
            same = [key for key in latest.contents if key.endswith("chat_template")]
            edited = {key: f"{key} (its content)" for key in latest.changed_contents(contents)}
            changes = edited | {key: text for key, text in changes.items() if key not in same}
        if latest and latest.dataset_fingerprint != dataset_fingerprint:
            changes["dataset"] = "dataset (its rows)"
        if changes:
            raise InputError(
                f"output_dir: {self.path} holds another run, which differs in "
                f"{', '.join(changes.values())}. Choose another folder, or put those back to "
                "resume."
            )
        return latest

    def begin(self, commits: dict[str, str], unwritten: list[dict[str, Any]]) -> None:
        """Writes the config and commits, and the lines of metrics that only a checkpoint has."""
        if not (self.path / CONFIG).exists():
            write_config(self.path, self._settings)
        self.note(commits=commits)
        if unwritten:
            lines = {m["training_iteration"]: m for m in [*unwritten, *read_metrics(self.path)]}
            self._write_metrics(lines[iteration] for iteration in sorted(lines))

    def note(self, **facts: Any) -> None:
        """Updates fields of cohort-run.json."""
        if (record := self._record | facts) != self._record:
            versioned = {"format_version": config_files.FORMAT_VERSION}
            Folder.at(self.path).write(RECORD, json_line(record | versioned))
            self._record = record

    def write_rows(self, lists: Mapping[str, Any]) -> None:
        Folder.at(self.path).write(ROWS, json_line(lists))

    def _write_metrics(self, lines: Iterable[Mapping[str, Any]]) -> None:
        Folder.at(self.path).write(METRICS, b"".join(map(json_line, lines)))

    def amend_metrics(self, iteration: int, metrics: Mapping[str, Any]) -> None:
        """Adds to an iteration's line, which may not exist yet."""
        lines = {line["training_iteration"]: line for line in read_metrics(self.path)}
        lines[iteration] = lines.get(iteration, {"training_iteration": iteration}) | dict(metrics)
        self._write_metrics(lines[number] for number in sorted(lines))

    def has_evaluated(self, iteration: int) -> bool:
        lines = (m for m in read_metrics(self.path) if m["training_iteration"] == iteration)
        return any(key.startswith("evaluation/") for line in lines for key in line)

    def modelled(self) -> int:
        """Returns the iteration of the model in model/, or 0."""
        return int(read_stamp(self.path / MODEL).get("iteration", 0))

    def train_from(self, iteration: int, changed_measures: list[str]) -> None:
        """Stores the keys in force, and deletes what later iterations wrote, as they run again.

        `changed_measures` are the keys by which later scores differ in meaning from earlier ones.
        """
        write_config(self.path, self._settings)
        earlier = [c for c in self._record.get("changes", []) if c["iteration"] < iteration]
        latest = [{"iteration": iteration, "keys": changed_measures}] if changed_measures else []
        self.note(changes=earlier + latest)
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
        """Appends lines, all or none. Those that fail are tried again with the next."""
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
