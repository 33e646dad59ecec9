"""GRPOConfig: Cohort's flat keys on RLlib's config object."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune.result import STDERR_FILE, STDOUT_FILE, TRIAL_INFO

from env_runners.episodes.env_thread import AnyText
from env_runners.runner import GRPOEnvRunner
from learner.settings import config_files, tune_secrets
from learner.settings.key_hints import KEY_HINTS, refuse_unknown
from learner.settings.validation import KEYS, USER_OBJECTS, Settings
from learner.storage.configs import read_config
from learner.worker.learner import GRPOLearner
from learner.worker.module import GRPOModule
from rewards.base.errors import InputError
from rewards.base.output_masking import mask_secrets
from rewards.base.secret_masker import register, secrets_in_environment

# RLlib's own keys that work here. The others would have no effect, so setting one is an error.
RLLIB_KEYS = (
    *("_learner_class", "env_runner_cls", "log_level", "log_sys_usage", "placement_strategy"),
    *("custom_resources_per_env_runner", "custom_resources_per_learner"),
    *("num_cpus_for_main_process", "callbacks_class", "callbacks_on_algorithm_init"),
    *("callbacks_on_checkpoint_loaded", "callbacks_on_env_runners_recreated"),
    *("callbacks_on_evaluate_start", "callbacks_on_evaluate_end", "callbacks_on_train_result"),
)


def _builder(stock: Callable[..., Any]) -> Callable[..., "GRPOConfig"]:
    """Wraps one of RLlib's builder methods, so that it takes any of Cohort's keys too."""
    theirs = inspect.signature(stock).parameters.keys() - {*KEYS, *KEY_HINTS, "self", "kwargs"}

    def build(config: "GRPOConfig", **keys: Any) -> "GRPOConfig":
        # Values aren't checked yet, since they may be Tune's search spaces.
        refuse_unknown(keys, {*KEYS, *theirs})
        if given := {key: value for key, value in keys.items() if key in theirs}:
            stock(config, **given)
        return config.update_from_dict({key: keys[key] for key in keys if key in KEYS})

    return build


class GRPOConfig(AlgorithmConfig):
    """Every key of docs/config.md is an attribute, and any builder method sets any of them."""

    def __init__(self, algo_class: type | None = None) -> None:
        # By name, as in RLlib's registry: the algorithm imports this module.
        super().__init__(algo_class=algo_class or resolve_name("learner.algorithm:GRPO"))
        self.env_runner_cls = GRPOEnvRunner
        self.create_local_env_runner = False
        self.restart_failed_env_runners = False  # They would come back with the initial weights.
        self.delay_between_env_runner_restarts_s = 0
        self.validate_env_runners_after_construction = False
        self._dont_auto_sync_env_runner_states = True
        self.log_sys_usage = False
        self._folder = str(Path.cwd())
        self._commits: dict[str, str] = {}  # of the Hub's models, from a checkpoint
        self._secrets: list[str] = []  # of the config that `replaced` made this one from
        self.__dict__.update(Settings())

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a config file. Paths in it are relative to the file."""
        return cls().update_from_dict(read_config(path))

    training = _builder(AlgorithmConfig.training)
    env_runners = _builder(AlgorithmConfig.env_runners)
    learners = _builder(AlgorithmConfig.learners)
    evaluation = _builder(AlgorithmConfig.evaluation)
    checkpointing = _builder(AlgorithmConfig.checkpointing)
    fault_tolerance = _builder(AlgorithmConfig.fault_tolerance)
    debugging = _builder(AlgorithmConfig.debugging)

    def environment(self, env: Any = None, **keys: Any) -> "GRPOConfig":
        keys |= {} if env is None else {"env": env}
        return _builder(AlgorithmConfig.environment)(self, **keys)

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        """Sets keys. Unlike RLlib's method, it refuses an unknown one."""
        tunes = (TRIAL_INFO, STDOUT_FILE, STDERR_FILE)
        values = tune_secrets.unsealed({k: v for k, v in config_dict.items() if k not in tunes})
        names = {key: self._translate_special_keys(key, warn_deprecated=False) for key in values}
        refuse_unknown([key for key in values if names[key] not in vars(self)], KEYS)
        folder = Path(values.get("_folder", self._folder))
        for key, value in config_files.resolve_paths(values, folder).items():
            setattr(self, names[key], value)
        return self

    def secrets(self) -> set[str]:
        return {*self._secrets, *tune_secrets.secrets_of(vars(self))}

    def settings(self) -> Settings:
        """Returns the validated keys. From here on, this process masks their secrets."""
        mask_secrets(self.secrets())
        values = {key: getattr(self, key) for key in KEYS}
        config_files.refuse_placeholders(values)
        return Settings.parse(config_files.resolve_paths(values, Path(self._folder)))

    def validate(self) -> None:
        self.settings()
        self._validate_callbacks_settings()
        defaults = vars(type(self)())
        # `policies` holds objects that never compare equal; the rest are internal.
        exempt = {*KEYS, *RLLIB_KEYS, "policies", "algo_class", "_folder", "_commits", "_is_frozen"}
        refuse_unknown([key for key in vars(self) if key not in defaults], KEYS)
        for key, default in defaults.items():
            if key not in exempt and getattr(self, key) != default:
                refuse_unknown(KEY_HINTS.keys() & {key}, KEYS)
                raise InputError(f"RLlib's {key.strip('_')} has no effect on GRPO. Remove it.")

    def get_default_learner_class(self) -> type:
        return GRPOLearner

    def get_default_rl_module_spec(self) -> Any:
        return RLModuleSpec(GRPOModule, observation_space=AnyText(), action_space=AnyText())

    def build_learner_connector(self, *args: Any, **kwargs: Any) -> Any:
        """Returns no pipeline: learners get packed micro-batches, and never RLlib's episodes."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = copy.copy(self)
        own = {key: value for key, value in vars(self).items() if key not in USER_OBJECTS}
        clone.__dict__.update(copy.deepcopy(own, memo))
        return clone

    def to_dict(self) -> dict[str, Any]:
        """Returns the keys with secrets sealed, as Tune stores them. `update_from_dict` unseals."""
        register(secrets_in_environment())
        shared = {key: getattr(self, key) for key in USER_OBJECTS}
        values = tune_secrets.sealed(AlgorithmConfig.to_dict(self._without(shared)) | shared)
        # Tune puts `env` into each trial's name, even if it is None.
        return {key: value for key, value in values.items() if key != "env" or value is not None}

    def get_state(self) -> dict[str, Any]:
        # RLlib's drops every value that equals -1, which hides a mistake such as temperature=-1.
        shared = {key: getattr(self, key) for key in KEYS}
        return {**AlgorithmConfig.get_state(self._without(shared)), **shared}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        config: Self = super().from_state(state)
        del config.__dict__["class"]
        return config

    def replaced(self, **attributes: Any) -> Self:
        """Returns a shallow copy with some attributes changed, even if this one is frozen.

        It keeps the secrets of the replaced values, so that a runner can mask them.
        """
        clone = copy.copy(self)
        clone.__dict__.update(attributes, _secrets=[*self.secrets()])
        return clone

    def _without(self, keys: Iterable[str]) -> Self:
        clone = copy.copy(self)
        clone.__dict__.update(dict.fromkeys(keys), _secrets=[])
        return clone
