"""Estimates the host memory that a run takes on a node with GPUs."""

from collections import Counter
from typing import NamedTuple

from env_runners.weight_sync.chunks import CHUNK_BYTES
from learner.plan.engine_memory import EngineFootprint
from learner.plan.memory_estimate import GIB, LearnerMemory, gib
from learner.plan.placement import Placement

USABLE = 0.95  # of a node's memory. Above that, Ray kills actors.
DRIVER = 1.5 * GIB  # with Ray's own processes
PROCESS = 2 * GIB  # Python, torch and CUDA's libraries, for each engine worker and learner
# Weight chunks in transit: two that a learner stages, and two in the object store.
CHUNKS_ON_A_NODE = 4
HELD = "the last sync's weights"
USUAL_GPUS = 8  # of a node that isn't known yet


class Host(NamedTuple):
    memory: int  # within its container's limit
    gpus: int


class HostUse(NamedTuple):
    """Bytes on the fullest node."""

    parts: dict[str, float]
    checkpoint: float  # extra, to save in the background, which is done only if it fits
    host: Host | None

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.host is None or self.total <= USABLE * self.host.memory

    def __str__(self) -> str:
        limit = f" of {gib(self.host.memory)}" if self.host else ""
        parts = ", ".join(f"{gib(size)} for {name}" for name, size in self.parts.items())
        return f"{gib(self.total)}{limit} ({parts})"


def host_use(
    placement: Placement,
    learner: LearnerMemory,
    engine: EngineFootprint,
    host: Host | None,
    deltas: bool,
) -> HostUse:
    """Estimates the worst case. Ray may put any actors together, so the heavier role goes first."""
    shape = learner.work.shape
    per_engine: dict[str, float] = {"processes": PROCESS, "weights in transit": CHUNK_BYTES}
    if placement.shared:
        # vLLM pins its copy through torch, which rounds each tensor up to a power of two.
        padding = shape.pinned_padding if engine.is_vllm else 1
        per_engine["sleeping engines"] = padding * engine.offloaded
    held = deltas * engine.width * shape.whole.total  # in each runner, and in the first learner
    per_engine[HELD] = held / engine.gpus
    per_learner: dict[str, float] = {
        "processes": PROCESS,
        "Adam's state": learner.optimizer * learner.offloads,
        "frozen weights": learner.frozen * learner.offloads_frozen,
    }
    roles = [(per_engine, placement.runners), (per_learner, placement.learners)]
    roles.sort(key=lambda pair: -sum(pair[0].values()))

    parts: Counter[str] = Counter()
    parts.update({"processes": DRIVER, "weights in transit": CHUNKS_ON_A_NODE * CHUNK_BYTES})
    free, learners = host.gpus if host else USUAL_GPUS, 0
    for each, role in roles:
        count = min(free, max(1, role.actors) * role.gpus)
        free -= 0 if placement.shared else count
        learners += count if each is per_learner else 0
        parts.update({name: count * size for name, size in each.items()})

    parts.update({HELD: held * bool(learners)})

    # Learners divide a checkpoint among them. Each copies at least one whole tensor.
    state = (learner.weights + learner.optimizer) * learner.shards
    copies = state * learners / max(1, placement.learners.actors)
    least = min(copies, state * shape.largest_trained / max(1, shape.whole.trained))
    parts.update({"writing a checkpoint": least})
    return HostUse({name: size for name, size in parts.items() if size}, copies - least, host)
