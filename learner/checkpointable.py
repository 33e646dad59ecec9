"""The half of GRPO that saves, restores and hands out its state, under RLlib's method names."""

import os
import tempfile
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from pyarrow import fs
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_LEARNER_GROUP, DEFAULT_MODULE_ID

from env_runners.weight_sync.chunks import chunked
from learner.config import GRPOConfig
from learner.driver.actor_lifecycle import Workers
from learner.driver.faults import refusal
from learner.driver.run_outputs import RunOutputs
from learner.driver.state_machine import Driver, State
from learner.models.stochastic_rounding import carried_over
from learner.monitoring import logs
from learner.plan.plan import Plan
from learner.records import Progress
from learner.storage import model_folder
from learner.storage.checkpoints import Checkpoint
from learner.storage.folder import Folder
from learner.storage.snapshot import Snapshot

T = TypeVar("T")
Address = str | os.PathLike[str]


def _view(read: Callable[[Any], Any]) -> property:
    """Makes a property that ignores RLlib's and Tune's writes, since the driver owns the value."""
    return property(read, lambda self, value: None)


class CheckpointableAlgorithm(Algorithm):
    """GRPO's base class. RLlib's methods that make no sense for it say why."""

    _plan: Plan
    _driver: Driver
    _workers: Workers
    _outputs: RunOutputs
    _evaluated: dict[str, float]  # the latest evaluation
    config: GRPOConfig
    _iteration = _view(lambda self: self._driver.iteration)
    learner_group = _view(lambda self: self._workers.learners)
    env_runner_group = _view(lambda self: self._workers.runners)

    def _reading(self, action: Callable[[], T]) -> T:
        """Runs an action that needs the learners' weights, and not the engines."""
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
        save, driver = self._outputs.checkpoints.save_to, self._driver
        self._reading(lambda: save(folder, self.learner_group, driver.progress, stays))

    def restore_from_path(self, path: Address, *, filesystem: fs.FileSystem | None = None) -> None:
        """Takes weights, optimizer and position from a checkpoint. This config's keys hold."""
        self._driver.restore(Checkpoint.open(Folder.at(path, filesystem)))
        self._evaluated = {}
        self._callback("on_checkpoint_loaded")

    @classmethod
    def from_checkpoint(
        cls, path: Any, filesystem: fs.FileSystem | None = None, **keys: Any
    ) -> Self:
        """Builds a stored run. `keys` replace stored ones, and must give any Python objects."""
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
        """Returns what a checkpoint holds, in memory."""
        state = {}
        if self._check_component(COMPONENT_LEARNER_GROUP, components, not_components):
            own = self._get_subcomponents(COMPONENT_LEARNER_GROUP, components)
            others = self._get_subcomponents(COMPONENT_LEARNER_GROUP, not_components)
            read = self._reading(lambda: self.learner_group.get_state(own, not_components=others))
            state[COMPONENT_LEARNER_GROUP] = read
        progress = self._driver.progress.as_stored()
        precision = self._outputs.checkpoints.precision
        return state | {
            "training_iteration": self.iteration,
            "progress": progress,
            "precision": precision,
            "dataset_fingerprint": self._plan.training.fingerprint,
            "row_records": self._outputs.row_history.as_stored(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        learner = state[COMPONENT_LEARNER_GROUP]["learner"]
        weights = learner["rl_module"][DEFAULT_MODULE_ID]
        now = self._outputs.checkpoints.precision
        if (before := state.get("precision", now)) != now:
            logs.logger.warning(f"The state is of a run in {before}, so it is rounded to bf16.")
            weights = {n: carried_over(n, torch.tensor(a), before, now) for n, a in weights.items()}
        arrays = {f"weights/{name}": weights[name] for name in weights} | learner["optimizer"]
        # Copies, since learners that are lost come back to this.
        chunks = list(chunked((n, torch.asarray(a, copy=True)) for n, a in arrays.items()))
        shapes = {name: list(array.shape) for name, array in weights.items()}
        progress = Progress(**state["progress"])
        rows = state.get("dataset_fingerprint", ""), lambda: state["row_records"]
        self._driver.restore(Snapshot("memory", progress, shapes, lambda: chunks, *rows))
        self._evaluated = {}

    add_module = remove_module = refusal("GRPO trains the one model of model_id")
    add_policy = remove_policy = get_policy = refusal("policies are of RLlib's old API stack")
    export_policy_model = export_policy_checkpoint = _export_model = refusal("use save_model")
    compute_single_action = compute_actions = refusal("serve what save_model writes")
    evaluate_offline = restore_offline_eval_runners = refusal("GRPO samples all that it scores")
    restore_env_runners = refusal("lost runners are replaced as soon as they are needed")
    get_checkpointable_components = from_state = refusal("use save_to_path and from_checkpoint")
