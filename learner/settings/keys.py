"""Every config key, with its default and its range. Imports nothing heavy."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from learner.settings.foreign import refuse_unknown
from rewards.errors import InputError


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Int = Annotated[int, BeforeValidator(_no_bool)]
Float = Annotated[float, BeforeValidator(_no_bool), Field(allow_inf_nan=False)]
Count = Annotated[Int, Field(ge=1)]
Natural = Annotated[Int, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]
Fraction = Annotated[Float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Auto = Literal["auto"]

# vLLM raises lower temperatures to 0.01 without saying so to the learner.
TEMPERATURES = "from 0.01 up to, but not including, 10"
Temperature = Annotated[Float, Field(ge=0.01, lt=10)]

# Cohort's results rest on these, or they are secrets, which a stored config mustn't hold.
FIXED_ENGINE_ARGS = {
    "model": "model_id",
    "dtype": "precision",
    "max_model_len": "max_prompt_length",
    "tensor_parallel_size": "num_gpus_per_env_runner",
    "trust_remote_code": "trust_remote_code",
    "hf_token": "the environment variable HF_TOKEN",
    "mm_processor_kwargs": "processor_kwargs",
    "logprobs_mode": "temperature, top_p, top_k and min_p",
    "enable_sleep_mode": "share_gpus",
}


class Settings(BaseModel):
    """See docs/config.md for what each key means."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    # The model
    model_id: Text | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    trust_remote_code: bool = False
    lora_rank: Annotated[Natural, Field(le=512)] | None = None
    lora_alpha: Positive | None = None
    lora_target_modules: Texts | None = None
    freeze_vision_tower: bool = False
    processor_kwargs: dict[str, Any] = {}

    # Prompts and rewards
    dataset: Any = None
    eval_dataset: Any = None
    system_prompt: str | None = None
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    rewards: Annotated[list[Any], BeforeValidator(_listed)] = []
    reward_timeout_s: Positive = 30.0
    reward_workers: Count = 2

    # Episodes of several turns
    env: Text | Callable[..., Any] | None = None
    env_config: dict[str, Any] = {}
    env_actions: Texts | None = None
    invalid_action_reward: Float = -0.1
    tools: Annotated[list[Text | Callable[..., Any]], BeforeValidator(_listed)] = []
    max_turns: Count = 10
    env_timeout_s: Positive = 60.0

    # Sampling
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    engine_args: dict[str, Any] = {}
    prompts_per_iteration: Count = 8
    num_generations: Annotated[Int, Field(ge=2)] = 8
    max_prompt_length: Count | None = None
    max_completion_length: Count = 256
    temperature: Temperature = Field(default=1.0, description=TEMPERATURES)
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    top_k: Natural | None = 0
    min_p: Annotated[Float, Field(ge=0, le=1)] | None = 0.0
    stop: Texts | None = None
    dynamic_sampling_rounds: Natural = 0

    # The update
    lr: NonNegative = 1e-6
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural = 0
    weight_decay: NonNegative = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    grad_clip: Positive | None = 1.0
    loss_type: Text | Callable[..., Any] = "dapo"
    advantage_fn: Text | Callable[..., Any] | None = None
    scale_rewards: Annotated[
        Literal["group", "batch", "none"],
        BeforeValidator(lambda v: ("group" if v else "none") if isinstance(v, bool) else v),
    ] = "group"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    epsilon: Fraction = 0.2
    epsilon_high: NonNegative | None = None
    beta: NonNegative = 0.0
    mask_truncated_completions: bool = False
    sampler_correction: bool = True
    sampler_correction_cap: Annotated[Float, Field(ge=1)] = 3.0
    max_logprob_gap: Positive | None = None
    num_epochs: Count = 1
    minibatch_size: Count | None = None
    max_tokens_per_microbatch: Count | None = None
    gradient_checkpointing: bool = False
    share_prefixes: bool = True

    # Evaluation
    evaluation_interval: Natural | None = None
    num_generations_eval: Count = 1
    eval_temperature: Literal[0] | Temperature | None = Field(
        default=None, description=f"0, which is greedy, or {TEMPERATURES}"
    )
    max_eval_prompts: Count | None = None
    pass_reward: Text | None = None
    pass_threshold: Float = 1.0

    # Scale
    num_env_runners: Natural | Auto = "auto"
    num_learners: Natural | Auto = "auto"
    num_gpus_per_env_runner: Natural | Auto = Field(
        default="auto", description="a whole number or auto; to share a GPU, set share_gpus"
    )
    num_gpus_per_learner: Annotated[Natural, Field(le=1)] | Auto = Field(
        default="auto",
        description="0, 1 or auto; for more GPUs raise num_learners, for less set share_gpus",
    )
    num_cpus_per_env_runner: Positive | Auto = "auto"
    num_cpus_per_learner: Positive | Auto = "auto"
    share_gpus: bool | Auto = "auto"
    offload_optimizer: bool = False
    parallelism: Literal["auto", "ddp", "fsdp"] = "auto"
    weight_transport: Literal["object_store", "nccl"] = "object_store"
    max_staleness: Natural = 0
    max_groups_per_env_runner: Count = 128
    stall_timeout_s: Positive = 600.0
    startup_timeout_s: Positive = 1800.0
    max_failures: Natural = 3

    # The run
    iterations: Count | None = None
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    output_dir: Text | None = None
    checkpoint_dir: Text | None = None
    checkpoint_interval: Natural | None = 50
    save_total_limit: Count | None = 2
    report_to: Annotated[
        list[Literal["tensorboard", "wandb", "mlflow"]],
        BeforeValidator(lambda value: [] if value in ("none", None) else _listed(value)),
    ] = []

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Any mistake is a ValueError that gives the key, the value and what would do."""
        refuse_unknown(values, KEYS)
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(_explain(error, values)) from None

    @property
    def filters(self) -> list[str]:
        """The keys in use that keep the sampler from some tokens."""
        active = {"top_k": self.top_k, "top_p": self.top_p < 1, "min_p": self.min_p}
        return [key for key, on in active.items() if on]

    @property
    def prompts_per_step(self) -> int:
        if self.minibatch_size is None:
            return self.prompts_per_iteration
        return self.minibatch_size // self.num_generations

    @model_validator(mode="after")
    def _agree(self) -> Self:
        batch = self.prompts_per_iteration * self.num_generations
        if (size := self.minibatch_size) and (size % self.num_generations or batch % size):
            raise InputError(
                f"minibatch_size is {size}, but must be a multiple of num_generations "
                f"({self.num_generations}) that divides an iteration's {batch} completions."
            )
        playable = self.env is not None and self.dataset is None
        if self.evaluation_interval and self.eval_dataset is None and not playable:
            raise InputError("evaluation_interval is set, but eval_dataset isn't. Set that too.")
        if self.loss_type == "cispo" and self.epsilon_high is not None and self.epsilon_high < 1:
            raise InputError(
                f"epsilon_high is {self.epsilon_high}, but under cispo it caps the ratio itself, "
                "so it must be at least 1. Leave it out to get 5."
            )
        if self.env is not None and self.tools:
            raise InputError("env and tools are both set. Tools are an env, so keep one of them.")
        if self.env is None and (self.env_config or self.env_actions):
            raise InputError("env_config and env_actions need env. Set that too.")
        if self.weight_transport == "nccl" and self.engine == "transformers":
            raise InputError("weight_transport is nccl, which needs engine: vllm.")
        for key in FIXED_ENGINE_ARGS.keys() & self.engine_args:
            raise InputError(f"engine_args can't set {key}. Use {FIXED_ENGINE_ARGS[key]}.")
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


KEYS = tuple(Settings.model_fields)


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
        wanted = Settings.model_fields[key].description or wanted
        worded = all(message.startswith("Input should be ") for message in messages)
        joint = ", but must be" if worded else ":"
        lines.append(f"{key} is {values[key]!r:.200}{joint} {wanted}.")
    return "\n".join(lines)
