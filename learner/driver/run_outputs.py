"""What a run stores and when, and where it goes on from."""

import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from learner.driver import rollout_entries
from learner.driver.checkpoint_io import CheckpointWriter, read
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.model_saver import ModelSaver
from learner.driver.rollout_writer import RolloutWriter
from learner.models.tensor_streams import change_precision
from learner.monitoring.logs import logger
from learner.monitoring.trackers import Trackers
from learner.plan.plan import Plan
from learner.records import Progress, SampledGroup, Snapshot, TrainBatch
from learner.settings.config_files import describe
from learner.settings.validation import Settings
from learner.storage.checkpoints import Checkpoint, PendingCheckpoint
from learner.storage.folder import Folder
from learner.storage.run_files import ROLLOUTS, read_metrics
from learner.storage.run_folder import RunFolder, earlier_start
from learner.storage.tensor_files import CorruptCheckpoint
from learner.worker.learner import GRPOLearner
from rewards.base.errors import InputError

Trial = tuple[Path, str]  # a Tune trial's folder and name


def as_begun(settings: Settings, trial: Trial | None) -> tuple[Settings, dict[str, str]]:
    """The keys, with a resumed run's own `lr` in place of `auto`, and its models' commits."""
    path, name = trial or (settings.output_dir, None)
    commits, stored = earlier_start(Path(path), settings.checkpoint_dir, name) if path else ({}, {})
    if stored and settings.lr == "auto":
        settings = settings.model_copy(update={"lr": stored["lr"]})
    return settings, commits


class RunOutputs:
    """Without an `output_dir` it writes only when asked to.

    A Tune `trial` leaves resuming and the last checkpoint to Tune.
    """

    def __init__(self, plan: Plan, trial: Trial | None, resources: ExitStack) -> None:
        self._plan, self._trial, self._resources = plan, trial, resources
        settings = plan.settings
        self.checkpointer = CheckpointWriter()
        self._last: Snapshot | None = None  # what learners go back to; if None, the start
        self._folder: RunFolder | None = None
        self._checkpointed = self._modelled = 0  # the iterations that the folder has them for
        self._trained = False  # since the learners last loaded a state
        self._restored = False  # by the user, and not trained since
        self._displaces = False  # Storing that state would replace what the folder holds.
        self._remeasured: list[str] = []  # keys that change what scores mean, since that state
        self.evaluation_due = False  # for the iteration that the learners hold
        self.untrained_rows = {part: sorted(rows) for part, rows in plan.overlap.skipped.items()}
        # Read now, since their files may be edited while the run goes on.
        self._base, self._contents, self._measures = plan.model.base, plan.contents, plan.measures
        if trial is not None:
            self._folder = RunFolder(*trial, settings, resources)
        elif settings.output_dir is not None:
            self._folder = RunFolder(Path(settings.output_dir), None, settings, resources)
            if last := self._folder.resume_point(plan.training.fingerprint, self._contents):
                last.check_base(self._base)
                self._last, self._checkpointed = last, last.progress.iteration
            self._modelled = self._folder.modelled()
        elif settings.checkpoint_dir or settings.report_to:
            raise InputError("checkpoint_dir and report_to need output_dir. Set that too.")
        elif settings.metric_for_best_model:
            raise InputError("metric_for_best_model needs output_dir, for best/. Set that too.")
        else:
            for key in ("checkpoint_interval", "checkpoint_interval_s", "save_total_limit"):
                if getattr(settings, key) not in (0, None, getattr(Settings(), key)):
                    logger.warning(f"{key} has no effect, since output_dir isn't set.")

    def use_precision(self, precision: str) -> None:
        """Takes what the engines compute in, once they have started."""
        self.precision, self.models = precision, ModelSaver(self._plan, precision)

    def begin(self) -> None:
        """Once the run has started: a start that failed leaves no config to be held to."""
        self._checkpointed_at = time.monotonic()
        if self._folder:
            settings, path, last = self._plan.settings, self._folder.path, self._last
            unwritten = last.unwritten_metrics if isinstance(last, Checkpoint) else []
            self._folder.begin(self._plan.commits, unwritten)
            name, done = self._trial[1] if self._trial else path.name, self._checkpointed
            earlier = (m for m in read_metrics(path) if m["training_iteration"] <= done)
            self._trackers = Trackers(settings.report_to, path, name, describe(settings), earlier)
            self._resources.callback(self._trackers.close)
            self._rollouts = self._resources.enter_context(closing(RolloutWriter(path / ROLLOUTS)))

    def refuse_overwriting(self, iteration: int) -> None:
        """Before training goes on from an iteration. Tune's schedulers may go back to any."""
        if self._restored and not self._trial and iteration < self._checkpointed:
            raise InputError(
                f"output_dir holds iteration {self._checkpointed}, which training on from "
                f"{iteration} would overwrite. Restore that one, or choose another output_dir."
            )

    def updated(self, iteration: int) -> None:
        """After the first update from a loaded state, deletes the records of later iterations."""
        first, self._trained, self._restored = not self._trained, True, False
        self.evaluation_due = self._plan.evaluates_after(iteration)
        if self._folder and first:
            self._modelled = 0
            self._checkpointed = self._checkpointed if self._checkpointed < iteration else 0
            self._folder.train_from(iteration - 1, self._remeasured)

    def begin_iteration(self, batch: TrainBatch) -> None:
        """Its rollouts are written during its update."""
        if self._folder:
            self._rollouts.begin(rollout_entries.of_batch(self._plan, batch))

    def add_iteration(self, iteration: int, metrics: dict[str, Any]) -> None:
        if self._folder:
            self._trackers.log(iteration, metrics)
            try:
                self._folder.add_metrics({"training_iteration": iteration, **metrics})
            finally:
                self._rollouts.finish(f"{iteration:06}.jsonl")

    @property
    def _own_folder(self) -> RunFolder | None:
        """The folder, unless the weights are restored ones that would displace the run's own."""
        return None if self._restored and self._displaces else self._folder

    def add_evaluation(
        self,
        learners: GRPOLearnerGroup,
        iteration: int,
        sets: dict[str, list[SampledGroup]],
        metrics: dict[str, float],
    ) -> None:
        if (folder := self._own_folder) is None:
            return
        name = f"{iteration:06}-evaluation.jsonl"
        is_new = self._trained or self._last is None or self.evaluation_due
        if is_new or not (folder.path / ROLLOUTS / name).exists():
            self._rollouts.write(name, rollout_entries.of_evaluation(self._plan, sets))
        self.models.save_if_best(folder.path, learners, iteration, metrics)

    def amend_iteration(self, iteration: int, evaluated: dict[str, float]) -> None:
        """Stores an evaluation that wasn't part of an iteration: the first, or a late one."""
        if folder := self._own_folder:
            line = {f"evaluation/{key}": value for key, value in evaluated.items()}
            self._trackers.log(iteration, line)
            folder.amend_metrics(iteration, line)
        self.evaluation_due = False

    def after_iteration(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        settings = self._plan.settings
        every, seconds = settings.checkpoint_interval, settings.checkpoint_interval_s
        self.checkpointer.wait_for_save(wait=False)
        late = seconds and time.monotonic() - self._checkpointed_at >= seconds
        if late or (every and progress.iteration % every == 0):
            self._checkpoint(learners, progress)
        if progress.iteration == self._plan.recipe.iterations:
            self.finish(learners, progress)

    def save_now(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        """Returns once the folder has a checkpoint of this iteration."""
        self._checkpoint(learners, progress)
        self.checkpointer.wait_for_save()

    def finish(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        if not self._trial:
            self._checkpoint(learners, progress)
        self.checkpointer.wait_for_save()
        iteration = progress.iteration
        # A later model outlives its checkpoint, unless the run now ends here.
        ends = iteration == self._plan.recipe.iterations
        outdated = iteration > self._modelled or (ends and iteration != self._modelled)
        if outdated and (folder := self._own_folder):
            self.models.save_last(folder.path, learners, iteration)
            self._modelled = iteration

    def _checkpoint(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        self.checkpointer.wait_for_save()
        if (folder := self._own_folder) is None or progress.iteration == self._checkpointed:
            return
        self._checkpointed_at = time.monotonic()

        def done(checkpoint: Checkpoint) -> None:
            self._last, self._checkpointed = checkpoint, progress.iteration
            series.claim(progress.iteration)
            if not folder.unwritten:  # or its disk is full
                folder.note(saved=True)

        series, limit = folder.checkpoints, self._plan.settings.save_total_limit
        series.refuse_strangers()
        target = self._pending_checkpoint(
            series.at(progress.iteration), progress, learners, folder.unwritten
        )
        prune = partial(series.prune, limit, progress.iteration)
        self.checkpointer.save(learners, target, done, prune)

    def save(
        self, folder: Folder, learners: GRPOLearnerGroup, progress: Progress, stays: bool
    ) -> None:
        """Learners may go back to one that `stays` where it is."""

        def done(checkpoint: Checkpoint) -> None:
            self._last = checkpoint if stays else self._last

        self.checkpointer.wait_for_save()
        self.checkpointer.save(
            learners, self._pending_checkpoint(folder, progress, learners, []), done
        )
        self.checkpointer.wait_for_save()

    def _pending_checkpoint(
        self, folder: Folder, progress: Progress, learners: GRPOLearnerGroup, unwritten: list[Any]
    ) -> PendingCheckpoint:
        return PendingCheckpoint.at(
            folder,
            progress,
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
        """Brings learners to the last state. Without one, they must have just started."""
        self._trained = self.evaluation_due = False
        self.checkpointer.collect_result()
        while (last := self._last) is not None:
            iteration = last.progress.iteration
            logger.info(f"Going on from iteration {iteration}, in {last.origin}.")
            last.check_shapes(learners.info.shapes)
            try:
                read(learners, last, loads=True)
            except CorruptCheckpoint as error:
                if self._folder is None or self._restored or iteration != self._checkpointed:
                    raise
                self._last = self._folder.checkpoints.instead_of(iteration, error)
                self._checkpointed = self._last.progress.iteration
                continue
            if isinstance(last, Checkpoint):
                self._keep_policy(learners, last)
                self._take_over(last)
            return last.progress
        return Progress()

    def _keep_policy(self, learners: GRPOLearnerGroup, checkpoint: Checkpoint) -> None:
        """The same master weights are another policy in another precision."""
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

    def _take_over(self, checkpoint: Checkpoint) -> None:
        """Takes what a checkpoint knows of the run's evaluations."""
        plan, iteration = self._plan, checkpoint.progress.iteration
        stored, ours = checkpoint.measures, self._measures
        self._remeasured = [key for key in ours if key in stored and stored[key] != ours[key]]
        if self._remeasured:
            logger.warning(
                f"What is measured has changed since iteration {iteration}, in "
                f"{', '.join(self._remeasured)}. Later scores aren't compared with earlier ones."
            )
        cursors = plan.training.cursors(checkpoint.progress)
        self.untrained_rows = plan.overlap.untrained(
            plan.training.sources, cursors, checkpoint.untrained_rows
        )
        if self._folder and checkpoint.evaluation_due and not self._restored:
            stored_since = self._folder.has_evaluated(iteration)
            self.evaluation_due = plan.evaluates_after(iteration) and not stored_since

    def go_on_from(self, snapshot: Snapshot, learners: GRPOLearnerGroup) -> None:
        """All that can refuse it comes before anything changes."""
        self.checkpointer.close()
        snapshot.check_shapes(learners.info.shapes)
        if isinstance(snapshot, Checkpoint):
            settings = self._plan.settings
            # Otherwise the checkpoint has all the weights that matter.
            if self._plan.model.spec.lora or settings.beta or settings.freeze_vision_tower:
                snapshot.check_base(self._base)
            read(learners, snapshot, loads=False)
            if snapshot.dataset_fingerprint != self._plan.training.fingerprint:
                logger.warning(f"The checkpoint {snapshot.origin} was trained on other data.")
            for key in snapshot.changed_contents(self._contents):
                logger.warning(f"The checkpoint {snapshot.origin} was trained with another {key}.")
        self._last, self._restored = snapshot, True
        held = max(self._checkpointed, self._modelled)
        self._displaces = held > 0 and held >= snapshot.progress.iteration
