"""Decides when a run writes a checkpoint, and which one its learners go back to."""

import time
from functools import partial
from typing import Any

from learner.data.row_history import RowHistory
from learner.driver.checkpoint_io import CheckpointWriter, read
from learner.driver.learner_group import GRPOLearnerGroup
from learner.models.tensor_streams import change_precision
from learner.monitoring.logs import logger
from learner.plan.plan import Plan
from learner.records import Progress
from learner.settings.config_files import describe
from learner.settings.validation import Settings
from learner.storage import migration
from learner.storage.checkpoints import Checkpoint, PendingCheckpoint
from learner.storage.folder import Folder
from learner.storage.run_folder import RunFolder
from learner.storage.snapshot import Snapshot
from learner.storage.tensor_files import CorruptCheckpoint
from learner.worker.learner import GRPOLearner
from rewards.base.errors import InputError


class CheckpointManager:
    """Saves and loads the learners' state, with what a checkpoint records of the run."""

    precision: str  # that the engines compute in, known once they have started

    def __init__(self, plan: Plan, folder: RunFolder | None, rows: RowHistory) -> None:
        self._plan, self._folder, self._rows = plan, folder, rows
        self.writer = CheckpointWriter()
        self.latest: Snapshot | None = None  # what learners go back to; if None, the start
        self.saved_iteration = 0  # of the folder's latest checkpoint
        self.saved_at = time.monotonic()
        self.restored = False  # `latest` came from the user, and hasn't been trained on.
        self.changed_measures: list[str] = []  # keys that change what scores mean, since `latest`
        self.evaluation_due = False  # for the iteration that the learners hold
        self.untrained_rows = {part: sorted(rows) for part, rows in plan.overlap.skipped.items()}
        # Read now, since their files may be edited while the run goes on.
        self._base, self._contents, self._measures = plan.model.base, plan.contents, plan.measures

    def resume(self, folder: RunFolder) -> None:
        """Picks the folder's latest checkpoint, if it has one, for the next `load`."""
        if latest := folder.resume_point(self._plan.training.fingerprint, self._contents):
            latest.check_base(self._base)
            self.latest, self.saved_iteration = latest, latest.progress.iteration

    def is_due(self, iteration: int) -> bool:
        settings = self._plan.settings
        every, seconds = settings.checkpoint_interval, settings.checkpoint_interval_s
        late = seconds and time.monotonic() - self.saved_at >= seconds
        return bool(late or (every and (iteration % every == 0 or iteration == self._plan.warm_up)))

    def save(self, run: RunFolder, learners: GRPOLearnerGroup, progress: Progress) -> None:
        """Starts this iteration's checkpoint in the run's series, unless it is there."""
        self.writer.wait_for_save()
        if (iteration := progress.iteration) == self.saved_iteration:
            return
        self.saved_at, series = time.monotonic(), run.checkpoints

        def done(checkpoint: Checkpoint) -> None:
            self.latest, self.saved_iteration = checkpoint, iteration
            series.claim(iteration)
            if not run.unwritten:  # or its disk is full
                run.note(saved=True)

        series.refuse_strangers()
        target = self._pending(series.at(iteration), progress, learners, run.unwritten)
        prune = partial(series.prune, self._plan.settings.save_total_limit, iteration)
        self.writer.save(learners, target, done, prune)

    def save_to(
        self, folder: Folder, learners: GRPOLearnerGroup, progress: Progress, stays: bool
    ) -> None:
        """Writes a checkpoint anywhere. Learners may go back to one that `stays` where it is."""

        def done(checkpoint: Checkpoint) -> None:
            self.latest = checkpoint if stays else self.latest

        self.writer.wait_for_save()
        self.writer.save(learners, self._pending(folder, progress, learners, []), done)
        self.writer.wait_for_save()

    def _pending(
        self, folder: Folder, progress: Progress, learners: GRPOLearnerGroup, unwritten: list[Any]
    ) -> PendingCheckpoint:
        return PendingCheckpoint.begin(
            folder,
            progress,
            self._rows.as_stored(),
            settings=describe(self._plan.settings),
            dataset_fingerprint=self._plan.training.fingerprint,
            commits=self._plan.commits,
            base=self._base,
            unwritten_metrics=unwritten,
            shapes=learners.info.shapes,
            precision=self.precision,
            contents=self._contents,
            measures=self._measures,
            eos_token_ids=sorted(self._plan.model.chat.eos_ids),
            untrained_rows=self.untrained_rows,
            evaluation_due=self.evaluation_due,
        )

    def load(self, learners: GRPOLearnerGroup) -> Progress:
        """Brings learners to the latest state. Without one, they must have just started."""
        self.evaluation_due = False
        self.writer.collect_result()
        while (latest := self.latest) is not None:
            iteration = latest.progress.iteration
            logger.info(f"Going on from iteration {iteration}, in {latest.origin}.")
            latest = migration.upgrade_adapters(latest, learners.info.shapes)
            latest.check_shapes(learners.info.shapes)
            try:
                same_rows = latest.dataset_fingerprint == self._plan.training.fingerprint
                self._rows.load(latest.row_records() if same_rows else {})
                read(learners, latest, loads=True)
            except CorruptCheckpoint as error:
                if self._folder is None or self.restored or iteration != self.saved_iteration:
                    raise
                self.latest = self._folder.checkpoints.instead_of(iteration, error)
                self.saved_iteration = self.latest.progress.iteration
                continue
            if isinstance(latest, Checkpoint):
                self._convert_precision(learners, latest)
                self._load_evaluation_state(latest)
            return latest.progress
        self._rows.load({})
        return Progress()

    def _convert_precision(self, learners: GRPOLearnerGroup, checkpoint: Checkpoint) -> None:
        """Rounds master weights from another precision, in which they were another policy."""
        before, now = checkpoint.precision, self.precision
        if before is None:
            logger.warning(
                f"{checkpoint.origin} doesn't say what precision: auto meant on its machine. It is "
                f"taken to be {now}, as here. If it wasn't, stop and set precision to the other."
            )
        elif before != now:
            logger.warning(
                f"{checkpoint.origin} was trained in {before}, and this run computes in {now}. Its "
                "weights are rounded to bf16, so that the policy stays the one that was scored."
            )
            learners.call(
                GRPOLearner.apply, lambda own: change_precision(own.own_module.model, before, now)
            )

    def _load_evaluation_state(self, checkpoint: Checkpoint) -> None:
        plan, iteration = self._plan, checkpoint.progress.iteration
        stored, ours = checkpoint.measures, self._measures
        self.changed_measures = [key for key in ours if key in stored and stored[key] != ours[key]]
        if changed := ", ".join(self.changed_measures):
            logger.warning(
                f"What is measured has changed since iteration {iteration}, in {changed}. "
                "Later scores aren't compared with earlier ones."
            )
        cursors = plan.training.cursors(checkpoint.progress)
        self.untrained_rows = plan.overlap.untrained(
            plan.training.sources, cursors, checkpoint.untrained_rows
        )
        if self._folder and checkpoint.evaluation_due and not self.restored:
            stored_since = self._folder.has_evaluated(iteration)
            self.evaluation_due = plan.evaluates_after(iteration) and not stored_since

    def restore(self, snapshot: Snapshot, learners: GRPOLearnerGroup) -> None:
        """Checks the user's snapshot, and only then picks it for the next `load`."""
        self.writer.close()
        snapshot = migration.upgrade_adapters(snapshot, learners.info.shapes)
        snapshot.check_shapes(learners.info.shapes)
        if isinstance(snapshot, Checkpoint):
            settings = self._plan.settings
            # Otherwise the checkpoint has all the weights that matter.
            if self._plan.model.spec.lora or settings.has_reference or settings.freeze_vision_tower:
                snapshot.check_base(self._base)
            read(learners, snapshot, loads=False)
            snapshot.row_records()
            if snapshot.dataset_fingerprint != self._plan.training.fingerprint:
                logger.warning(f"The checkpoint {snapshot.origin} was trained on other data.")
            for key in snapshot.changed_contents(self._contents):
                logger.warning(f"The checkpoint {snapshot.origin} was trained with another {key}.")
            past_warm_up = 0 < self._plan.warm_up < snapshot.progress.iteration
            kept = Settings.model_construct(**snapshot.settings).has_reference
            if settings.has_reference and past_warm_up and not kept:
                raise InputError(
                    f"{'beta' if settings.beta else 'teacher_hint'} is set, but {snapshot.origin} "
                    "lacks the model that its warm-up ended with. Remove that key, or export the "
                    "checkpoint and start from that model_id."
                )
        self.latest, self.restored = snapshot, True
