"""GRPO as an RLlib algorithm."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import ray
from pyarrow import fs
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.utils import force_list

from learner.config import GRPOConfig
from learner.core import metrics as update_metrics
from learner.driver import cluster, evaluation
from learner.driver.batches import Batches
from learner.driver.faults import LearnerLost
from learner.driver.keeper import Keeper
from learner.driver.workers import Workers, placement_of
from learner.monitoring import logs
from learner.monitoring.diagnoses import Diagnoses, check_gap
from learner.monitoring.group_metrics import batch_metrics
from learner.plan.plan import Plan
from learner.settings import config_files
from learner.storage import model_folder
from learner.storage.checkpoints import Checkpoint, Progress
from learner.storage.folder import Folder

T = TypeVar("T")


@contextmanager
def _timed(metrics: dict[str, Any], key: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[key] = time.perf_counter() - start


class GRPO(Algorithm):
    """Group Relative Policy Optimization. `GRPOConfig.build_algo` makes one."""

    config: GRPOConfig

    @classmethod
    def get_default_config(cls) -> GRPOConfig:
        return GRPOConfig(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        config = cls.get_default_config().update_from_dict(dict(config.items()))
        config.validate()
        cluster.connect()
        placement = placement_of(config, cluster.nodes())
        cpus = max(placement.driver["CPU"], config.num_cpus_for_main_process)
        driver = {**placement.driver, "CPU": cpus}
        return tune.PlacementGroupFactory([driver, *placement.bundles], config.placement_strategy)

    @staticmethod
    def _get_env_id_and_creator(env_specifier: Any, config: Any) -> tuple[None, None]:
        return None, None  # Runners make their envs from the plan.

    def setup(self, config: GRPOConfig) -> None:
        """In place of RLlib's, which starts all actors at once and pulls weights through here."""
        logs.show_by_default()
        self.callbacks = [callback() for callback in force_list(config.callbacks_class)]
        self.evaluation_config = config
        self._set_up_metrics()
        self._diagnoses = Diagnoses()
        self._progress = Progress()
        self._learners_lost = True  # or not started yet
        self._in_step = False  # Sampler and engines agree with the learners and `_progress`.
        self._updating = False  # The learners' weights may be ahead of `_progress`.

        self._plan = Plan.of(config.settings())
        with ExitStack() as stack:
            self._keeper = stack.enter_context(closing(Keeper(self._plan, self._trial_folder())))
            trial = ray.util.get_current_placement_group() if self._storage else None
            self._workers = Workers(config, self._plan, trial, self._runners_replaced)
            stack.callback(self._workers.stop)
            self._workers.start_runners()
            self.env_runner_group = self._workers.runners
            self._get_in_step()
            self._keeper.begin()
            self._resources: ExitStack | None = stack.pop_all()
        self._callback("on_algorithm_init", metrics_logger=self.metrics)

    def training_step(self) -> None:
        recipe, workers, version = self._plan.recipe, self._workers, self._progress.iteration
        metrics: dict[str, Any] = {}
        workers.sampler.busy_s = workers.sampler.engine_s = 0.0
        with _timed(metrics, "step_time"):
            with _timed(metrics, "timing/sampling"):
                batch = self._batches.take(version)

            with _timed(metrics, "timing/update"):
                advantages = recipe.advantages([group.rewards for group in batch.groups])
                work = recipe.work(batch.groups, advantages, version, workers.ranks)
                workers.yield_gpus()
                self._updating = True
                summaries = self.learner_group.update(work)
                metrics |= update_metrics.report(summaries, recipe.steps_per_iteration)
                check_gap(metrics, recipe.settings, workers.precision)
                self._progress, self._updating = batch.advance(self._progress), False

            with _timed(metrics, "timing/weight_sync"):
                workers.send_weights(version + 1)

        self._latest = batch_metrics(batch, version) | metrics | workers.utilisation(metrics)
        self._latest["learning_rate"] = work[0].learning_rates[-1]
        self._diagnoses.observe(batch, self._latest, recipe.settings)
        self._keeper.add_rollouts(version + 1, batch.groups, advantages)

    def step(self) -> dict[str, Any]:
        return self._recovering(self._iterate)

    def _iterate(self) -> dict[str, Any]:
        self.training_step()
        iteration, metrics = self._progress.iteration, self._latest
        metrics |= {
            "num_tokens": self._progress.num_tokens,
            "tokens_per_second": metrics["completions/tokens"] / metrics["step_time"],
            "recoveries": self._workers.failures.total,
        }
        if "reward" in metrics:
            metrics["env_runners"] = {"episode_return_mean": metrics["reward"]}
        try:
            if (every := self._plan.settings.evaluation_interval) and iteration % every == 0:
                metrics["evaluation"] = self._evaluate()
        finally:
            self._keeper.add_metrics(iteration, metrics)
        self._keeper.after_iteration(self.learner_group, self._progress)
        self._workers.failures.reached(iteration)
        self._iteration = iteration - 1  # `train` adds one.
        return {**self.metrics.compile(), **metrics, "done": iteration >= self.iterations}

    @property
    def iterations(self) -> int:
        """The run's length: the key of that name, or else one pass over the data."""
        return self._plan.recipe.iterations

    def evaluate(self, parallel_train_future: None = None) -> dict[str, float]:
        """Scores the current weights on `eval_dataset`. Training goes on as if it hadn't."""
        return self._recovering(self._evaluate)

    def _evaluate(self) -> dict[str, float]:
        self._callback("on_evaluate_start", metrics_logger=self.metrics)
        iteration, sampler = self._progress.iteration, self._workers.sampler
        metrics, sets = evaluation.evaluate(self._plan, sampler, iteration, self.iterations)
        self._diagnoses.relay_notes([group for groups in sets.values() for group in groups])
        self._keeper.add_evaluation(iteration, sets)
        self._callback("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=metrics)
        return metrics

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Writes a Hugging Face model folder, with any adapter merged in."""
        model_folder.refuse_occupied(Path(path))
        self._recovering(lambda: self._keeper.save_model(Path(path), self.learner_group))

    def save_to_path(
        self, path: str | os.PathLike[str] | None = None, *, filesystem: fs.FileSystem | None = None
    ) -> str:
        """Writes a checkpoint to a folder, local or at any address that pyarrow knows."""
        address = os.fspath(path or tempfile.mkdtemp(prefix="cohort-checkpoint-"))
        folder = Folder.at(address, filesystem)
        self._recovering(lambda: self._keeper.save(folder, self.learner_group, self._progress))
        return address if "://" in address else folder.path

    def restore_from_path(
        self, path: str | os.PathLike[str], *, filesystem: fs.FileSystem | None = None
    ) -> None:
        """Takes weights, optimizer and position from a checkpoint. This config's keys hold."""
        checkpoint = Checkpoint.open(Folder.at(path, filesystem))
        self._recovering(lambda: self._keeper.check_restorable(checkpoint, self.learner_group))
        self._updating, self._in_step = True, False
        self._progress = self._keeper.restore(checkpoint, self.learner_group)
        self._updating = False
        self._recovering(lambda: self._callback("on_checkpoint_loaded"))

    @classmethod
    def from_checkpoint(
        cls, path: Any, filesystem: fs.FileSystem | None = None, **keys: Any
    ) -> Self:
        """`keys` replace stored ones, and must bring back whatever came from Python."""
        if isinstance(path, tune.Checkpoint):
            path, filesystem = path.path, path.filesystem
        stored = Checkpoint.open(Folder.at(path, filesystem)).settings
        # The run that wrote it keeps its folder to itself.
        values = stored | {"output_dir": None, "checkpoint_dir": None} | keys
        algorithm = cls(config=cls.get_default_config().update_from_dict(values))
        try:
            algorithm.restore_from_path(path, filesystem=filesystem)
        except BaseException:
            algorithm.stop()
            raise
        return algorithm

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        last = self._keeper.last
        self.save_to_path(checkpoint_dir)
        self._keeper.last = last  # Tune moves this one away.

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.restore_from_path(checkpoint_dir)

    def interrupt(self) -> None:
        """Makes `train` raise `Interrupted` as soon as it is sampling. Safe in a signal handler."""
        self._workers.interrupted = True

    def cleanup(self) -> None:
        resources, self._resources = self._resources, None
        if resources is not None:
            with resources:
                if not (self._updating or self._learners_lost):
                    self._keeper.finish(self.learner_group, self._progress, self._in_step)

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # RLlib's would put the dataset itself into every result.
        metrics = tune.Trainable.get_auto_filled_metrics(self, *args, **kwargs)
        return {**metrics, "config": config_files.describe(self._plan.settings)}

    def _recovering(self, action: Callable[[], T]) -> T:
        """If a learner is lost, all start again from the last checkpoint, and so does `action`."""
        while True:
            try:
                self._get_in_step()
                return action()
            except LearnerLost as error:
                self._learners_lost = True
                self._workers.failures.record(str(error))
            except BaseException:
                self._in_step = False
                raise

    def _get_in_step(self) -> None:
        if self._learners_lost:
            self._in_step = False
            self.learner_group = self._workers.start_learners()
            self._progress = self._keeper.recover(self.learner_group)
            self._learners_lost = self._updating = False
        if not self._in_step:
            self._workers.sampler.clear()
            self._workers.send_weights(self._progress.iteration)
            self._batches = Batches(self._plan, self._workers.sampler, self._progress.cursor)
            self._iteration, self._in_step = self._progress.iteration, True

    def _trial_folder(self) -> Path | None:
        if self._storage is None:
            return None
        if self._plan.settings.output_dir:
            return Path(self._plan.settings.output_dir) / self._storage.trial_dir_name
        local = isinstance(self._storage.storage_filesystem, fs.LocalFileSystem)
        return Path(self._storage.trial_fs_path if local else self.logdir) / "run"

    def _runners_replaced(self, indices: list[int]) -> None:
        self._callback(
            "on_env_runners_recreated",
            env_runner_group=self.env_runner_group,
            env_runner_indices=indices,
            is_evaluation=False,
        )

    def _callback(self, name: str, **arguments: Any) -> None:
        functions = getattr(self.config, f"callbacks_{name}")
        make_callback(name, self.callbacks, functions, kwargs={"algorithm": self, **arguments})
