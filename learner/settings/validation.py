"""`Settings`: the keys, checked against one another, with a clear message for each mistake."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError, model_validator

from env_runners.prompts.row_records import MAIN
from learner.settings.engine_args import check_engine_args
from learner.settings.key_hints import refuse_unknown
from learner.settings.keys import Ignored, Keys, Limits, Positive, Trait
from rewards.base.errors import InputError, error_context
from rewards.base.secret_masker import map_leaves, masked

KEYS = tuple(Keys.model_fields)
SCORING_KEYS = ("rewards", "env", "agent", "tools")  # whose code decides what an episode scores
SCHEDULING_EVALUATION = ("evaluation_interval", "eval_on_start", "metric_for_best_model")


def marks(key: str, kind: type) -> list[Any]:
    """Returns a key's annotations of one kind."""
    return [mark for mark in Keys.model_fields[key].metadata if isinstance(mark, kind)]


def keys_with(*traits: Trait) -> list[str]:
    """Lists the keys that have any of the traits."""
    return [key for key in KEYS if set(traits) & set(marks(key, Trait))]


IPC_NEEDS = (
    "weight_transport is ipc, which needs vLLM on the learners' own GPUs (share_gpus: true) and "
    "no adapter (vLLM reads those from files). Set it to auto."
)
# What comes from users is shared, not copied, and reaches actors only inside their specs.
USER_OBJECTS = keys_with(Trait.DATA, Trait.CODE, Trait.OBJECTS, Trait.PARTS)
DATA_KEYS = keys_with(Trait.DATA)
PART_KEYS = keys_with(Trait.OF_PART)
_PART = "a part"  # in place of a key's name, for the keys of one part of a mixture
_WEIGHT: TypeAdapter[float] = TypeAdapter(Positive)


def map_keys(values: Mapping[str, Any], change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """Applies `change` to the leaves of Cohort's keys and RLlib's callbacks, with their names."""
    keys = [key for key in values if key in KEYS or str(key).startswith("callbacks")]
    return dict(values) | {key: map_value(values[key], key, change) for key in keys}


def map_value(value: Any, key: str, change: Callable[[Any, str], Any]) -> Any:
    """Applies `change` to the leaves of one key's value. Skips rows, which may be millions."""
    if type(value) is dict and list(value) == ["grid_search"]:
        return {"grid_search": [map_value(one, key, change) for one in value["grid_search"]]}
    if type(value) is dict and key == _PART:
        return map_keys(value, change)
    if type(value) is dict and key in (*DATA_KEYS, "mixture"):
        inner = _PART if key == "mixture" else key
        return {name: map_value(one, inner, change) for name, one in value.items()}
    is_list = key in DATA_KEYS and isinstance(value, list | tuple)
    are_rows = is_list and any(isinstance(first, Mapping) for first in value[:1])
    return value if are_rows else map_leaves(value, key, change)


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    return map_keys(values, masked)


class Settings(Keys):
    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates keys. A mistake's message gives the key, its value and what is allowed."""
        without_secrets(values)  # so that no message from here on has one
        refuse_unknown(values, KEYS)
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(_explain(error, values)) from None

    @property
    def prompts_per_step(self) -> int:
        if self.minibatch_size is None:
            return self.prompts_per_iteration
        return self.minibatch_size // self.num_generations

    @property
    def has_episodes(self) -> bool:
        """Whether the user's code makes the prompts, so that a dataset is only its input."""
        return self.env is not None or self.agent is not None

    @property
    def is_rewarded(self) -> bool:
        """Whether episodes get rewards. If not, the only signal is the teacher's."""
        return bool(self.rewards) or self.has_episodes

    @property
    def has_tasks(self) -> bool:
        return self.dataset is not None or self.has_episodes

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher_model_id or self.teacher_hint)

    @property
    def teaches_itself(self) -> bool:
        return bool(self.teacher_hint and not self.teacher_model_id)

    @property
    def has_reference(self) -> bool:
        """Whether the model that the policy started as is kept, for the KL or as its teacher."""
        return bool(self.beta) or self.teaches_itself

    @property
    def teacher_judges_evaluation(self) -> bool:
        """Whether evaluation reports the KL to the teacher. It shows no hint to anybody."""
        return bool(self.teacher_model_id and not self.teacher_hint)

    @property
    def needs_engine(self) -> bool:
        """Whether the run may sample. One that only trains on demonstrations doesn't."""
        return self.iterations != 0 or self.can_evaluate

    @property
    def can_evaluate(self) -> bool:
        """Whether there are held-out rows, or an env or agent that needs only seeds."""
        if self.mixture:
            return any(part.can_evaluate for _, part in self.parts().values())
        return self.eval_dataset is not None or (self.has_episodes and self.dataset is None)

    @property
    def eval_sources(self) -> dict[str, Any]:
        """The held-out sets' sources, by name. A single set has the empty name."""
        named = type(self.eval_dataset) is dict and "source" not in self.eval_dataset
        return (
            {str(k): v for k, v in self.eval_dataset.items()} if named else {"": self.eval_dataset}
        )

    @property
    def evaluates_at_end(self) -> bool:
        """Whether the last iteration is evaluated. Without held-out rows, a key must ask for it."""
        held_out = any(part.eval_dataset is not None for _, part in self.parts().values())
        asked = any(getattr(self, key) for key in SCHEDULING_EVALUATION)
        return self.evaluation_interval != 0 and (held_out or asked)

    @property
    def evaluates_at_start(self) -> bool:
        return self.evaluates_at_end if self.eval_on_start is None else self.eval_on_start

    def parts(self) -> dict[str, tuple[float, Self]]:
        """Returns each part's weight and keys, sorted by name. No mixture is one part."""
        if not self.mixture:
            return {MAIN: (1.0, self)}
        return {name: self._part(name) for name in sorted(self.mixture)}

    def _part(self, name: str) -> tuple[float, Self]:
        if not re.fullmatch(r"[\w-]+", name):
            raise InputError(f"mixture: {name!r} goes into metrics' names. Use letters and digits.")
        own = dict(self.mixture[name])
        with error_context(f"mixture: {name}"):
            try:
                weight = _WEIGHT.validate_python(given := own.pop("weight", 1.0))
            except ValidationError:
                raise InputError(f"weight is {given!r}, but must be a number above 0.") from None
            refuse_unknown(own, (*KEYS, "weight"))
            for key in sorted(own.keys() - PART_KEYS):
                raise InputError(f"{key} holds for the whole run. Move it to the top level.")
            shared = {key: getattr(self, key) for key in KEYS}
            if own.get("env", self.env) is None:  # The top level's are for the parts with an env.
                shared |= {"env_config": {}, "env_actions": None}
            schedule = {key: Keys.model_fields[key].default for key in SCHEDULING_EVALUATION}
            return weight, self.parse(shared | own | schedule | {"mixture": {}})

    def uses(self, key: str) -> bool:
        return not any(ignored.when(self) for ignored in marks(key, Ignored))

    def ignored(self) -> list[str]:
        """Returns a warning for each key that is set but has no effect."""
        parts, warnings = {name: part for name, (_, part) in self.parts().items()}, []
        for key, ignored in ((one, mark) for one in KEYS for mark in marks(one, Ignored)):
            setters = [name for name in self.mixture if key in self.mixture[name]]
            scopes = {f"mixture: {name}: ": [parts[name]] for name in setters}
            scopes[""] = [part for name, part in parts.items() if name not in setters]
            warnings += [
                f"{where}{key} has no effect, since {ignored.since}."
                for where, users in scopes.items()
                if users and all(map(ignored.when, users))
                if getattr(users[0], key) != Keys.model_fields[key].default
            ]
        return warnings

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.num_generations == 1 and not self.has_teacher:
            raise InputError(
                "num_generations is 1, but must be greater than or equal to 2: completions are "
                "compared within their group. Only with teacher_model_id or teacher_hint will 1 do."
            )
        batch = self.prompts_per_iteration * self.num_generations
        if (size := self.minibatch_size) and (size % self.num_generations or batch % size):
            raise InputError(
                f"minibatch_size is {size}, but must be a multiple of num_generations "
                f"({self.num_generations}) that divides an iteration's {batch} completions."
            )
        for key in () if self.can_evaluate else SCHEDULING_EVALUATION:  # It checks the parts too.
            if getattr(self, key):
                raise InputError(f"{key} is set, but eval_dataset isn't. Set that too.")
        if self.loss_type == "cispo" and self.epsilon_high is not None and self.epsilon_high < 1:
            raise InputError(
                f"epsilon_high is {self.epsilon_high}, but under cispo it caps the ratio itself, "
                "so it must be at least 1. Leave it out to get 5."
            )
        if not self.mixture:
            self._check_episodes()
        self._check_transport()
        if self.load_in_4bit and (
            self.parallelism == "fsdp" or self.num_gpus_per_env_runner not in ("auto", 0, 1)
        ):
            raise InputError(
                "load_in_4bit keeps the whole base on each GPU, so it can't go with parallelism: "
                "fsdp or with num_gpus_per_env_runner above 1. Remove one of them."
            )
        check_engine_args(self.engine_args)
        for key in ("output_dir", "checkpoint_dir"):
            scheme, _, rest = (getattr(self, key) or "").rpartition("://")
            if scheme and key == "output_dir":
                raise InputError(
                    "output_dir must be a local or mounted folder. To keep checkpoints at "
                    f"{scheme}://, set checkpoint_dir."
                )
            if scheme and ":" in rest.partition("/")[0].rpartition("@")[0]:
                raise InputError(f"{key} holds a password. Give credentials in the environment.")
        return self

    def _check_transport(self) -> None:
        transport = self.weight_transport
        if transport in ("ipc", "nccl") and self.engine == "transformers":
            raise InputError(f"weight_transport is {transport}, which needs engine: vllm.")
        if transport == "ipc" and (self.lora_rank or self.share_gpus is False):
            raise InputError(IPC_NEEDS)

    def _check_episodes(self) -> None:
        if self.agent is not None and (self.env is not None or self.tools):
            other = "tools" if self.tools else "env"
            raise InputError(
                f"agent and {other} are both set, but an agent runs its own tools and envs. Set "
                f"{other} to {'[]' if self.tools else 'null'}."
            )
        if self.env is None and (self.env_config or self.env_actions):
            raise InputError("env_config and env_actions need env. Set that too.")


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    problems: dict[str, list[str]] = {}
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        problems.setdefault(str(problem["loc"][0]), []).append(message)
    lines = []
    for key, messages in problems.items():
        wanted = " or ".join(dict.fromkeys(m.removeprefix("Input should be ") for m in messages))
        wanted = next((limits.text for limits in marks(key, Limits)), wanted)
        worded = all(message.startswith("Input should be ") for message in messages)
        joint = ", but must be" if worded else ":"
        lines.append(f"{key} is {values[key]!r:.200}{joint} {wanted}.")
    return "\n".join(lines)
