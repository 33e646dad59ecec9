"""Writes a run's metrics to metrics.jsonl and to its trackers."""

from typing import Any

from learner.monitoring.trackers import Trackers
from learner.settings.config_files import describe
from learner.settings.validation import Settings
from learner.storage.run_files import read_metrics
from learner.storage.run_folder import RunFolder


class MetricsWriter:
    def __init__(self, folder: RunFolder, name: str, settings: Settings, resumed_at: int) -> None:
        path, self._folder = folder.path, folder
        earlier = (m for m in read_metrics(path) if m["training_iteration"] <= resumed_at)
        self._trackers = Trackers(settings.report_to, path, name, describe(settings), earlier)

    def add_iteration(self, iteration: int, metrics: dict[str, Any]) -> None:
        self._trackers.log(iteration, metrics)
        self._folder.add_metrics({"training_iteration": iteration, **metrics})

    def add_evaluation(self, iteration: int, metrics: dict[str, float]) -> None:
        """Adds an evaluation to an iteration's line, which may not exist yet."""
        line = {f"evaluation/{key}": value for key, value in metrics.items()}
        self._trackers.log(iteration, line)
        self._folder.amend_metrics(iteration, line)

    def close(self) -> None:
        self._trackers.close()
