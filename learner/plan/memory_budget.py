"""Fits a run to its GPUs and their hosts by sharding, recomputing and offloading, or refuses it."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from env_runners.models.loading import DTYPES
from learner.plan.context_sizes import context_sizes
from learner.plan.engine_memory import EngineFootprint
from learner.plan.host_memory import USABLE, Host, HostUse, host_use
from learner.plan.memory_estimate import GIB, LearnerMemory, Workload, gib
from learner.plan.placement import Placement, Role
from learner.plan.step_time import step_time, transport
from rewards.base.errors import InputError

OVERHEAD = GIB  # a process's CUDA context and kernels
CONTEXT = OVERHEAD // 2  # the part of it that is taken before any kernel has run
MAX_ENGINE_SHARE = 0.9
# Of the memory left for activations. The rest is for fragmentation in torch's allocator.
MICROBATCH_SHARE = 0.8

# On a CPU, twice as many are no faster and take more memory.
DEFAULT_TOKENS = {"cpu": 4096, "cuda": 16_384}
MIN_TOKENS = 512


class GpuInfo(NamedTuple):
    memory: int
    has_bf16: bool = True
    host: Host | None = None


class DoesNotFit(InputError):
    """The run needs more memory than its GPUs or their hosts have."""


@dataclass(frozen=True)
class MemoryBudget:
    placement: Placement
    learner: LearnerMemory
    max_tokens: int
    engine: EngineFootprint
    gpu_infos: tuple[GpuInfo | None, GpuInfo | None]  # a runner's and a learner's
    deltas: bool = False  # whether a sync sends only what has changed

    @property
    def sharded(self) -> bool:
        return self.learner.shards > 1

    @property
    def context_sizes(self) -> list[int]:
        """The planned `context_parallel_size`, and the larger ones that the run may take."""
        return _sizes_from(self.learner, self.placement)

    @property
    def step_s(self) -> float:
        return step_time(self.placement, self.learner, self.engine, self.max_tokens)

    @property
    def host(self) -> HostUse:
        """Host memory on the runners' node or the learners', whichever has less to spare."""
        first, second = (gpu_info.host if gpu_info else None for gpu_info in self.gpu_infos)
        both, nodes = self.placement, [(self.placement, first or second)]
        if first and second and first != second:  # Each side has nodes of its own kind.
            runners, learners = (role._replace(gpus=0) for role in (both.runners, both.learners))
            nodes = [
                (replace(both, learners=learners), first),
                (replace(both, runners=runners), second),
            ]
        uses = (
            host_use(placed, self.learner, self.engine, host, self.deltas) for placed, host in nodes
        )
        return max(uses, key=lambda use: use.total / (use.host.memory if use.host else 1))

    def __str__(self) -> str:
        learner, engine = self.learner, self.engine
        savings = {
            "sharded": self.sharded,
            "recomputing layers": learner.recomputes,
            f"{learner.context} learners sharing each micro-batch": learner.context > 1,
            "Adam's state on the host between updates": learner.offloads,
            "frozen weights on the host between updates": learner.offloads_frozen,
        }
        peak = learner.peak(max(self.max_tokens, learner.longest))
        text = (
            f"learner up to {gib(peak)} with micro-batches of {self.max_tokens} tokens"
            f"{''.join(f', {name}' for name, on in savings.items() if on)}"
        )
        if self.placement.has_engine:
            text += f"; engine {gib(engine.weights)}"
        if engine.gpu_memory:
            text += f" and a cache of {gib(engine.cache)}, for {engine.concurrency:,} of the "
            text += "longest samples at once"
        if self.deltas:
            text += "; syncs send only the values that change"
        if self.placement.gpus:
            text += f"; in a node's host memory {self.host}"
            if (more := self.host.checkpoint) >= GIB:
                text += f", and {gib(more)} more if there is room, to save in the background"
        return text


def budget(
    work: Workload, placement: Placement, runner_gpu: GpuInfo | None, learner_gpu: GpuInfo | None
) -> MemoryBudget:
    """Chooses, among the ways to offload that fit, the one with the shortest estimated step.

    A GPU is None if it is unknown, and is ignored for a role that runs on CPUs.
    """
    runner_gpu = runner_gpu if placement.runners.gpus else None
    learner_gpu = learner_gpu if placement.learners.gpus else None
    learner, tokens = _fit_learner(work, placement, learner_gpu)
    gpus = runner_gpu, learner_gpu
    options = [
        MemoryBudget(placement, one, tokens, _engine(one, placement, runner_gpu), gpus)
        for one in _offload_options(learner, placement.shared and runner_gpu is not None)
    ]
    on_gpu = [option for option in options if not _engine_problem(option)]
    if not on_gpu:
        raise DoesNotFit(_engine_problem(options[-1]))
    if not (fitting := [option for option in on_gpu if option.host.fits]):
        raise DoesNotFit(_host_problem(min(on_gpu, key=lambda option: option.host.total)))
    best = min(fitting, key=lambda option: option.step_s)
    with_deltas = replace(best, deltas=_can_send_deltas(best))
    return with_deltas if with_deltas.host.fits else best


def _can_send_deltas(option: MemoryBudget) -> bool:
    """Whether bf16 weights go through the object store. In fp32 nearly every value changes."""
    placement, work = option.placement, option.learner.work
    in_full = placement.runners.actors and not work.model.lora and option.engine.width == 2
    return bool(in_full) and transport(placement, option.engine) == "object_store"


def within_free_memory(planned: MemoryBudget, free: int) -> MemoryBudget:
    """Fits the learner again, to the memory measured as `free` beside the sleeping engine."""
    gpu_info, capacity = planned.gpu_infos[1], free + CONTEXT - OVERHEAD
    if gpu_info is None or capacity >= _learner_capacity(planned.placement, gpu_info):
        return planned
    where = (
        f"where it can have only {gib(max(0, capacity))} of a {gib(gpu_info.memory)} GPU. "
        "The engine, which is asleep, and any other processes hold "
        f"{gib(gpu_info.memory - free - CONTEXT)} of it"
    )
    remedies = ["end those processes"]
    remedies += ["set enforce_eager under engine_args"] * planned.engine.is_vllm
    learner, tokens = _fit_micro_batch(
        planned.learner, planned.context_sizes, capacity, where, remedies
    )
    return replace(planned, learner=learner, max_tokens=tokens)


def _width(work: Workload, role: Role, gpu_info: GpuInfo | None) -> int:
    if role.gpus and work.model.precision == "auto":
        return DTYPES["fp32" if gpu_info and not gpu_info.has_bf16 else "bf16"].itemsize
    return work.model.dtype(torch.device("cpu")).itemsize


def _fit_learner(
    work: Workload, placement: Placement, gpu_info: GpuInfo | None
) -> tuple[LearnerMemory, int]:
    """Returns a learner that fits its GPU during an update, and its micro-batch size."""
    settings, role = work.settings, placement.learners
    if settings.gradient_checkpointing and not work.shape.layers:
        raise InputError(f"gradient_checkpointing: {work.model.model_id} doesn't support it.")
    learner = LearnerMemory(
        work,
        _width(work, role, gpu_info),
        on_gpu=bool(role.gpus),
        shards=role.actors if settings.parallelism == "fsdp" else 1,
        recomputes=settings.gradient_checkpointing,
        offloads=settings.offload_optimizer,
        context=context_sizes(work, role.actors)[0],
    )
    if gpu_info is None:
        return learner, _wanted_tokens(learner)
    capacity, least = _learner_capacity(placement, gpu_info), _min_tokens(learner)
    crowded = learner.state > gpu_info.memory / 2 or learner.peak(least) > capacity
    if crowded and settings.parallelism == "auto" and role.actors > 1 and not work.model.four_bit:
        sharded = replace(learner, shards=role.actors)
        learner = min(learner, sharded, key=lambda one: one.peak(least))
    where = f"where it can have {gib(capacity)} of a {gib(gpu_info.memory)} GPU"
    return _fit_micro_batch(learner, _sizes_from(learner, placement), capacity, where)


def _sizes_from(learner: LearnerMemory, placement: Placement) -> list[int]:
    sizes = context_sizes(learner.work, placement.learners.actors)
    return [size for size in sizes if size >= learner.context]


def _learner_capacity(placement: Placement, gpu_info: GpuInfo) -> int:
    return gpu_info.memory - OVERHEAD * (2 if placement.shared else 1)


def _wanted_tokens(learner: LearnerMemory) -> int:
    given = learner.work.settings.max_tokens_per_microbatch
    return given or DEFAULT_TOKENS["cuda" if learner.on_gpu else "cpu"]


def _min_tokens(learner: LearnerMemory) -> int:
    return max(learner.longest, learner.work.settings.max_tokens_per_microbatch or MIN_TOKENS)


def _fit_micro_batch(
    given: LearnerMemory,
    sizes: Sequence[int],
    capacity: float,
    where: str,
    remedies: Sequence[str] = (),
) -> tuple[LearnerMemory, int]:
    """Recomputes layers if it must, and only then has more learners share a sample."""
    recomputing = sorted({given.recomputes, given.recomputes or bool(given.work.shape.layers)})
    ways = [replace(given, context=n, recomputes=on) for n in sizes for on in recomputing]
    learner = next((way for way in ways if way.peak(_min_tokens(way)) <= capacity), ways[-1])
    least, tokens = _min_tokens(learner), _wanted_tokens(learner)
    if (peak := learner.peak(least)) > capacity:
        shared = f" for each of {learner.context} learners" * (learner.context > 1)
        raise DoesNotFit(
            f"The learner won't fit: it takes {gib(learner.state)} for weights, gradients and "
            f"optimizer state, and {gib(peak)} with a micro-batch of {least} tokens{shared}, "
            f"{where}. "
            + _advice(dict.fromkeys(remedies, True) | _learner_remedies(learner, capacity, least))
        )
    allowed = learner.state + MICROBATCH_SHARE * (capacity - learner.state)
    fitting = bisect_right(range(1, tokens + 1), allowed, key=learner.peak)
    return learner, min(tokens, max(least, fitting))


def _advice(remedies: Mapping[str, object]) -> str:
    """Words the remedies whose value is true, and the one that always helps."""
    helpful = [remedy for remedy, helps in remedies.items() if helps]
    return f"To make room, {', or '.join([*helpful, 'use a smaller model_id'])}."


def _learner_remedies(learner: LearnerMemory, capacity: float, least: int) -> dict[str, object]:
    work, settings, full = learner.work, learner.work.settings, not learner.work.model.lora
    key = "max_completion_length" if least == learner.longest else "max_tokens_per_microbatch"
    return {
        f"lower {key}": learner.peak(MIN_TOKENS) <= capacity,
        "leave context_parallel_size to the plan": settings.context_parallel_size != "auto",
        "set lora_rank": full,
        "set optim: adamw_8bit": full and settings.optim == "adamw",
        "set beta to 0": full and settings.beta,
        "set load_in_4bit": not full and not work.model.four_bit,
        "shard it over more GPUs, with total_gpus or num_learners": not work.model.four_bit,
        "use a smaller teacher_model_id": work.teacher,
    }


def _offload_options(learner: LearnerMemory, shared: bool) -> list[LearnerMemory]:
    """Lists the ways to offload while the engine samples. The last offloads the most."""
    # FSDP keeps views of its shards, so those can't be swapped for copies.
    can_offload_frozen = shared and bool(learner.frozen) and learner.shards == 1
    return [
        replace(learner, offloads=offloads, offloads_frozen=offloads_frozen)
        for offloads_frozen in sorted({False, can_offload_frozen})
        for offloads in sorted({learner.offloads, learner.offloads or shared})
    ]


def _engine(
    learner: LearnerMemory, placement: Placement, gpu_info: GpuInfo | None
) -> EngineFootprint:
    work, role, share = learner.work, placement.runners, MAX_ENGINE_SHARE
    if gpu_info and placement.shared:
        share -= (learner.idle + OVERHEAD) / gpu_info.memory
    share = work.settings.engine_args.get("gpu_memory_utilization") or share
    memory = gpu_info.memory if gpu_info else None
    return EngineFootprint(work, _width(work, role, gpu_info), max(1, role.gpus), memory, share)


def _engine_problem(option: MemoryBudget) -> str | None:
    engine, work = option.engine, option.engine.work
    if (memory := engine.gpu_memory) is None:
        return None
    if engine.cache < engine.least_cache:
        shortest = engine.least_cache - engine.sequence_bytes(work.context)
        shortest += engine.sequence_bytes(work.settings.max_completion_length)
        remedies = {
            "lower max_prompt_length": engine.cache > shortest,
            "raise num_gpus_per_env_runner": not work.model.four_bit,
            "set load_in_4bit with lora_rank": not work.model.four_bit,
        }
        return (
            f"The engine won't fit: its weights and the cache for one sequence of {work.context} "
            f"tokens take {gib(engine.weights + engine.workspace + engine.least_cache)}, and it "
            f"can have {gib(max(0, engine.weights + engine.workspace + engine.cache))} of a "
            f"{gib(memory)} GPU. {_advice(remedies)}"
        )
    kept = option.learner.idle + OVERHEAD
    if option.placement.shared and engine.share * memory + kept > memory:
        return (
            f"engine_args: gpu_memory_utilization is {engine.share:g}, but the learner keeps "
            f"{gib(kept)} of the same {gib(memory)} GPU while the engine samples. Remove it."
        )
    return None


def _host_problem(option: MemoryBudget) -> str:
    use, learner, work = option.host, option.learner, option.learner.work
    remedies = {
        "give the machine or its container more memory": True,
        "set offload_optimizer to false": work.settings.offload_optimizer,
        "set optim: adamw_8bit": learner.offloads and work.settings.optim == "adamw",
        "set lora_rank": not work.model.lora,
        "set load_in_4bit": work.model.lora and not work.model.four_bit,
        "give engines and learners GPUs of their own": option.placement.shared,
    }
    return (
        f"The run won't fit in host memory (RAM): a node would hold {use}, and Ray kills "
        f"processes above {USABLE:.0%}. {_advice(remedies)}"
    )
