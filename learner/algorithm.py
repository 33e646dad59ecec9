"""GRPO as an RLlib algorithm."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import ray
import torch
from pyarrow import fs
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_LEARNER_GROUP, DEFAULT_MODULE_ID
from ray.rllib.utils import force_list

from env_runners.weight_sync.chunks import chunked
from learner.config import GRPOConfig
from learner.driver import evaluation, gpu_allocation
from learner.driver.faults import refusal
from learner.driver.run_outputs import RunOutputs, Trial, as_begun
from learner.driver.state_machine import Driver, State
from learner.driver.workers import Workers
from learner.models.rounding import carried_over, precision_name
from learner.monitoring import logs
from learner.monitoring.iteration_metrics import Metrics
from learner.plan.plan import Plan
from learner.records import Progress, Snapshot
from learner.settings import config_files, tune_secrets
from learner.storage import model_folder
from learner.storage.checkpoints import Checkpoint
from learner.storage.folder import Folder
from rewards.base.errors import masking_errors

T = TypeVar("T")
Address = str | os.PathLike[str]


def _view(read: Callable[[Any], Any]) -> property:
    """In place of an attribute that RLlib or Tune would set, and that the driver knows better."""
    return property(read, lambda self, value: None)


class GRPO(Algorithm):
    """Group Relative Policy Optimization. `GRPOConfig.build_algo` makes one."""

    config: GRPOConfig
    _iteration = _view(lambda self: self._driver.iteration)
    learner_group = _view(lambda self: self._workers.learners)
    env_runner_group = _view(lambda self: self._workers.runners)

    @masking_errors()
    def setup(self, config: GRPOConfig) -> None:
        """In place of RLlib's, which starts all actors at once and pulls weights through here."""
        logs.show_by_default()
        logging.getLogger("ray.rllib").setLevel(config.log_level or "WARN")
        self.callbacks = [callback() for callback in force_list(config.callbacks_class)]
        self.evaluation_config = config
        self._evaluated: dict[str, float] = {}  # the latest evaluation
        self._set_up_metrics()
        settings, self._metrics = config.settings(), Metrics(self.metrics)
        folder = self._trial_folder(settings.output_dir)
        settings, commits = as_begun(settings, folder)
        self._plan = Plan.of(settings, known=commits | config._commits)
        trial = ray.util.get_current_placement_group() if self._storage else None
        with ExitStack() as stack:
            self._outputs = RunOutputs(self._plan, folder, stack)
            self._workers = Workers(config, self._plan, trial, self._runners_replaced)
            stack.enter_context(closing(self._workers)).start_runners()
            self._outputs.use_precision(precision_name(self._workers.engine.dtype))
            self._driver = Driver(self._plan, self._workers, self._outputs, self._metrics)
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
            with timed("timing/weight_sync"):
                driver.send_weights()

    @masking_errors()
    def step(self) -> dict[str, Any]:
        with self._driver.saving_on_error():
            start = self._evaluate_first()
            self._driver.run(partial(self._iterate, self.iteration), trains=True)
        self._workers.failures.reached(self.iteration)
        # Tune refuses a result that lacks the metric which it goes by.
        carried = {"evaluation": self._evaluated} if self._storage and self._evaluated else {}
        done = self.iteration >= self.iterations
        return self._metrics.result() | start | carried | {"done": done}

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
        """Runs again after a learner is lost, and then trains only if its update was lost too."""
        self._evaluate_late()
        if self._driver.progress.iteration <= before:
            try:
                self.training_step()
                if self._outputs.evaluation_due:
                    self._metrics.log(self._evaluate(), "evaluation")
                    self._outputs.evaluation_due = False
            finally:
                self._driver.record()
        self._outputs.after_iteration(self.learner_group, self._driver.progress)

    def _evaluate_late(self) -> None:
        """Runs an iteration's evaluation, if a signal or an error broke it off."""
        if self._outputs.evaluation_due:
            logs.logger.info(f"Iteration {self.iteration} has yet to be evaluated.")
            self._outputs.amend_iteration(self.iteration, self._evaluate())

    @property
    def iterations(self) -> int:
        """The run's length: the key of that name, or else one pass over the data."""
        return self._plan.recipe.iterations

    def evaluate(self, parallel_train_future: None = None) -> dict[str, float]:
        """Scores the current weights on `eval_dataset`. Training goes on as if it hadn't."""
        return self._driver.run(self._evaluate)

    def _evaluate(self) -> dict[str, float]:
        self._callback("on_evaluate_start", metrics_logger=self.metrics)
        dispatcher, diagnoses = self._workers.dispatcher, self._driver.diagnoses
        metrics, sets = evaluation.evaluate(self._plan, dispatcher, diagnoses, self.iteration)
        metrics |= self._driver.compare_with_teacher(sets)
        metrics |= self._plan.overlap_metrics(self._outputs.untrained_rows)
        self._outputs.add_evaluation(self.learner_group, self.iteration, sets, metrics)
        self._evaluated = metrics | {"training_iteration": self.iteration}
        self._callback("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=metrics)
        return metrics

    def _reading(self, action: Callable[[], T]) -> T:
        """For what needs the learners' weights, and can do without the engines."""
        return self._driver.run(action, needs=State.UNSYNCED)

    def save_model(self, path: Address) -> None:
        """Writes a Hugging Face model folder, with any adapter merged in."""
        folder = model_folder.vacant(path)
        save = self._outputs.models.save
        self._reading(lambda: save(folder, self.learner_group, iteration=self.iteration))

    def save_to_path(
        self, path: Address | None = None, *, filesystem: fs.FileSystem | None = None
    ) -> str:
        """Writes a checkpoint to a folder, local or at any address that pyarrow knows."""
        address = os.fspath(path or tempfile.mkdtemp(prefix="cohort-checkpoint-"))
        self._save(folder := Folder.at(address, filesystem), stays=True)
        return address if "://" in address else folder.path

    def _save(self, folder: Folder, stays: bool) -> None:
        outputs, driver = self._outputs, self._driver
        self._reading(lambda: outputs.save(folder, self.learner_group, driver.progress, stays))

    def restore_from_path(self, path: Address, *, filesystem: fs.FileSystem | None = None) -> None:
        """Takes weights, optimizer and position from a checkpoint. This config's keys hold."""
        self._driver.restore(Checkpoint.open(Folder.at(path, filesystem)))
        self._evaluated = {}
        self._callback("on_checkpoint_loaded")

    @classmethod
    def from_checkpoint(
        cls, path: Any, filesystem: fs.FileSystem | None = None, **keys: Any
    ) -> Self:
        """`keys` replace stored ones, and must bring back whatever came from Python."""
        if isinstance(path, tune.Checkpoint):
            path, filesystem = path.path, path.filesystem
        stored = Checkpoint.open(Folder.at(path, filesystem))
        # The run that wrote it keeps its folder, and its trackers, to itself.
        own: dict[str, Any] = {"output_dir": None, "checkpoint_dir": None, "report_to": []}
        own |= {} if keys.get("output_dir") else {"metric_for_best_model": None}
        values = stored.settings_with_templates() | own | keys | {"_commits": stored.commits}
        algorithm = cls(config=cls.get_default_config().update_from_dict(values))
        try:
            algorithm.restore_from_path(path, filesystem=filesystem)
        except BaseException:
            algorithm.stop()
            raise
        return algorithm

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._save(Folder.at(checkpoint_dir), stays=False)  # Tune moves it away.

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.restore_from_path(checkpoint_dir)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        module = self._reading(lambda: self.learner_group.module())
        return module if module_id == DEFAULT_MODULE_ID else None

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        return self._reading(lambda: self.learner_group.get_weights(policies))

    def set_weights(self, weights: dict[str, Any]) -> None:
        state = self.get_state()
        state[COMPONENT_LEARNER_GROUP]["learner"]["rl_module"] = weights
        self.set_state(state)

    def get_state(self, components: Any = None, *, not_components: Any = None) -> dict[str, Any]:
        """What a checkpoint holds, in memory."""
        state = {}
        if self._check_component(COMPONENT_LEARNER_GROUP, components, not_components):
            own = self._get_subcomponents(COMPONENT_LEARNER_GROUP, components)
            others = self._get_subcomponents(COMPONENT_LEARNER_GROUP, not_components)
            read = self._reading(lambda: self.learner_group.get_state(own, not_components=others))
            state[COMPONENT_LEARNER_GROUP] = read
        progress = self._driver.progress.as_stored()
        precision = self._outputs.precision
        return state | {
            "training_iteration": self.iteration,
            "progress": progress,
            "precision": precision,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        learner = state[COMPONENT_LEARNER_GROUP]["learner"]
        weights = learner["rl_module"][DEFAULT_MODULE_ID]
        now = self._outputs.precision
        if (before := state.get("precision", now)) != now:
            logs.logger.warning(f"The state is of a run in {before}, so it is rounded to bf16.")
            weights = {n: carried_over(n, torch.tensor(a), before, now) for n, a in weights.items()}
        arrays = {f"weights/{name}": weights[name] for name in weights} | learner["optimizer"]
        # Copies, since learners that are lost come back to this.
        chunks = list(chunked((n, torch.asarray(a, copy=True)) for n, a in arrays.items()))
        shapes = {name: list(array.shape) for name, array in weights.items()}
        progress = Progress(**state["progress"])
        self._driver.restore(Snapshot("memory", progress, shapes, lambda: chunks))
        self._evaluated = {}

    def interrupt(self) -> None:
        """Makes `train` raise `Interrupted` as soon as it is sampling. Safe in a signal handler."""
        self._workers.interrupted = True

    def cleanup(self) -> None:
        self._resources.close()

    add_module = remove_module = refusal("GRPO trains the one model of model_id")
    add_policy = remove_policy = get_policy = refusal("policies are of RLlib's old API stack")
    export_policy_model = export_policy_checkpoint = _export_model = refusal("use save_model")
    compute_single_action = compute_actions = refusal("serve what save_model writes")
    evaluate_offline = restore_offline_eval_runners = refusal("GRPO samples all that it scores")
    restore_env_runners = refusal("lost runners are replaced as soon as they are needed")
    get_checkpointable_components = from_state = refusal("use save_to_path and from_checkpoint")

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
        placement = gpu_allocation.of_trials(config)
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
