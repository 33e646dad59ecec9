"""What a run stores and when, and where it goes on from."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from learner.driver.checkpointer import Checkpointer, read
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.scribe import Scribe
from learner.monitoring.logs import activity, logger
from learner.monitoring.trackers import Trackers
from learner.plan.credit import mean_advantage
from learner.plan.plan import Plan
from learner.records import Advantage, Progress, Sampled, Snapshot, TrainBatch
from learner.settings.config_files import describe
from learner.settings.validation import Settings
from learner.storage import model_folder
from learner.storage.checkpoints import Checkpoint, Draft
from learner.storage.folder import Folder
from learner.storage.rollouts import Entry
from learner.storage.run_files import ADAPTER, BEST, MODEL, ROLLOUTS, read_metrics, read_stamp
from learner.storage.run_folder import RunFolder, stored_commits
from learner.storage.tensor_files import Damaged
from rewards.errors import InputError

Trial = tuple[Path, str]  # a Tune trial's folder and name


def known_commits(settings: Settings, trial: Trial | None) -> dict[str, str]:
    if trial is not None:
        return stored_commits(trial[0], settings.checkpoint_dir, trial[1])
    path = settings.output_dir
    return stored_commits(Path(path), settings.checkpoint_dir, None) if path else {}


class Keeper:
    """Without an `output_dir` it writes only when asked to.

    A Tune `trial` leaves resuming and the last checkpoint to Tune.
    """

    def __init__(self, plan: Plan, trial: Trial | None, resources: ExitStack) -> None:
        self._plan, self._trial, self._resources = plan, trial, resources
        settings = plan.settings
        self.checkpointer = Checkpointer()
        self._last: Snapshot | None = None  # what learners go back to; if None, the start
        self._folder: RunFolder | None = None
        self._rewound = False
        self._checkpointed = self._modelled = 0  # the iterations that the folder has them for
        self._base = plan.model.base
        if trial is not None:
            self._folder = RunFolder(*trial, settings, resources)
        elif settings.output_dir is not None:
            self._folder = RunFolder(Path(settings.output_dir), None, settings, resources)
            if last := self._folder.resume_point(plan.training.fingerprint):
                self._check_base(last)
                self._last, self._checkpointed = last, last.progress.iteration
            self._modelled = self._folder.modelled()
        elif settings.checkpoint_dir or settings.report_to:
            raise InputError("checkpoint_dir and report_to need output_dir. Set that too.")
        elif settings.metric_for_best_model:
            raise InputError("metric_for_best_model needs output_dir, for best/. Set that too.")
        else:
            for key in ("checkpoint_interval", "save_total_limit"):
                if getattr(settings, key) not in (0, None, getattr(Settings(), key)):
                    logger.warning(f"{key} has no effect, since output_dir isn't set.")

    def _check_base(self, checkpoint: Checkpoint) -> None:
        """Otherwise the checkpoint has all the weights that matter."""
        settings = self._plan.settings
        if self._plan.model.spec.lora or settings.beta or settings.freeze_vision_tower:
            checkpoint.check_base(self._base)

    def begin(self) -> None:
        """Once the run has started: a start that failed leaves no config to be held to."""
        if self._folder:
            settings, path, last = self._plan.settings, self._folder.path, self._last
            unwritten = last.unwritten_metrics if isinstance(last, Checkpoint) else []
            self._folder.begin(self._plan.commits, unwritten)
            name, done = self._trial[1] if self._trial else path.name, self._checkpointed
            earlier = (m for m in read_metrics(path) if m["training_iteration"] <= done)
            self._trackers = Trackers(settings.report_to, path, name, describe(settings), earlier)
            self._resources.callback(self._trackers.close)
            self._scribe = self._resources.enter_context(closing(Scribe(path / ROLLOUTS)))

    def forget_after(self, iteration: int) -> None:
        """Once there is something to take their place, drops the records of a lost course."""
        if self._folder and not self._rewound:
            self._folder.rewind(iteration)
            self._rewound, self._modelled = True, 0

    def begin_iteration(self, batch: TrainBatch) -> None:
        """Its rollouts are written during its update."""
        if self._folder:
            pairs = zip(batch.groups, batch.advantages, strict=True)
            self._scribe.begin([self._entry(group, own) for group, own in pairs])

    def add_iteration(self, iteration: int, metrics: dict[str, Any]) -> None:
        if self._folder:
            self._trackers.log(iteration, metrics)
            try:
                self._folder.add_metrics({"training_iteration": iteration, **metrics})
            finally:
                self._scribe.finish(f"{iteration:06}.jsonl")

    def add_evaluation(self, iteration: int, sets: dict[str, list[Sampled]]) -> None:
        if self._folder:
            entries = [self._entry(group, set=name) for name in sets for group in sets[name]]
            self._scribe.write(f"{iteration:06}-evaluation.jsonl", entries)

    def add_start(self, evaluated: dict[str, float]) -> None:
        if self._folder:
            self._trackers.log(0, line := {f"evaluation/{k}": v for k, v in evaluated.items()})
            self._folder.set_start(line)

    def keep_if_best(
        self, learners: GRPOLearnerGroup, iteration: int, evaluated: dict[str, float]
    ) -> None:
        """The folder itself says what there is to beat, so that holds through any crash."""
        if self._folder and (criterion := self._plan.criterion):
            score, path = criterion.score(evaluated), self._folder.path / BEST
            if criterion.beats(score, read_stamp(path)):
                stamp = {"iteration": iteration, "score": score, "criterion": criterion._asdict()}
                self.save_model(Folder.at(path), learners, **stamp)
                logger.info(
                    f"Iteration {iteration} is now in best/: {criterion.metric} {score:.3g}."
                )

    def _entry(self, group: Sampled, advantages: Iterable[Advantage] = (), **labels: str) -> Entry:
        part = {"part": group.task.part} if self._plan.settings.mixture else {}
        means = [*map(mean_advantage, advantages, group.outline.turn_lengths)]
        return Entry(group.parcel.rollouts, group.ticket, part | labels, means)

    def after_iteration(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        every = self._plan.settings.checkpoint_interval
        self.checkpointer.settle(wait=False)
        if every and progress.iteration % every == 0:
            self._checkpoint(learners, progress)
        if progress.iteration == self._plan.recipe.iterations:
            self.finish(learners, progress, with_model=True)

    def finish(self, learners: GRPOLearnerGroup, progress: Progress, with_model: bool) -> None:
        if not self._trial:
            self._checkpoint(learners, progress)
        self.checkpointer.settle()
        if self._folder and with_model and progress.iteration not in (0, self._modelled):
            path, model = self._folder.path, self._plan.model
            if model.spec.lora:
                adapter = learners.fetch(learners.adapter())
                model_folder.write_adapter(Folder.at(path / ADAPTER), model, adapter)
            self.save_model(Folder.at(path / MODEL), learners, iteration=progress.iteration)
            self._modelled = progress.iteration

    def _checkpoint(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        self.checkpointer.settle()
        if (folder := self._folder) is None or progress.iteration == self._checkpointed:
            return

        def done(checkpoint: Checkpoint) -> None:
            self._last, self._checkpointed = checkpoint, progress.iteration
            series.claim(progress.iteration)
            if not folder.unwritten:  # or its disk is full
                folder.note(saved=True)

        series, limit = folder.checkpoints, self._plan.settings.save_total_limit
        series.refuse_strangers()
        draft = self._draft(series.at(progress.iteration), progress, learners, folder.unwritten)
        prune = partial(series.prune, limit, progress.iteration)
        self.checkpointer.save(learners, draft, done, prune)

    def save(
        self, folder: Folder, learners: GRPOLearnerGroup, progress: Progress, stays: bool
    ) -> None:
        """Learners may go back to one that `stays` where it is."""

        def done(checkpoint: Checkpoint) -> None:
            self._last = checkpoint if stays else self._last

        self.checkpointer.settle()
        self.checkpointer.save(learners, self._draft(folder, progress, learners, []), done)
        self.checkpointer.settle()

    def _draft(
        self, folder: Folder, progress: Progress, learners: GRPOLearnerGroup, unwritten: list[Any]
    ) -> Draft:
        return Draft.at(
            folder,
            progress,
            settings=describe(self._plan.settings),
            dataset_fingerprint=self._plan.training.fingerprint,
            commits=self._plan.commits,
            base=self._base,
            unwritten_metrics=unwritten,
            shapes=learners.info.shapes,
        )

    def save_model(self, folder: Folder, learners: GRPOLearnerGroup, **stamp: Any) -> None:
        activity.info("writing the model")
        chunks, plan = learners.fetch(learners.merged()), self._plan
        model_folder.write_model(folder, plan.model, chunks, plan.settings.save_precision, **stamp)

    def load(self, learners: GRPOLearnerGroup) -> Progress:
        """Brings learners to the last state. Without one, they must have just started."""
        self._rewound = False
        self.checkpointer.look()
        while (last := self._last) is not None:
            iteration = last.progress.iteration
            logger.info(f"Going on from iteration {iteration}, in {last.origin}.")
            last.check_shapes(learners.info.shapes)
            try:
                read(learners, last, loads=True)
                return last.progress
            except Damaged as error:
                if self._folder is None or iteration != self._checkpointed:
                    raise
                self._last = self._folder.checkpoints.instead_of(iteration, error)
                self._checkpointed = self._last.progress.iteration
        return Progress()

    def go_on_from(self, snapshot: Snapshot, learners: GRPOLearnerGroup) -> None:
        """All that can refuse it comes before anything changes."""
        self.checkpointer.close()
        snapshot.check_shapes(learners.info.shapes)
        if not self._trial and self._checkpointed > snapshot.progress.iteration:
            raise InputError(
                f"output_dir holds iteration {self._checkpointed}, which going on from "
                f"{snapshot.progress.iteration} would overwrite. Choose another output_dir."
            )
        if isinstance(snapshot, Checkpoint):
            self._check_base(snapshot)
            read(learners, snapshot, loads=False)
            if snapshot.dataset_fingerprint != self._plan.training.fingerprint:
                logger.warning(f"The checkpoint {snapshot.origin} was trained on other data.")
        self._last, self._checkpointed, self._modelled = snapshot, 0, 0
