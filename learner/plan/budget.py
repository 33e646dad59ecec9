"""Fits a run to its GPUs: turns on what it takes, or says what would."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from env_runners.weights.models import DTYPES
from learner.plan.memory import GIB, Footprint, Workload, engine_bytes, gib
from learner.plan.placement import Placement, Role
from rewards.errors import InputError

OVERHEAD = GIB  # a process's CUDA context and kernels
ENGINE_WORKSPACE = GIB  # activations and CUDA graphs
MAX_ENGINE_SHARE = 0.9
# Of the room for activations. The rest is for the gaps that torch's allocator leaves.
MICROBATCH_SHARE = 0.8

# On a CPU, twice as many are no faster and take more memory.
DEFAULT_TOKENS = {"cpu": 4096, "cuda": 16_384}
MIN_TOKENS = 512


class Card(NamedTuple):
    memory: int
    has_bf16: bool = True


class WontFit(InputError):
    """The run needs more memory than its GPUs have."""


@dataclass(frozen=True)
class Budget:
    learner: Footprint
    max_tokens: int
    offloads: bool  # Adam's state, between updates
    parks: bool  # the frozen weights, likewise
    engine: float  # bytes on each of its GPUs, without a cache
    engine_share: float
    cache_tokens: int | None  # that the share leaves room for

    @property
    def sharded(self) -> bool:
        return self.learner.shards > 1

    def __str__(self) -> str:
        measures = {
            "sharded": self.sharded,
            "recomputing layers": self.learner.recomputes,
            "Adam's state on the host between updates": self.offloads,
            "frozen weights on the host between updates": self.parks,
        }
        peak = self.learner.peak(max(self.max_tokens, self.learner.work.longest))
        cache = f" and a cache of {self.cache_tokens:,} tokens" if self.cache_tokens else ""
        return (
            f"learner up to {gib(peak)} with micro-batches of {self.max_tokens} tokens"
            f"{''.join(f', {name}' for name, on in measures.items() if on)}; "
            f"engine {gib(self.engine)}{cache}"
        )


def budget(
    work: Workload, placement: Placement, runner_card: Card | None, learner_card: Card | None
) -> Budget:
    """A card is None where it is unknown, and is ignored for a side that runs on CPUs."""
    settings, learners = work.settings, placement.learners
    if settings.gradient_checkpointing and not work.shape.layers:
        raise InputError(f"gradient_checkpointing: {work.model.model_id} doesn't support it.")
    shards = learners.actors if settings.parallelism == "fsdp" else 1
    width = _width(work, learners, learner_card)
    learner = Footprint(work, width, bool(learners.gpus), shards, settings.gradient_checkpointing)
    tokens = (
        settings.max_tokens_per_microbatch or DEFAULT_TOKENS["cuda" if learners.gpus else "cpu"]
    )
    if learner_card and learners.gpus:
        learner, tokens = _fit_learner(learner, tokens, placement, learner_card)

    width, gpus = _width(work, placement.runners, runner_card), max(1, placement.runners.gpus)
    engine = engine_bytes(work, width) / gpus
    plain = Budget(
        learner, tokens, settings.offload_optimizer, False, engine, MAX_ENGINE_SHARE, None
    )
    if runner_card is None or not placement.runners.gpus:
        return plain
    return _fit_engine(plain, width * work.shape.cache / gpus, placement.shared, runner_card)


def _width(work: Workload, role: Role, card: Card | None) -> int:
    if role.gpus and work.model.precision == "auto":
        return DTYPES["fp32" if card and not card.has_bf16 else "bf16"].itemsize
    return work.model.dtype(torch.device("cpu")).itemsize


def _fit_learner(
    learner: Footprint, tokens: int, placement: Placement, card: Card
) -> tuple[Footprint, int]:
    work, settings, count = learner.work, learner.work.settings, placement.learners.actors
    room = card.memory - OVERHEAD * (2 if placement.shared else 1)
    least = max(work.longest, settings.max_tokens_per_microbatch or MIN_TOKENS)
    crowded = learner.state > card.memory / 2 or learner.peak(least) > room
    if crowded and settings.parallelism == "auto" and count > 1 and not work.model.four_bit:
        learner = min(learner, replace(learner, shards=count), key=lambda one: one.peak(least))
    if learner.peak(least) > room and work.shape.layers:
        learner = replace(learner, recomputes=True)
    if (peak := learner.peak(least)) > room:
        raise WontFit(
            f"The learner won't fit: it takes {gib(learner.state)} for weights, gradients and "
            f"optimizer state, and {gib(peak)} with a micro-batch of {least} tokens, where it can "
            f"have {gib(room)} of a {gib(card.memory)} GPU. To make room, "
            f"{', or '.join(_remedies(learner, room, least))}."
        )
    allowed = learner.state + MICROBATCH_SHARE * (room - learner.state)
    fitting = bisect_right(range(1, tokens + 1), allowed, key=learner.peak)
    return learner, min(tokens, max(least, fitting))


def _remedies(learner: Footprint, room: float, least: int) -> list[str]:
    work, settings, full = learner.work, learner.work.settings, not learner.work.model.lora
    key = "max_completion_length" if least == work.longest else "max_tokens_per_microbatch"
    helps = {
        f"lower {key}": learner.peak(MIN_TOKENS) <= room,
        "set lora_rank": full,
        "set optim: adamw_8bit": full and settings.optim == "adamw",
        "set beta to 0": full and settings.beta,
        "set load_in_4bit": not full and not work.model.four_bit,
        "shard it over more GPUs, with total_gpus or num_learners": not work.model.four_bit,
        "use a smaller teacher_model_id": work.teacher,
        "use a smaller model_id": True,
    }
    return [remedy for remedy, helpful in helps.items() if helpful]


def _fit_engine(plain: Budget, per_token: float, shared: bool, card: Card) -> Budget:
    """On a shared GPU, the learner moves as little to the host as gives the engine enough."""
    learner, work, settings = plain.learner, plain.learner.work, plain.learner.work.settings
    # FSDP keeps views of its shards, so those can't be swapped for copies.
    can_park = bool(learner.frozen) and not plain.sharded
    options = []
    for offloads, parks in (
        (plain.offloads, False),
        (True, False),
        (plain.offloads, can_park),
        (True, can_park),
    ):
        idle = learner.weights + learner.optimizer * (not offloads) + learner.frozen * (not parks)
        share = MAX_ENGINE_SHARE - ((idle + OVERHEAD) / card.memory if shared else 0)
        share = settings.engine_args.get("gpu_memory_utilization", share)
        cache = int((share * card.memory - ENGINE_WORKSPACE - plain.engine) / max(1, per_token))
        one = replace(plain, offloads=offloads, parks=parks, engine_share=share, cache_tokens=cache)
        options.append((cache, one))
    most = max(cache for cache, _ in options)
    if most < work.context:
        needed = plain.engine + ENGINE_WORKSPACE + per_token * work.context
        remedies = ["lower max_prompt_length"] * (most > settings.max_completion_length)
        if not work.model.four_bit:
            remedies += ["raise num_gpus_per_env_runner", "set load_in_4bit with lora_rank"]
        raise WontFit(
            f"The engine won't fit: its weights and the cache for one sequence of {work.context} "
            f"tokens take {gib(needed)}, and it can have {gib(max(0, share * card.memory))} of a "
            f"{gib(card.memory)} GPU. To make room, "
            f"{', or '.join([*remedies, 'use a smaller model_id'])}."
        )
    one_group = settings.num_generations * work.longest
    return next(one for cache, one in options if cache >= min(most, max(work.context, one_group)))
