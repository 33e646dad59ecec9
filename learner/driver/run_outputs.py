"""Opens a run's folder, and calls the writers of its checkpoints, metrics, rollouts and models."""

import math
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from learner.data.row_history import RowHistory
from learner.driver import rollout_entries
from learner.driver.checkpoint_manager import CheckpointManager
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.metrics_writer import MetricsWriter
from learner.driver.model_saver import ModelSaver
from learner.driver.rollout_writer import RolloutWriter
from learner.driver.row_lists import row_lists
from learner.monitoring.logs import logger
from learner.plan.plan import AUTO_RATES, Plan
from learner.records import Progress, SampledGroup, TrainBatch
from learner.settings.validation import Settings
from learner.storage.checkpoints import Checkpoint
from learner.storage.run_files import ROLLOUTS
from learner.storage.run_folder import RunFolder, earlier_start
from learner.storage.snapshot import Snapshot
from rewards.base.errors import InputError

Trial = tuple[Path, str]  # a Tune trial's folder and name
LIST_ROWS_EVERY_S = 60


def resumed_settings(settings: Settings, trial: Trial | None) -> tuple[Settings, dict[str, str]]:
    """Returns the keys, with a resumed run's rates in place of `auto`, and its models' commits."""
    path, name = trial or (settings.output_dir, None)
    commits, stored = earlier_start(Path(path), settings.checkpoint_dir, name) if path else ({}, {})
    kept = (key for key in AUTO_RATES if key in stored and getattr(settings, key) == "auto")
    return settings.model_copy(update={k: stored[k] for k in kept if settings.uses(k)}), commits


def _open_folder(settings: Settings, trial: Trial | None, locks: ExitStack) -> RunFolder | None:
    if trial is not None:
        return RunFolder(*trial, settings, locks)
    if settings.output_dir is not None:
        return RunFolder(Path(settings.output_dir), None, settings, locks)
    if settings.checkpoint_dir or settings.report_to:
        raise InputError("checkpoint_dir and report_to need output_dir. Set that too.")
    if settings.metric_for_best_model:
        raise InputError("metric_for_best_model needs output_dir, for best/. Set that too.")
    for key in ("checkpoint_interval", "checkpoint_interval_s", "save_total_limit"):
        if getattr(settings, key) not in (0, None, getattr(Settings(), key)):
            logger.warning(f"{key} has no effect, since output_dir isn't set.")
    return None


class RunOutputs:
    """Tells each writer when to write. Without an `output_dir`, none does unless it is asked to.

    A Tune `trial` leaves resuming and the last checkpoint to Tune.
    """

    def __init__(self, plan: Plan, trial: Trial | None, resources: ExitStack) -> None:
        self._plan, self._trial, self._resources = plan, trial, resources
        self._folder = _open_folder(plan.settings, trial, resources)
        self.row_history = RowHistory(plan.training.sizes, plan.settings.num_generations)
        self.checkpoints = CheckpointManager(plan, self._folder, self.row_history)
        self._rows_listed_at = -math.inf
        self._model_iteration = 0  # of model/
        self._trained = False  # since the learners last loaded a state
        self._would_overwrite = False  # The restored state is no later than the folder's.
        if self._folder and not trial:
            self.checkpoints.resume(self._folder)
            self._model_iteration = self._folder.modelled()

    def use_precision(self, precision: str) -> None:
        """Takes what the policy is scored in, once the actors have started."""
        self.checkpoints.precision, self.models = precision, ModelSaver(self._plan, precision)

    def begin(self) -> None:
        """Stores the config and opens the writers. A start that fails earlier leaves no config."""
        self.checkpoints.saved_at = time.monotonic()
        if folder := self._folder:
            latest, resumed_at = self.checkpoints.latest, self.checkpoints.saved_iteration
            unwritten = latest.unwritten_metrics if isinstance(latest, Checkpoint) else []
            folder.begin(self._plan.commits, unwritten)
            name = self._trial[1] if self._trial else folder.path.name
            self._metrics = MetricsWriter(folder, name, self._plan.settings, resumed_at)
            self._resources.callback(self._metrics.close)
            self._rollouts = RolloutWriter(folder.path / ROLLOUTS)
            self._resources.callback(self._rollouts.close)

    def load(self, learners: GRPOLearnerGroup) -> Progress:
        self._trained = False
        return self.checkpoints.load(learners)

    def restore(self, snapshot: Snapshot, learners: GRPOLearnerGroup) -> None:
        self.checkpoints.restore(snapshot, learners)
        held = max(self.checkpoints.saved_iteration, self._model_iteration)
        self._would_overwrite = held > 0 and held >= snapshot.progress.iteration

    @property
    def _writable(self) -> RunFolder | None:
        """The folder, unless the weights are restored ones that would replace the run's own."""
        return None if self.checkpoints.restored and self._would_overwrite else self._folder

    def refuse_overwriting(self, iteration: int) -> None:
        """Refuses to train on from a state older than the folder's. Tune's schedulers may."""
        saved = self.checkpoints.saved_iteration
        if self.checkpoints.restored and not self._trial and iteration < saved:
            raise InputError(
                f"output_dir holds iteration {saved}, which training on from "
                f"{iteration} would overwrite. Restore that one, or choose another output_dir."
            )

    def before_update(self, batch: TrainBatch) -> None:
        """Starts to write the batch's rollouts, which goes on during the update."""
        if self._folder and batch.groups:
            self._rollouts.begin(rollout_entries.of_batch(self._plan, batch))

    def after_update(self, iteration: int) -> None:
        """After the first update from a loaded state, deletes later metrics and rollouts."""
        checkpoints, first, self._trained = self.checkpoints, not self._trained, True
        checkpoints.restored = False
        checkpoints.evaluation_due = self._plan.evaluates_after(iteration)
        if self._folder and first:
            self._model_iteration = 0
            if checkpoints.saved_iteration >= iteration:
                checkpoints.saved_iteration = 0
            self._folder.train_from(iteration - 1, checkpoints.changed_measures)

    def add_iteration(self, iteration: int, metrics: dict[str, Any]) -> None:
        if self._folder:
            try:
                self._metrics.add_iteration(iteration, metrics)
            finally:
                if iteration > self._plan.warm_up:
                    self._rollouts.finish(f"{iteration:06}.jsonl")

    def add_evaluation(
        self,
        learners: GRPOLearnerGroup,
        iteration: int,
        sets: dict[str, list[SampledGroup]],
        metrics: dict[str, float],
    ) -> None:
        """Stores an evaluation's rollouts, and the model if it is the best so far."""
        if (folder := self._writable) is None:
            return
        name = f"{iteration:06}-evaluation.jsonl"
        is_new = self._trained or self.checkpoints.latest is None or self.checkpoints.evaluation_due
        if is_new or not (folder.path / ROLLOUTS / name).exists():
            self._rollouts.write(name, rollout_entries.of_evaluation(self._plan, sets))
        self.models.save_if_best(folder.path, learners, iteration, metrics)

    def amend_iteration(self, iteration: int, evaluated: dict[str, float]) -> None:
        """Stores the metrics of an evaluation outside an iteration: the first, or a late one."""
        if self._writable:
            self._metrics.add_evaluation(iteration, evaluated)
        self.checkpoints.evaluation_due = False

    def after_iteration(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        self.checkpoints.writer.wait_for_save(wait=False)
        if self.checkpoints.is_due(progress.iteration) and (folder := self._writable):
            self.checkpoints.save(folder, learners, progress)
        if progress.iteration == self._plan.iterations:
            self.finish(learners, progress)
        elif time.monotonic() > self._rows_listed_at + LIST_ROWS_EVERY_S:
            self._list_rows(progress)

    def _list_rows(self, progress: Progress) -> None:
        if self._trained and self._folder:
            lists = row_lists(self._plan.training, self.row_history)
            self._folder.write_rows({"iteration": progress.iteration} | lists)
            self._rows_listed_at = time.monotonic()

    def save_now(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        """Returns once the folder has a checkpoint of this iteration."""
        if folder := self._writable:
            self.checkpoints.save(folder, learners, progress)
        self.checkpoints.writer.wait_for_save()

    def finish(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        """Writes the last checkpoint and model/."""
        if not self._trial:
            self.save_now(learners, progress)
        self.checkpoints.writer.wait_for_save()
        iteration, saved = progress.iteration, self._model_iteration
        if self._folder and not self._writable:
            logger.info(f"output_dir keeps its own state, and not restored iteration {iteration}.")
        # A later model outlives its checkpoint, unless the run now ends here.
        outdated = iteration > saved or (iteration == self._plan.iterations and iteration != saved)
        if outdated and (folder := self._writable):
            self.models.save_last(folder.path, learners, iteration)
            self._model_iteration = iteration
        self._list_rows(progress)

    def warn_unsaved(self, iteration: int) -> None:
        """Says what the folder lacks, when a run stops with its weights lost."""
        self.checkpoints.writer.close()  # A save in the background may have finished since.
        if self._folder and iteration > self._model_iteration:
            logger.warning(
                f"The weights of iteration {iteration} were lost with the learners, so nothing is "
                f"saved now. The run resumes from iteration {self.checkpoints.saved_iteration}."
            )
