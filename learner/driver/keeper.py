"""What a run stores and when, and where it goes on from."""

import json
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.scribe import Scribe
from learner.monitoring.logs import activity, logger
from learner.monitoring.trackers import Trackers
from learner.plan.credit import mean_advantage
from learner.plan.plan import Plan
from learner.records import Advantage, Progress, Sampled, Snapshot, TrainBatch
from learner.settings.config_files import FORMAT_VERSION, describe
from learner.settings.validation import Settings
from learner.storage import checkpoints, model_folder
from learner.storage.checkpoints import Checkpoint
from learner.storage.folder import Folder
from learner.storage.rollouts import Entry
from learner.storage.run_files import ADAPTER, MODEL, ROLLOUTS
from learner.storage.run_folder import RunFolder
from rewards.errors import InputError

STAMP = "cohort.json"  # in model/: which iteration it is from


class Keeper:
    """Without an `output_dir` it writes only when asked to.

    A Tune `trial` has a folder and a name, and leaves resuming and the last checkpoint to Tune.
    """

    def __init__(self, plan: Plan, trial: tuple[Path, str] | None, resources: ExitStack) -> None:
        self._plan, self._trial, self._resources = plan, trial, resources
        settings = plan.settings
        self.last: Snapshot | None = None  # what learners go back to; if None, the start
        self._folder: RunFolder | None = None
        self._rewound = False
        self._checkpointed = self._modelled = 0  # the iterations that the folder has them for
        if trial is not None:
            address = settings.checkpoint_dir and f"{settings.checkpoint_dir}/{trial[1]}"
            self._folder = RunFolder(trial[0], address, settings, resources)
        elif settings.output_dir is not None:
            path = Path(settings.output_dir)
            self._folder = RunFolder(path, settings.checkpoint_dir, settings, resources)
            self.last = self._folder.resume_point(plan.training.fingerprint)
            self._checkpointed = self.last.progress.iteration if self.last else 0
            if (stamp := path / MODEL / STAMP).exists():
                self._modelled = json.loads(stamp.read_bytes())["iteration"]
        elif settings.checkpoint_dir or settings.report_to:
            raise InputError("checkpoint_dir and report_to need output_dir. Set that too.")
        else:
            for key in ("checkpoint_interval", "save_total_limit"):
                if getattr(settings, key) not in (0, None, getattr(Settings(), key)):
                    logger.warning(f"{key} has no effect, since output_dir isn't set.")

    def begin(self) -> None:
        """Once the run has started: a start that failed leaves no config to be held to."""
        if self._folder:
            settings, path = self._plan.settings, self._folder.path
            self._folder.write_config()
            name = self._trial[1] if self._trial else path.name
            self._trackers = Trackers(settings.report_to, path, name, describe(settings))
            self._resources.callback(self._trackers.close)
            self._scribe = self._resources.enter_context(closing(Scribe(path / ROLLOUTS)))

    def forget_after(self, iteration: int) -> None:
        """Once there is something to take their place, drops the records of a lost course."""
        if self._folder and not self._rewound:
            self._folder.rewind(iteration)
            self._rewound = True

    def begin_iteration(self, batch: TrainBatch) -> None:
        """Its rollouts are written during its update."""
        if self._folder:
            pairs = zip(batch.groups, batch.advantages, strict=True)
            self._scribe.begin([self._entry(group, own) for group, own in pairs])

    def add_iteration(self, iteration: int, metrics: dict[str, Any]) -> None:
        if self._folder:
            self._scribe.finish(f"{iteration:06}.jsonl")
            self._folder.add_metrics({"training_iteration": iteration, **metrics})
            self._trackers.log(iteration, metrics)

    def add_evaluation(self, iteration: int, sets: dict[str, list[Sampled]]) -> None:
        if self._folder:
            entries = [self._entry(group, set=name) for name in sets for group in sets[name]]
            self._scribe.write(f"{iteration:06}-evaluation.jsonl", entries)

    def _entry(self, group: Sampled, advantages: Iterable[Advantage] = (), **labels: str) -> Entry:
        part = {"part": group.task.part} if self._plan.settings.mixture else {}
        means = [*map(mean_advantage, advantages, group.outline.turn_lengths)]
        return Entry(group.parcel.rollouts, group.ticket, part | labels, means)

    def after_iteration(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        every = self._plan.settings.checkpoint_interval
        if every and progress.iteration % every == 0:
            self._checkpoint(learners, progress)
        if progress.iteration == self._plan.recipe.iterations:
            self.finish(learners, progress, with_model=True)

    def finish(self, learners: GRPOLearnerGroup, progress: Progress, with_model: bool) -> None:
        if not self._trial:
            self._checkpoint(learners, progress)
        if self._folder and with_model and progress.iteration != self._modelled:
            path, model = self._folder.path, self._plan.model
            if model.spec.lora:
                adapter = learners.fetch(learners.adapter())
                model_folder.write_adapter(path / ADAPTER, model, adapter)
            self.save_model(path / MODEL, learners)
            stamp = {"format_version": FORMAT_VERSION, "iteration": progress.iteration}
            Folder.at(path / MODEL).write(STAMP, json.dumps(stamp).encode())
            self._modelled = progress.iteration

    def _checkpoint(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        if self._folder and progress.iteration != self._checkpointed:
            series = self._folder.checkpoints
            series.refuse_strangers()
            self.save(series.at(progress.iteration), learners, progress)
            self._checkpointed = progress.iteration
            series.prune(self._plan.settings.save_total_limit, progress.iteration)

    def save(self, folder: Folder, learners: GRPOLearnerGroup, progress: Progress) -> None:
        activity.info("writing a checkpoint")
        checkpoints.save(
            folder,
            learners.fetch(learners.state()),
            progress,
            settings=describe(self._plan.settings),
            dataset_fingerprint=self._plan.training.fingerprint,
            shapes=learners.info.shapes,
        )
        self.last = Checkpoint.open(folder)

    def save_model(self, path: Path, learners: GRPOLearnerGroup) -> None:
        activity.info("writing the model")
        chunks, plan = learners.fetch(learners.merged()), self._plan
        model_folder.write_model(path, plan.model, chunks, plan.settings.save_precision)

    def load(self, learners: GRPOLearnerGroup) -> Progress:
        """Brings learners to `last`. Without one, they must have just started."""
        self._rewound = False
        if (last := self.last) is None:
            return Progress()
        logger.info(f"Going on from iteration {last.progress.iteration}, in {last.origin}.")
        last.check_shapes(learners.info.shapes)
        learners.load_state(last.chunks())
        return last.progress

    def go_on_from(self, snapshot: Snapshot) -> None:
        if not self._trial and self._checkpointed > snapshot.progress.iteration:
            raise InputError(
                f"output_dir holds iteration {self._checkpointed}, which going on from "
                f"{snapshot.progress.iteration} would overwrite. Choose another output_dir."
            )
        deque(snapshot.chunks(), maxlen=0)  # Damage must show while the learners are still whole.
        ours = self._plan.training.fingerprint
        if isinstance(snapshot, Checkpoint) and snapshot.dataset_fingerprint != ours:
            logger.warning(f"The checkpoint {snapshot.origin} was trained on other data.")
        self.last, self._checkpointed, self._modelled = snapshot, 0, 0
