"""Every config key, declared once. Validation, resuming and docs/config.md follow from this.

A key must stay as it was when a run resumes, unless it is `Free`. After a change, run `make docs`.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Trait(Enum):
    MAY_CHANGE = auto()  # between a run and its resumption
    EXPORTED = auto()  # `cohort export` takes it
    VERBATIM = auto()  # on the command line, where YAML would make a mapping of "Note: be brief"
    PATH = auto()  # if it looks like one, or else a Hub id or text
    FOLDER = auto()  # always a path
    DATA = auto()  # a source of rows, or several by name
    CODE = auto()  # a function or `file.py:name`, or a list of those
    OBJECTS = auto()  # may hold anything from Python, as data and code may
    OF_PART = auto()  # A part of a mixture may have its own.
    PARTS = auto()  # holds such keys, by the part's name


class Limits(NamedTuple):
    """Words for the values allowed, where pydantic's own wouldn't help."""

    text: str


class Ignored(NamedTuple):
    """The condition under which a key has no effect, and its words for a warning."""

    when: Callable[[Any], object]
    since: str


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


T = TypeVar("T")
Free = Annotated[T, Trait.MAY_CHANGE]
Exported = Annotated[T, Trait.EXPORTED]
Own = Annotated[T, Trait.OF_PART]
Several = Annotated[list[T], BeforeValidator(_listed)]

Int = Annotated[int, BeforeValidator(_no_bool)]
Float = Annotated[float, BeforeValidator(_no_bool), Field(allow_inf_nan=False)]
Count = Annotated[Int, Field(ge=1)]
Natural = Annotated[Int, Field(ge=0)]
ZeroOrOne = Annotated[Natural, Field(le=1)]
Positive = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]
Fraction = Annotated[Float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Code = Text | Callable[..., Any]
Auto = Literal["auto"]
# vLLM raises lower temperatures to 0.01 without saying so to the learner.
TEMPERATURES = "from 0.01 up to, but not including, 10"
Temperature = Annotated[Float, Field(ge=0.01, lt=10)]

_NO_REWARDS = Ignored(lambda s: not s.rewards, "rewards is empty")
_NO_ENV = Ignored(lambda s: s.env is None, "env isn't set")
_ONE_TURN = Ignored(
    lambda s: not (s.has_episodes or s.tools), "none of env, tools and agent is set"
)
_NO_EVALUATION = Ignored(lambda s: not s.can_evaluate, "eval_dataset isn't set")
_NO_BEST = Ignored(lambda s: not s.metric_for_best_model, "metric_for_best_model isn't set")
_OWN_ADVANTAGE = Ignored(lambda s: s.advantage_fn, "advantage_fn is set")
_GDPO = Ignored(
    lambda s: s.multi_objective_aggregation == "normalize_then_sum" and not s.advantage_fn,
    "normalize_then_sum has its own scaling",
)
_IN_A_FOLDER = Ignored(lambda s: str(s.model_id).startswith("/"), "model_id is a folder")
_NO_TEACHER = Ignored(lambda s: not s.has_teacher, "teacher_model_id and teacher_hint aren't set")
_NO_DEMONSTRATIONS = Ignored(lambda s: s.demonstrations is None, "demonstrations isn't set")
_NO_WARM_UP = Ignored(
    lambda s: s.demonstrations is None or not s.demonstration_epochs, "there is no warm-up"
)
_ONLY_WARM_UP = Ignored(lambda s: s.iterations == 0, "iterations is 0")
_NO_FILTER = Ignored(
    lambda s: not s.dynamic_sampling_rounds and s.prompt_selection == "shuffle",
    "dynamic_sampling_rounds is 0 and prompt_selection is shuffle",
)
_NO_CHOICE = Ignored(
    lambda s: s.dataset is None or not s.is_rewarded or s.num_generations == 1,
    "it needs a dataset, rewards and at least 2 completions in a group",
)
_NO_CLIP = Ignored(lambda s: s.loss_type == "sapo", "sapo doesn't clip")
_NO_LOW_CLIP = Ignored(lambda s: s.loss_type in ("sapo", "cispo"), "this loss has no lower clip")
_UNCORRECTED = Ignored(lambda s: not s.sampler_correction, "sampler_correction is false")

_GREEDY_TOO = Limits(f"0, which is greedy, or {TEMPERATURES}")
_RUNNER_GPUS = Limits("a whole number or auto; to share a GPU, set share_gpus")
_LEARNER_GPUS = Limits("0, 1 or auto; for more GPUs raise num_learners, for less set share_gpus")


class Keys(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), use_attribute_docstrings=True
    )

    # Model
    model_id: Exported[Annotated[Text | None, Trait.PATH]] = None
    """A Hub id or a folder. A LoRA adapter's is trained further. Quantised models are refused."""
    model_revision: Exported[Annotated[Text | None, Trait.VERBATIM, _IN_A_FOLDER]] = None
    """A branch, tag or commit of a Hub model. A run keeps to the commit that it began with."""
    precision: Exported[Free[Literal["auto", "bf16", "fp32"]]] = "auto"
    """What to compute in. `auto` is bf16 on GPUs that have it, and on CPUs where it is faster:
    Intel's with AMX, AMD's with AVX-512. On a CPU without AVX-512, `bf16` is many times slower.
    The optimizer's master weights are in fp32 either way."""
    trust_remote_code: Exported[Free[bool]] = False
    """Runs code that comes with the model."""
    lora_rank: Exported[Annotated[Natural, Field(le=512)] | None] = None
    """Without it, all weights are trained."""
    lora_alpha: Exported[Positive | None] = None
    """By default the rank."""
    lora_target_modules: Exported[Several[Text] | None] = None
    """Such as `[q_proj, v_proj]`. By default [all linear layers and experts](models.md#lora)."""
    load_in_4bit: Exported[bool] = False
    """Holds the frozen base in NF4, in learner and engine alike. Needs `lora_rank`."""
    freeze_vision_tower: bool = False
    """The tower is always frozen under LoRA, and in a run without images."""
    processor_kwargs: Exported[dict[str, Any]] = {}
    """Options of the image processor, for engine and learner alike."""
    teacher_model_id: Annotated[Text | None, Trait.PATH] = None
    """A model of the same vocabulary to [distil](distillation.md). `rewards` may then be empty."""
    teacher_hint: Annotated[Text | None, Trait.VERBATIM, _ONLY_WARM_UP] = None
    """A column whose text [only the teacher reads](distillation.md#hints). Without
    `teacher_model_id`, that is the starting model, which without LoRA takes a frozen copy."""
    teacher_weight: Annotated[NonNegative, _NO_TEACHER] = 1.0
    """A token's advantage gains this times the teacher's log-prob minus the model's own."""

    # Prompts and rewards
    dataset: Own[Free[Annotated[Any, Trait.DATA]]] = None
    """The [rows to train on](data.md). On resuming they may lie elsewhere, but must be the same."""
    eval_dataset: Own[Free[Annotated[Any, Trait.DATA]]] = None
    """One source of [held-out rows](data.md#held-out-rows), or several by name."""
    system_prompt: Own[Annotated[str | None, Trait.VERBATIM]] = None
    """Added to chats that have none. A plain-string `prompt` is left as it is."""
    chat_template: Own[Exported[Annotated[Text | None, Trait.PATH]]] = None
    """Jinja text or a file of it. It is saved with the model."""
    chat_template_kwargs: Own[dict[str, Any]] = {}
    """Such as `{enable_thinking: false}`."""
    continue_final_message: Own[bool] = False
    """A chat's last assistant message is a [prefill](data.md#prefills), not a mistake."""
    rewards: Own[Annotated[Several[Any], Trait.CODE]] = []
    """The [functions](rewards.md) that score a completion."""
    reward_timeout_s: Own[Free[Annotated[Positive, _NO_REWARDS]]] = 30.0
    """For one function on one group."""
    reward_workers: Own[Free[Annotated[Count, _NO_REWARDS]]] = 2
    """Processes on each runner."""
    sandbox: Free[Annotated[Code, Trait.CODE]] = "bubblewrap"
    """[Where a model's code runs](code.md#the-sandbox): `bubblewrap`, or `file.py:function` for a
    hosted one."""
    mixture: Annotated[dict[str, dict[str, Any]], Trait.PARTS] = {}
    """[Several tasks](data.md#mixtures) by name, each with a `weight` and keys of its own."""

    # Demonstrations
    demonstrations: Free[Annotated[Any, Trait.DATA]] = None
    """[Worked examples](demonstrations.md) to train on first, from any source that `dataset` takes
    or from an earlier run's folder. On resuming they may lie elsewhere, but must be the same."""
    demonstration_epochs: Annotated[NonNegative, _NO_DEMONSTRATIONS] = 1.0
    """Passes over them before the first sampling. Each step of this warm-up is an iteration."""
    demonstration_batch_size: Annotated[Count, _NO_DEMONSTRATIONS] = 8
    """Demonstrations in an optimizer step, over all learners."""
    demonstration_lr: Free[Annotated[NonNegative | Auto, _NO_WARM_UP]] = "auto"
    """The warm-up's learning rate. `auto` is 2e-5, or 2e-4 with LoRA."""
    demonstration_weight: Annotated[NonNegative, _NO_DEMONSTRATIONS, _ONLY_WARM_UP] = 0.0
    """After the warm-up, each step's loss gains this times that of a batch of them."""

    # Episodes of several turns
    env: Own[Annotated[Code | None, Trait.CODE]] = None
    """An [environment](environments.md): a gymnasium id, `file.py:Class`, a callable, or one of a
    [catalogue](catalogues.md): `textarena:ID` or `openenv:URL`."""
    env_config: Own[Annotated[dict[str, Any], Trait.OBJECTS]] = {}
    """The env's arguments. Each episode gets its own copy."""
    env_actions: Own[Several[Text] | None] = None
    """A word for each action of a `Discrete` space; by default its number."""
    invalid_action_reward: Own[Annotated[Float, _NO_ENV]] = -0.1
    """For a reply that names none of those, or that an OpenEnv server refuses."""
    tools: Own[Annotated[Several[Code | dict[str, Any]], Trait.CODE]] = []
    """[What the model may call](environments.md#tools): functions, `file.py:function`,
    [`python`](code.md#the-python-tool), or the JSON schemas of tools that `env` runs."""
    agent: Own[Annotated[Code | None, Trait.CODE]] = None
    """[Your own program](agents.md), which calls the model through OpenAI's or Anthropic's API."""
    max_turns: Own[Annotated[Count, _ONE_TURN]] = 10
    """Replies in an episode, or an agent's calls."""
    env_timeout_s: Own[Free[Annotated[Positive, _ONE_TURN]]] = 60.0
    """For one `reset`, `step` or round of tool calls, and for an agent between its calls. Waiting
    for a CPU core doesn't count."""

    # Sampling
    engine: Free[Literal["auto", "vllm", "transformers"]] = "auto"
    """`auto` is vLLM where it can run, and says why not. On a GPU, a broken vLLM is an error."""
    engine_args: Free[dict[str, Any]] = {}
    """For vLLM's `EngineArgs`. Those that another key sets, or that change the distribution
    that is sampled, are refused."""
    prompts_per_iteration: Count = 8
    """Groups in an iteration, over all runners and learners."""
    num_generations: Count = 8
    """Completions in a group: at least 2, unless there is a teacher."""
    max_prompt_length: Own[Count | None] = None
    """By default what the context leaves. Longer prompts are counted and passed over, never cut.
    Setting it saves engine memory."""
    max_completion_length: Own[Count] = 256
    """Tokens in one reply."""
    temperature: Annotated[Temperature, Limits(TEMPERATURES)] = 1.0
    """The learner's log-probs use it too."""
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    """The learner's log-probs use this filter too, and the next two."""
    top_k: Natural | None = 0
    """0 is off. The model's own generation config is ignored, but for its end tokens."""
    min_p: Annotated[Float, Field(ge=0, le=1)] | None = 0.0
    """Leaves out tokens below this share of the likeliest one's probability."""
    stop: Own[Several[Text] | None] = None
    """Strings that end a reply, and stay in it."""
    prompt_selection: Free[Annotated[Literal["shuffle", "adaptive"], _NO_CHOICE]] = "shuffle"
    """`adaptive` [skips the rows](data.md#choosing-rows) whose rewards would likely be equal."""
    dynamic_sampling_rounds: Natural = 0
    """How many times an iteration replaces groups whose rewards are all equal."""
    dynamic_sampling_reward: Own[Annotated[Text | None, _NO_FILTER]] = None
    """The function, or `env`, whose scores must differ for these two; by default the whole
    reward."""

    # Update
    lr: Free[Annotated[NonNegative | Auto, _ONLY_WARM_UP]] = "auto"
    """AdamW's learning rate. `auto` is 1e-6, or 1e-4 with LoRA. A resumed run keeps its own."""
    optim: Free[Literal["adamw", "adamw_8bit"]] = "adamw"
    """`adamw_8bit` holds Adam's state in 2 bytes a parameter, in place of 8."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall to 0 at `iterations`. A warm-up has a schedule of its own, of the
    same kind."""
    warmup_steps: Natural = 0
    """Optimizer steps over which the rate rises."""
    weight_decay: NonNegative = 0.0
    """It isn't applied to biases and norms."""
    adam_beta1: Fraction = 0.9
    """The decay of the gradient's running mean."""
    adam_beta2: Fraction = 0.999
    """The decay of its square's."""
    grad_clip: Positive | None = 1.0
    """The largest norm of a step's gradient."""
    loss_type: Annotated[Code, Trait.CODE] = "dapo"
    """One of the [losses](losses.md) `dapo`, `grpo`, `dr_grpo`, `cispo` and `sapo`, or your own."""
    advantage_fn: Annotated[Code | None, Trait.CODE] = None
    """A function in place of the group-relative advantage."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], _OWN_ADVANTAGE, _GDPO] = "group"
    """Whose standard deviation advantages are divided by."""
    multi_objective_aggregation: Annotated[
        Literal["sum_then_normalize", "normalize_then_sum"], _OWN_ADVANTAGE
    ] = "sum_then_normalize"
    """The second is GDPO, which [normalises each reward on its own](losses.md#several-rewards)."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` is GSPO."""
    epsilon: Annotated[Fraction, _NO_LOW_CLIP] = 0.2
    """The ratio is clipped below 1 - `epsilon`."""
    epsilon_high: Annotated[NonNegative | None, _NO_CLIP] = None
    """And above 1 + this; by default `epsilon`. Under `cispo` it is the cap, by default 5."""
    beta: NonNegative = 0.0
    """The weight of the KL to the starting model, or to the one that a warm-up ends with. Without
    LoRA, that takes a frozen copy."""
    entropy_coef: Float = 0.0
    """This times the mean entropy of the trained tokens is taken off the loss."""
    mask_truncated_completions: bool = False
    """Trains on no completion that reached `max_completion_length`."""
    sampler_correction: bool = True
    """Weighs each token by the learner's probability over the sampler's."""
    sampler_correction_cap: Annotated[Float, Field(ge=1), _UNCORRECTED] = 3.0
    """Where that weight is truncated, or above which it is masked."""
    sampler_correction_mode: Annotated[
        Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"], _UNCORRECTED
    ] = "token_truncate"
    """Whether the weight is a token's or a completion's, and whether the cap
    [truncates or masks](losses.md#stale-samples) it."""
    off_policy_mask_threshold: NonNegative | None = None
    """Leaves out negative advantages in a completion whose log-probs have fallen below the
    sampler's by more than this, on average."""
    max_logprob_gap: Free[Positive | None] = None
    """The run stops if sampler and learner differ by more, on average, on the same weights. By
    default 0.02 in fp32 and 0.25 in bf16, divided by a temperature below 1."""
    num_epochs: Count = 1
    """Passes over an iteration's batch."""
    minibatch_size: Count | None = None
    """Completions in an optimizer step, in whole groups; by default all."""
    max_tokens_per_microbatch: Free[Count | None] = None
    """Bounds a learner's memory, and doesn't change the update. By default 4,096 on a CPU, and
    what fits a GPU, up to 16,384. A longer sample goes alone."""
    gradient_checkpointing: Free[bool] = False
    """Recomputes layers, to save memory. A run that needs it turns it on by itself."""
    share_prefixes: Free[bool] = True
    """`false` trains on padded batches, and compiles nothing."""

    # Evaluation
    evaluation_interval: Free[Natural | None] = None
    """In iterations. Each uses the same prompts and seeds, and leaves training as it was. A run
    with an `eval_dataset` also evaluates after its last iteration, unless this is 0."""
    eval_on_start: Free[bool | None] = None
    """Evaluates before the first iteration, so that the report can show before and after. By
    default a run does if it evaluates after its last."""
    metric_for_best_model: Free[Annotated[Text | None, Trait.VERBATIM]] = None
    """One of an evaluation's metrics, such as `reward` or `pass@1`. The model that has done best by
    it is [kept in `best/`](storage.md#the-best-model)."""
    greater_is_better: Free[Annotated[bool | None, _NO_BEST]] = None
    """By default true, unless that metric's name ends in `loss` or `kl`."""
    num_generations_eval: Own[Free[Annotated[Count, _NO_EVALUATION]]] = 1
    """Completions for each prompt."""
    eval_temperature: Own[
        Free[Annotated[Literal[0] | Temperature | None, _GREEDY_TOO, _NO_EVALUATION]]
    ] = None
    """By default 0 for one completion, and `temperature` for several or for a teacher alone."""
    max_eval_prompts: Own[Free[Annotated[Count | None, _NO_EVALUATION]]] = None
    """For each set. An env without a dataset plays 100 by default."""
    pass_reward: Own[Free[Text | None]] = None
    """The function that pass@k and the report's solved rows go by; by default the whole reward."""
    pass_threshold: Own[Free[Float]] = 1.0
    """The score that passes."""

    # Scale
    total_gpus: Free[Natural | Literal["all"] | None] = None
    """The GPUs that the plan may [lay out](gpus.md#sizing). The keys below win where they are
    set. By default `all` on a Ray that Cohort starts, and else two at most."""
    num_env_runners: Free[Natural | Auto] = "auto"
    """[Actors](clusters.md) that sample. 0 is in this process; `auto` is 0 without GPUs."""
    num_learners: Free[Natural | Auto] = "auto"
    """Actors that train. 0 is in this process; `auto` is 0 without GPUs."""
    num_gpus_per_env_runner: Free[Annotated[Natural | Auto, _RUNNER_GPUS]] = "auto"
    """More than 1 is tensor parallelism, on one node. `auto` follows from `total_gpus`."""
    num_gpus_per_learner: Free[Annotated[ZeroOrOne | Auto, _LEARNER_GPUS]] = "auto"
    """`auto` is 1 if the cluster has any."""
    num_cpus_per_env_runner: Free[Positive | Auto] = "auto"
    """Cores reserved, and threads used. `auto` reserves a quarter of one, and uses a fair share.
    On a CPU, vLLM keeps the number of threads that it first had in a process."""
    num_cpus_per_learner: Free[Positive | Auto] = "auto"
    """Cores reserved, and threads used, with the same `auto`."""
    share_gpus: Free[bool | Auto] = "auto"
    """An engine and a learner take turns on each GPU. `auto` does so when there are too few, or
    when `total_gpus` is faster that way."""
    offload_optimizer: Free[bool] = False
    """Keeps Adam's state in host memory between updates. A run that needs it turns it on by
    itself."""
    parallelism: Free[Literal["auto", "ddp", "fsdp"]] = "auto"
    """`auto` shards if the learner would fill half a GPU, or not fit it."""
    context_parallel_size: Free[Count | Auto] = "auto"
    """Learners that [share each micro-batch's tokens](gpus.md#long-samples). `auto` is 1 unless the
    longest sample doesn't fit otherwise."""
    weight_transport: Free[Literal["auto", "object_store", "ipc", "nccl"]] = "auto"
    """How weights or an adapter reach the engines. `ipc` hands a full model's weights to vLLM on
    the GPUs that it shares with the learners, and `nccl` is for vLLM on GPUs of its own. `auto` is
    `ipc` where that applies and the system allows it, and otherwise `object_store`."""
    max_staleness: Free[Natural] = 0
    """How many iterations sampling may run ahead of the update."""
    max_groups_per_env_runner: Free[Count] = 128
    """In progress at once."""
    stall_timeout_s: Free[Positive] = 600.0
    """A runner that makes no progress for this long is replaced. Waiting for a reward function
    or an env, within its own time limit, counts as progress."""
    startup_timeout_s: Free[Positive] = 1800.0
    """For getting resources, and for loading an engine."""
    max_failures: Free[Natural] = 3
    """Recoveries in a row, with no new iteration between them. Those of different runners, on
    different tasks, don't add up."""

    # Run
    iterations: Free[Natural | None] = None
    """Those after any warm-up; by default one pass over `dataset`. With 0, the run only trains on
    its `demonstrations`."""
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    """For the order of rows, sampling, envs and a new adapter."""
    output_dir: Free[Annotated[Text | None, Trait.FOLDER]] = None
    """A local or mounted folder for [the run](storage.md). `cohort train` defaults to
    `runs/<config's name>`; Python then stores nothing."""
    checkpoint_dir: Free[Annotated[Text | None, Trait.FOLDER]] = None
    """A folder or a `pyarrow.fs` address such as `s3://`; by default in `output_dir`."""
    checkpoint_interval: Free[Natural | None] = 50
    """In iterations. A run also saves when it ends or is stopped."""
    checkpoint_interval_s: Free[Positive | None] = 900.0
    """It also saves after the first iteration that ends this long after its last checkpoint."""
    save_total_limit: Free[Count | None] = 2
    """Checkpoints kept, or `null` for all."""
    save_precision: Exported[Free[Literal["auto", "fp32", "bf16"]]] = "auto"
    """Of [saved models](storage.md#saved-models). `auto` is what the run computed in."""
    report_to: Free[Several[Literal["tensorboard", "wandb", "mlflow"]]] = []
    """The [trackers](metrics.md#trackers) that also get the metrics."""
