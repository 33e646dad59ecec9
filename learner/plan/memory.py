"""What a run will take on each GPU, worked out before anything loads."""

from dataclasses import dataclass

import torch

from env_runners.weights.anatomy import kv_bytes_per_token
from learner.plan.placement import Placement
from learner.plan.plan import Plan
from rewards.errors import InputError

GIB = 1 << 30
OVERHEAD = GIB  # a process's CUDA context and kernels
ENGINE_WORKSPACE = GIB  # activations and CUDA graphs
MAX_ENGINE_SHARE = 0.9

DEFAULT_TOKENS = {"cpu": 4096, "cuda": 16_384}
MIN_TOKENS = 512


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device."""

    learner_idle: int  # what it holds while an engine on the same GPU is awake
    learner_updating: int  # without activations
    activations_per_token: int
    engine: int  # with cache for one sequence of the longest kind


@dataclass(frozen=True)
class Budget:
    estimate: Estimate
    sharded: bool
    max_tokens: int
    engine_share: float

    def __str__(self) -> str:
        e = self.estimate
        return (
            f"learner {_gib(e.learner_updating)} plus about "
            f"{_gib(e.activations_per_token * self.max_tokens)} for a micro-batch of "
            f"{self.max_tokens} tokens{', sharded' * self.sharded}; "
            f"engine at least {_gib(e.engine)}"
        )


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def estimate(plan: Plan, placement: Placement, sharded: bool) -> Estimate:
    settings, model = plan.settings, plan.model
    width = 4 if settings.precision == "fp32" else 2
    if not placement.learners.gpus:
        width = model.spec.dtype(torch.device("cpu")).itemsize
    trained = model.trained_parameters
    frozen = model.parameters - trained
    frozen += model.parameters if settings.beta and not model.spec.lora else 0
    weights, adam, gradients = 4 * trained + width * frozen, 8 * trained, 4 * trained
    # Unsharded, the bf16 copies of the weights are kept for the backward pass.
    casts = 2 * trained if width == 2 and not (sharded or settings.gradient_checkpointing) else 0
    shards = placement.learners.actors if sharded else 1

    text = model.config.get_text_config()
    inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    layer = width * (4 * (inner if isinstance(inner, int) else max(inner)) + 14 * text.hidden_size)
    kept = layer if placement.learners.gpus else layer // 2  # See `core.recomputing`.
    kept = 4 * text.hidden_size if settings.gradient_checkpointing else kept
    engine = width * model.parameters + kv_bytes_per_token(model.config, width) * plan.context
    return Estimate(
        learner_idle=(weights + (0 if settings.offload_optimizer else adam)) // shards,
        learner_updating=(weights + adam + gradients) // shards + casts,
        activations_per_token=layer + kept * text.num_hidden_layers,
        engine=engine // max(1, placement.runners.gpus),
    )


def budget(
    plan: Plan, placement: Placement, runner_gpu: int | None, learner_gpu: int | None
) -> Budget:
    """Fits a run to GPUs of the given sizes, which are None on CPUs or where unknown."""
    settings = plan.settings
    overhead = OVERHEAD * (2 if placement.shared else 1)
    sharded = settings.parallelism == "fsdp"
    if settings.parallelism == "auto" and placement.learners.actors > 1 and learner_gpu:
        sharded = estimate(plan, placement, False).learner_updating > learner_gpu / 2
    sizes = estimate(plan, placement, sharded)

    tokens = DEFAULT_TOKENS["cuda" if placement.learners.gpus else "cpu"]
    if learner_gpu:
        room = learner_gpu - overhead - sizes.learner_updating
        least = settings.max_tokens_per_microbatch or MIN_TOKENS
        if room < sizes.activations_per_token * MIN_TOKENS:
            remedies = ["set lora_rank"] * (not plan.model.spec.lora)
            remedies += ["set beta to 0"] * bool(settings.beta and not plan.model.spec.lora)
            remedies += ["raise num_learners, with parallelism: fsdp", "use a smaller model_id"]
            raise InputError(
                f"The learner won't fit: weights, gradients and optimizer state take "
                f"{_gib(sizes.learner_updating)} of a {_gib(learner_gpu)} GPU, which leaves too "
                f"little to compute with. To make room, {', or '.join(remedies)}."
            )
        # The estimate is rough, so a default keeps well inside it and a choice may well exceed it.
        if room < sizes.activations_per_token * least / 2:
            raise InputError(
                f"A micro-batch won't fit: {least} tokens take about "
                f"{_gib(sizes.activations_per_token * least)}, and {_gib(room)} is left. Lower "
                "max_tokens_per_microbatch, or set gradient_checkpointing."
            )
        tokens = max(MIN_TOKENS, min(tokens, int(0.6 * room / sizes.activations_per_token)))

    share = MAX_ENGINE_SHARE
    if runner_gpu:
        # Adam's state appears only at the first step, so what is free at the start would mislead.
        share -= (sizes.learner_idle + OVERHEAD) / runner_gpu if placement.shared else 0
        share = settings.engine_args.get("gpu_memory_utilization", share)
        if share * runner_gpu < sizes.engine + ENGINE_WORKSPACE:
            remedy = "set offload_optimizer or lora_rank" if placement.shared else None
            raise InputError(
                f"The engine won't fit: its weights and the cache for one sequence of "
                f"{plan.context} tokens take {_gib(sizes.engine + ENGINE_WORKSPACE)}, and it can "
                f"have {_gib(max(0, share * runner_gpu))} of a {_gib(runner_gpu)} GPU. Lower "
                f"max_prompt_length, or {remedy or 'raise num_gpus_per_env_runner'}."
            )
    return Budget(sizes, sharded, settings.max_tokens_per_microbatch or tokens, share)
