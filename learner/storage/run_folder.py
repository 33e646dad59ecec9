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
from learner.storage.checkpoints import SHARED, Checkpoint, CheckpointSeries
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
    if address is None:
        return Folder.at(path / CHECKPOINTS)
    with error_context("checkpoint_dir"):
        return Folder.at(address) / trial if trial else Folder.at(address)


def earlier_start(
    path: Path, address: str | None, trial: str | None
) -> tuple[dict[str, str], dict[str, Any]]:
    """The Hub's commits that a run began with, and the keys of its last checkpoint, if any."""
    with _reaching(folder := checkpoint_folder(path, address, trial)):
        latest = CheckpointSeries(folder, None).latest() if address or path.is_dir() else None
    # On a new machine only its checkpoints know the commits.
    commits = read_record(path).get("commits", latest.commits if latest else {})
    return dict(commits), latest.settings if latest else {}


@contextmanager
def _reaching(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"checkpoint_dir: can't write to {folder}. Check its name and your access: {error}"
        ) from None


def write_config(path: Path, settings: Settings) -> None:
    Folder.at(path).write(CONFIG, config_files.to_yaml(config_files.describe(settings)).encode())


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
        self.unwritten: list[dict[str, Any]] = []  # lines of metrics that the disk had no room for

    def resume_point(
        self, dataset_fingerprint: str, contents: Mapping[str, Any]
    ) -> Checkpoint | None:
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
        """`unwritten` are those that the run's checkpoint has kept."""
        if not (self.path / CONFIG).exists():
            write_config(self.path, self._settings)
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

    def amend_metrics(self, iteration: int, metrics: Mapping[str, Any]) -> None:
        """Adds to an iteration's line, which may not exist yet."""
        lines = {line["training_iteration"]: line for line in read_metrics(self.path)}
        lines[iteration] = lines.get(iteration, {"training_iteration": iteration}) | dict(metrics)
        self._write_metrics(lines[number] for number in sorted(lines))

    def has_evaluated(self, iteration: int) -> bool:
        lines = (m for m in read_metrics(self.path) if m["training_iteration"] == iteration)
        return any(key.startswith("evaluation/") for line in lines for key in line)

    def modelled(self) -> int:
        """The iteration that model/ is of, or 0."""
        return int(read_stamp(self.path / MODEL).get("iteration", 0))

    def train_from(self, iteration: int, remeasured: list[str]) -> None:
        """Stores the keys in force, and deletes what later iterations wrote, as they run again.

        `remeasured` are the keys by which later scores differ in meaning from earlier ones.
        """
        write_config(self.path, self._settings)
        earlier = [c for c in self._record.get("changes", []) if c["iteration"] < iteration]
        self.note(
            changes=earlier + [{"iteration": iteration, "keys": remeasured}] * bool(remeasured)
        )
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
