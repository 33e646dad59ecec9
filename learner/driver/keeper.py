"""What a run stores and when, and where it goes on from."""

import json
from pathlib import Path
from typing import Any

import torch
from ray.tune.utils import flatten_dict

from env_runners.records import Group
from learner.driver.learner_group import GRPOLearnerGroup
from learner.monitoring.logs import activity, logger
from learner.monitoring.trackers import Trackers
from learner.plan.plan import Plan
from learner.settings.config_files import FORMAT_VERSION, describe
from learner.storage import checkpoints, model_folder
from learner.storage.checkpoints import Checkpoint, Progress
from learner.storage.folder import Folder
from learner.storage.run_files import ADAPTER, MODEL
from learner.storage.run_folder import RunFolder
from rewards.errors import InputError

STAMP = "cohort.json"  # in model/: which iteration it is from


class Keeper:
    """Without an `output_dir` it writes only when asked to.

    In a Tune trial, which has `trial_folder`, resuming and the last checkpoint are left to Tune.
    """

    def __init__(self, plan: Plan, trial_folder: Path | None = None) -> None:
        self._plan, self._in_trial = plan, trial_folder is not None
        settings = plan.settings
        self.last: Checkpoint | None = None
        self._folder: RunFolder | None = None
        self._trackers: Trackers | None = None
        self._rewound = False
        self._checkpointed = self._modelled = 0  # the iterations that the folder has them for
        if trial_folder is not None:
            address = settings.checkpoint_dir and f"{settings.checkpoint_dir}/{trial_folder.name}"
            self._folder = RunFolder(trial_folder, address)
        elif settings.output_dir is not None:
            self._folder = RunFolder(Path(settings.output_dir), settings.checkpoint_dir)
            try:
                self.last = self._folder.resume_point(settings, plan.training.rows.fingerprint)
            except BaseException:
                self.close()
                raise
            self._checkpointed = self.last.progress.iteration if self.last else 0
            if (stamp := self._folder.path / MODEL / STAMP).exists():
                self._modelled = json.loads(stamp.read_bytes())["iteration"]
        elif settings.checkpoint_dir or settings.report_to:
            raise InputError("checkpoint_dir and report_to need output_dir. Set that too.")

    def begin(self) -> None:
        """Once the run has started: a start that failed leaves no config to be held to."""
        if self._folder:
            settings, path = self._plan.settings, self._folder.path
            self._folder.write_config(settings)
            name = path.parent.name if self._in_trial and not settings.output_dir else path.name
            self._trackers = Trackers(settings.report_to, path, name, describe(settings))

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
        if self._folder:
            self._folder.close()

    def add_rollouts(
        self, iteration: int, groups: list[Group], advantages: list[list[float]]
    ) -> None:
        if self._folder:
            if not self._rewound:
                self._folder.rewind(iteration - 1)
                self._rewound = True
            self._folder.write_rollouts(iteration, groups, advantages)

    def add_evaluation(self, iteration: int, sets: dict[str, list[Group]]) -> None:
        if self._folder:
            self._folder.write_evaluation(iteration, sets)

    def add_metrics(self, iteration: int, metrics: dict[str, Any]) -> None:
        flat = flatten_dict(metrics)
        if self._folder:
            self._folder.add_metrics({"training_iteration": iteration, **flat})
        if self._trackers:
            self._trackers.log(iteration, flat)

    def after_iteration(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        every = self._plan.settings.checkpoint_interval
        if every and progress.iteration % every == 0:
            self._checkpoint(learners, progress)
        if progress.iteration == self._plan.recipe.iterations:
            self.finish(learners, progress, with_model=True)

    def finish(self, learners: GRPOLearnerGroup, progress: Progress, with_model: bool) -> None:
        if not self._in_trial:
            self._checkpoint(learners, progress)
        if self._folder and with_model and progress.iteration != self._modelled:
            path = self._folder.path
            if self._plan.model.spec.lora:
                model_folder.write_adapter(
                    path / ADAPTER, self._plan.model, learners.read("adapter")
                )
            self.save_model(path / MODEL, learners)
            stamp = {"format_version": FORMAT_VERSION, "iteration": progress.iteration}
            Folder.at(path / MODEL).write(STAMP, json.dumps(stamp).encode())
            self._modelled = progress.iteration

    def _checkpoint(self, learners: GRPOLearnerGroup, progress: Progress) -> None:
        if self._folder and progress.iteration != self._checkpointed:
            series = self._folder.checkpoints
            self.save(series.at(progress.iteration), learners, progress)
            self._checkpointed = progress.iteration
            series.prune(self._plan.settings.save_total_limit, progress.iteration)

    def save(self, folder: Folder, learners: GRPOLearnerGroup, progress: Progress) -> None:
        activity.info("writing a checkpoint")
        plan, shapes = self._plan, learners.call("shapes")[0]
        identity = describe(plan.settings), plan.training.rows.fingerprint, shapes
        checkpoints.save(folder, learners.read("state"), progress, *identity)
        self.last = Checkpoint.open(folder)

    def save_model(self, path: Path, learners: GRPOLearnerGroup) -> None:
        activity.info("writing the model")
        chunks = learners.read("weights", dtype=torch.float32, checkpoint_names=True)
        model_folder.write_model(path, self._plan.model, chunks)

    def recover(self, learners: GRPOLearnerGroup) -> Progress:
        """Brings learners that have just started to the last checkpoint, if there is one."""
        self._rewound = False
        if self.last is None:
            return Progress()
        logger.info(
            f"Going on from iteration {self.last.progress.iteration}, in {self.last.folder}."
        )
        self.last.check_shapes(learners.call("shapes")[0])
        learners.load_state(self.last.chunks())
        return self.last.progress

    def check_restorable(self, checkpoint: Checkpoint, learners: GRPOLearnerGroup) -> None:
        checkpoint.check_shapes(learners.call("shapes")[0])
        if (
            self._folder
            and not self._in_trial
            and self._checkpointed > checkpoint.progress.iteration
        ):
            raise InputError(
                f"output_dir holds iteration {self._checkpointed}, which going on from "
                f"{checkpoint.progress.iteration} would overwrite. Choose another output_dir."
            )
        if checkpoint.dataset_fingerprint != self._plan.training.rows.fingerprint:
            logger.warning(f"The checkpoint {checkpoint.folder} was trained on other data.")

    def restore(self, checkpoint: Checkpoint, learners: GRPOLearnerGroup) -> Progress:
        learners.load_state(checkpoint.chunks())
        self.last, self._rewound = checkpoint, False
        self._checkpointed = self._modelled = 0
        return checkpoint.progress
