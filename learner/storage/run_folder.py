"""`output_dir`: a run's config, metrics, rollouts, checkpoints and model."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from learner.settings import config_files
from learner.settings.validation import Settings
from learner.storage.checkpoints import SHARED, Checkpoint, Series
from learner.storage.folder import Folder
from learner.storage.run_files import (
    ADAPTER,
    CHECKPOINTS,
    CONFIG,
    METRICS,
    MODEL,
    ROLLOUTS,
    is_run,
    json_line,
    read_metrics,
)
from rewards.errors import InputError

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


class RunFolder:
    """Locked until `locks` closes."""

    def __init__(
        self, path: Path, address: str | None, settings: Settings, locks: ExitStack
    ) -> None:
        self.path, self._settings, self._elsewhere = path, settings, address is not None
        locks.enter_context(_lock(path, ".lock", "output_dir"))
        folder = Folder.at(address or path / CHECKPOINTS)
        if address and folder.system.type_name == "local":
            locks.enter_context(_lock(Path(folder.path), CHECKPOINTS_LOCK, "checkpoint_dir"))
            locks.callback(folder.delete, CHECKPOINTS_LOCK)
        self.checkpoints = Series(folder, settings.output_dir)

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

    def write_config(self) -> None:
        text = config_files.to_yaml(config_files.describe(self._settings))
        Folder.at(self.path).write(CONFIG, text.encode())

    def rewind(self, iteration: int) -> None:
        """Forgets later iterations, which are about to be run again."""
        if (self.path / METRICS).exists():
            kept = (m for m in read_metrics(self.path) if m["training_iteration"] <= iteration)
            Folder.at(self.path).write(METRICS, b"".join(map(json_line, kept)))
        for file in (self.path / ROLLOUTS).glob("*.jsonl"):
            match = re.fullmatch(r"(\d{6,})(-evaluation)?", file.stem)
            if match and int(match[1]) > iteration:
                file.unlink()

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(json_line(metrics))
            file.flush()
            os.fsync(file.fileno())  # before a checkpoint says that this iteration happened
