"""GRPO as an RLlib algorithm."""

import logging
import math
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import ray
from pyarrow import fs
from ray import tune
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.utils import force_list

from learner.checkpointable import CheckpointableAlgorithm
from learner.config import GRPOConfig
from learner.driver import evaluation, usable_gpus
from learner.driver.actor_lifecycle import Workers
from learner.driver.advantages import AdvantageEstimator
from learner.driver.run_outputs import RunOutputs, Trial, resumed_settings
from learner.driver.state_machine import Driver
from learner.monitoring import logs
from learner.monitoring.iteration_metrics import Metrics
from learner.plan.plan import Plan
from learner.settings import config_files, tune_secrets
from rewards.base.errors import masking_errors


class GRPO(CheckpointableAlgorithm):
    """Group Relative Policy Optimization. `GRPOConfig.build_algo` makes one."""

    @masking_errors()
    def setup(self, config: GRPOConfig) -> None:
        """Plans the run and starts its actors. RLlib's own would pull all weights through here."""
        logs.show_by_default()
        logging.getLogger("ray.rllib").setLevel(config.log_level or "WARN")
        self.callbacks = [callback() for callback in force_list(config.callbacks_class)]
        self.evaluation_config = config
        self._evaluated = {}
        self._set_up_metrics()
        settings, self._metrics = config.settings(), Metrics(self.metrics)
        folder = self._trial_folder(settings.output_dir)
        settings, commits = resumed_settings(settings, folder)
        self._plan = Plan.of(settings, known=commits | config._commits)
        estimator = AdvantageEstimator.of(self._plan)
        trial = ray.util.get_current_placement_group() if self._storage else None
        with ExitStack() as stack:
            self._outputs = RunOutputs(self._plan, folder, stack)
            self._workers = Workers(config, self._plan, trial, self._runners_replaced)
            stack.enter_context(closing(self._workers)).start_runners()
            self._driver = Driver(
                self._plan, estimator, self._workers, self._outputs, self._metrics
            )
            self._driver.start()
            stack.callback(self._driver.stop)
            self._callback("on_algorithm_init", metrics_logger=self.metrics)
            self._driver.run(self._evaluate_late)  # here, since a finished run never trains again
            self._resources = stack.pop_all()

    def training_step(self) -> None:
        driver, timed = self._driver, self._metrics.timed
        self._metrics.clear()
        with timed("step_time"):
            with timed("timing/sampling"):
                batch = driver.sample()
            with timed("timing/update"):
                driver.update(batch)
            if batch.groups:  # A step of the warm-up has none.
                with timed("timing/weight_sync"):
                    driver.send_weights()

    @masking_errors()
    def step(self) -> dict[str, Any]:
        with self._driver.saving_on_error():
            start = self._evaluate_first()
            self._driver.run(partial(self._iterate, self.iteration), trains=True)
        self._workers.failures.reached(self.iteration)
        carried = self._for_tune() if self._storage else {}
        done = self.iteration >= self.iterations
        return self._metrics.result() | start | carried | {"done": done}

    def _for_tune(self) -> dict[str, Any]:
        """Fills in what this iteration lacks, since Tune refuses a result without its metric."""
        filled: dict[str, Any] = {"evaluation": self._evaluated} if self._evaluated else {}
        if self.iteration <= self._plan.warm_up < self.iterations:
            filled |= {"reward": math.nan, "env_runners": {"episode_return_mean": math.nan}}
        return filled

    def _evaluate_first(self) -> dict[str, Any]:
        settings = self._plan.settings
        if settings.evaluates_at_start and self.iteration == 0:
            metrics = dict(self._evaluated or self.evaluate())
            metrics.pop("training_iteration", None)
            self._outputs.amend_iteration(0, metrics)
            return {"evaluation_on_start": metrics}
        every = settings.evaluation_interval or 1
        if self._storage and not self._evaluated and (self.iteration + 1) % every:
            self.evaluate()
        return {}

    def _iterate(self, before: int) -> None:
        """Trains, evaluates and saves. After a recovery, it trains only if the update was lost."""
        self._evaluate_late()
        if self._driver.progress.iteration <= before:
            try:
                self.training_step()
                if self._outputs.checkpoints.evaluation_due:
                    self._metrics.log(self._evaluate(), "evaluation")
                    self._outputs.checkpoints.evaluation_due = False
            finally:
                self._driver.record()
        self._outputs.after_iteration(self.learner_group, self._driver.progress)

    def _evaluate_late(self) -> None:
        """Runs an iteration's evaluation, if a signal or an error broke it off."""
        if self._outputs.checkpoints.evaluation_due:
            logs.logger.info(f"Iteration {self.iteration} has yet to be evaluated.")
            self._outputs.amend_iteration(self.iteration, self._evaluate())

    @property
    def iterations(self) -> int:
        """The run's length: any warm-up, plus the key of that name or one pass over the data."""
        return self._plan.iterations

    def evaluate(self, parallel_train_future: None = None) -> dict[str, float]:
        """Scores the current weights on `eval_dataset`. Training goes on as if it hadn't."""
        return self._driver.run(self._evaluate)

    def _evaluate(self) -> dict[str, float]:
        self._driver.sync()
        self._callback("on_evaluate_start", metrics_logger=self.metrics)
        dispatcher, diagnoses = self._workers.dispatcher, self._driver.diagnoses
        metrics, sets = evaluation.evaluate(self._plan, dispatcher, diagnoses, self.iteration)
        version = self._driver.progress.iteration
        metrics |= evaluation.teacher_kl(self._plan, self._workers, sets, version)
        metrics |= self._plan.overlap_metrics(self._outputs.checkpoints.untrained_rows)
        self._outputs.add_evaluation(self.learner_group, self.iteration, sets, metrics)
        self._evaluated = metrics | {"training_iteration": self.iteration}
        self._callback("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=metrics)
        return metrics

    def interrupt(self) -> None:
        """Makes `train` raise `Interrupted` as soon as it is sampling. Safe in a signal handler."""
        self._workers.interrupted = True

    def cleanup(self) -> None:
        self._resources.close()

    @classmethod
    def get_default_config(cls) -> GRPOConfig:
        return GRPOConfig(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        tune_secrets.refuse_unsealed(values := dict(config.items()))
        if tune_secrets.lacks_secrets(values):
            # The trial will say so. After an error here, Tune would forget the restored sweep.
            return tune.PlacementGroupFactory([{"CPU": 1}])
        config = cls.get_default_config().update_from_dict(values)
        config.validate()
        placement = usable_gpus.of_trials(config)
        cpus = max(placement.driver["CPU"], config.num_cpus_for_main_process)
        driver = {**placement.driver, "CPU": cpus}
        return tune.PlacementGroupFactory([driver, *placement.bundles], config.placement_strategy)

    @staticmethod
    def _get_env_id_and_creator(env_specifier: Any, config: Any) -> tuple[None, None]:
        return None, None  # Runners make their envs from the plan.

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # RLlib's would put the dataset itself into every result.
        metrics = tune.Trainable.get_auto_filled_metrics(self, *args, **kwargs)
        return {**metrics, "config": config_files.describe(self._plan.settings)}

    def _trial_folder(self, output_dir: str | None) -> Trial | None:
        if self._storage is None:
            return None
        name = self._storage.trial_dir_name
        if output_dir:
            return Path(output_dir) / name, name
        local = isinstance(self._storage.storage_filesystem, fs.LocalFileSystem)
        return Path(self._storage.trial_fs_path if local else self.logdir) / "run", name

    def _runners_replaced(self, indices: list[int]) -> None:
        group = {"env_runner_group": self.env_runner_group, "env_runner_indices": indices}
        self._callback("on_env_runners_recreated", **group, is_evaluation=False)

    def _callback(self, name: str, **arguments: Any) -> None:
        functions = getattr(self.config, f"callbacks_{name}")
        make_callback(name, self.callbacks, functions, kwargs={"algorithm": self, **arguments})
