"""Estimates how long an iteration takes, to choose among layouts and ways to offload."""

import math

from learner.plan.engine_memory import EngineFootprint
from learner.plan.memory_estimate import LearnerMemory
from learner.plan.placement import Placement

# Choices are only compared, so round numbers for one large GPU do for all GPUs.
FLOPS = 4e14
# Bytes a second: within a GPU, between two, to pinned host memory, and through the object store.
MEMORY_RATE, LINK_RATE, HOST_RATE, STORE_RATE = 2e12, 1e11, 1e10, 2e9
LAYER_S, EXCHANGE_S = 5e-5, 4e-5  # in a decoding step, and more with tensor parallelism
SLEEP_S = 1.0  # to unmap an engine's memory and map it again


def step_time(
    placement: Placement, learner: LearnerMemory, engine: EngineFootprint, max_tokens: int
) -> float:
    """Estimates the seconds of an iteration in which every completion runs to its limit."""
    if (settings := learner.work.settings).iterations == 0:
        samples = math.ceil(settings.demonstration_batch_size / _data_ranks(placement, learner))
        return _optimizer_step_time(placement, learner, samples * learner.work.longest, max_tokens)
    sampling = _sampling_time(placement, engine)
    if not placement.learners.gpus:
        return sampling
    update = _update_time(placement, learner, max_tokens) + _offload_time(learner)
    both = max(sampling, update) if learner.work.settings.max_staleness else sampling + update
    sleep = SLEEP_S + 2 * engine.offloaded / HOST_RATE if placement.shared else 0
    return both + sleep + _sync_time(placement, learner, engine)


def _data_ranks(placement: Placement, learner: LearnerMemory) -> int:
    return max(1, placement.learners.actors) // learner.context


def _sampling_time(placement: Placement, engine: EngineFootprint) -> float:
    # Each decoding step reads all the weights and the cache. A group stays on one runner.
    work, gpus = engine.work, engine.gpus
    settings, shape = work.settings, work.shape
    batches = 1 + settings.max_staleness  # under way at once
    groups = math.ceil(batches * settings.prompts_per_iteration / max(1, placement.runners.actors))
    sequences, steps = groups * settings.num_generations, work.longest - work.prompt
    admitted = settings.max_groups_per_env_runner * settings.num_generations
    rounds = max(1, sequences / min(admitted, engine.concurrency))
    step = engine.weights / MEMORY_RATE + shape.depth * (LAYER_S + EXCHANGE_S * math.log2(gpus))
    reading = steps * sequences * engine.sequence_bytes(work.prompt + steps / 2) / MEMORY_RATE
    computing = 2 * shape.whole.total * (groups * work.prompt + sequences * steps) / FLOPS
    return (rounds * steps * step + reading + computing / gpus) / batches


def _update_time(placement: Placement, learner: LearnerMemory, max_tokens: int) -> float:
    work, settings = learner.work, learner.work.settings
    count, groups = _data_ranks(placement, learner), settings.prompts_per_step
    samples = math.ceil(groups * settings.num_generations / count)
    tokens = math.ceil(groups / count) * work.prompt + samples * (work.longest - work.prompt)
    steps = settings.num_epochs * settings.prompts_per_iteration / groups
    return steps * _optimizer_step_time(placement, learner, tokens, max_tokens)


def _optimizer_step_time(
    placement: Placement, learner: LearnerMemory, tokens: int, max_tokens: int
) -> float:
    work, shape, tokens = learner.work, learner.work.shape, -(-tokens // learner.context)
    passes = (2 if work.model.lora else 3) + learner.recomputes + bool(work.settings.beta)
    exchanged = 8 * shape.whole.trained if placement.learners.actors > 1 else 0
    if learner.shards > 1:  # in each micro-batch, and the weights too, twice
        exchanged = math.ceil(tokens / max_tokens) * (exchanged // 2 + 4 * shape.whole.total)
    if learner.context > 1:  # queries, keys, values and outputs
        exchanged += (
            passes * tokens * learner.width * (2 * shape.queries * shape.depth + shape.cache)
        )
    step = 2 * passes * shape.whole.total * tokens / FLOPS + exchanged / LINK_RATE
    teacher = work.teacher or (shape if work.settings.teacher_hint else None)
    return step + (2 * teacher.whole.total * tokens / FLOPS if teacher else 0)


def _offload_time(learner: LearnerMemory) -> float:
    # Adam's state goes both ways. Frozen weights are only ever copied to the GPU.
    moved = 2 * learner.optimizer * learner.offloads + learner.frozen * learner.offloads_frozen
    return moved / HOST_RATE


def transport(placement: Placement, engine: EngineFootprint) -> str:
    """Which `weight_transport` the run is expected to use."""
    given = engine.work.settings.weight_transport
    over_ipc = placement.shared and engine.is_vllm and not engine.work.model.lora
    return given if given != "auto" else "ipc" if over_ipc else "object_store"


def _sync_time(placement: Placement, learner: LearnerMemory, engine: EngineFootprint) -> float:
    """Estimates the seconds for all the weights, or the adapter, to reach the engines."""
    size = engine.width * learner.work.shape.whole.trained
    gathering = size / LINK_RATE if learner.shards > 1 else 0
    # Through the object store, each of an engine's workers is sent all of it.
    rates = {"nccl": LINK_RATE, "ipc": MEMORY_RATE, "object_store": STORE_RATE / (1 + engine.gpus)}
    return gathering + size / rates[transport(placement, engine)]
