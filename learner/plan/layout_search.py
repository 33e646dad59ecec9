"""`total_gpus`: searches the layouts that fit for the one with the shortest estimated step."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from learner.plan.memory_budget import DoesNotFit, GpuInfo, budget
from learner.plan.memory_estimate import GIB, Workload
from learner.plan.placement import (
    ClusterTooSmall,
    Extras,
    Placement,
    Resources,
    arrange,
    gpus_in,
    place,
)
from rewards.base.errors import InputError

UNKNOWN_GPU = GpuInfo(79 * GIB)
MIN_SPEEDUP = 1.05  # that more GPUs must give
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)


def lay_out(
    work: Workload,
    total: int,
    nodes: Sequence[Resources],
    gpu_info: GpuInfo | None,
    extras: Extras = (None, None),
    bundles: Sequence[Resources] | None = None,
) -> Placement:
    """Chooses a placement on up to `total` GPUs. A Tune trial gives the `bundles` to fill."""
    if total > gpus_in(nodes):
        raise ClusterTooSmall(
            f"total_gpus is {total}, but the cluster has {gpus_in(nodes)}. Lower it."
        )
    known, gpu_info = gpu_info is not None, gpu_info or UNKNOWN_GPU
    timed: list[tuple[float, Placement]] = []
    split: list[tuple[float, Placement]] = []  # with context parallelism, which is a last resort
    refusals: list[tuple[Placement, DoesNotFit]] = []
    for placement in _placements(work, total, nodes, gpu_info, extras):
        if bundles is not None and _gpu_counts(bundles) != _gpu_counts(placement.bundles):
            continue
        try:
            fitted = budget(work, placement, gpu_info, gpu_info)
            (split if fitted.learner.context > 1 else timed).append((fitted.step_s, placement))
        except DoesNotFit as error:
            refusals.append((placement, error))
    timed = timed or split
    if refusals and not timed:
        largest, refusal = max(refusals, key=lambda r: (r[0].learners.actors, r[0].runners.gpus))
        if known:
            raise refusal
        timed.append((0.0, largest))  # The real GPUs may be larger, and are checked later.
    while timed:
        best = min(time for time, _ in timed)
        close = (pair for pair in timed if pair[0] <= MIN_SPEEDUP * best)
        timed.remove(chosen := min(close, key=lambda pair: (pair[1].gpus, pair[0])))
        with suppress(ClusterTooSmall):  # of cores, or of GPUs on one node
            return chosen[1].fitting(nodes)
    return place(work.settings, nodes, extras)  # The keys that are set ask for more, and win.


def _gpu_counts(bundles: Sequence[Resources]) -> list[float]:
    return [bundle.get("GPU", 0) for bundle in bundles]


def _placements(
    work: Workload, total: int, nodes: Sequence[Resources], gpu_info: GpuInfo, extras: Extras
) -> Iterator[Placement]:
    """Yields a placement for each way to fill in the scale keys that are `auto`."""
    settings = work.settings

    def choices(key: str, values: Sequence[Any]) -> Sequence[Any]:
        return values if getattr(settings, key) == "auto" else [getattr(settings, key)]

    def counts(most: int) -> list[Any]:
        """Returns the actor counts to try: each small number, and a few large ones."""
        steps = {base << shift for base in range(1, 9) for shift in range(most.bit_length())}
        return ["auto", *(count for count in sorted({*steps, most}) if 0 < count <= most)]

    sizes = (
        _tensor_parallel_sizes(work, nodes, gpu_info) if total and settings.needs_engine else [0]
    )
    for per_runner, per_learner, shared in product(
        choices("num_gpus_per_env_runner", sizes),
        choices("num_gpus_per_learner", [min(total, 1)]),
        choices("share_gpus", [False, True]),
    ):
        for runners in choices("num_env_runners", counts(total // per_runner if per_runner else 0)):
            left = total - per_runner * (1 if runners == "auto" else runners)
            for learners in choices("num_learners", counts(0 if shared else left * per_learner)):
                keys = {"num_env_runners": runners, "num_gpus_per_env_runner": per_runner}
                keys |= {"num_learners": learners, "num_gpus_per_learner": per_learner}
                with suppress(InputError):  # It is at odds with another key.
                    keyed = settings.model_copy(update=keys | {"share_gpus": shared})
                    if (placement := arrange(keyed, nodes, extras)).gpus <= total:
                        yield placement


def _tensor_parallel_sizes(
    work: Workload, nodes: Sequence[Resources], gpu_info: GpuInfo
) -> list[int]:
    """Returns the tensor-parallel sizes to try. Only vLLM has them, and for LoRA only in bf16."""
    in_fp32 = work.model.precision == "fp32" or not gpu_info.has_bf16
    if not work.vllm or work.model.four_bit or (work.model.lora and in_fp32):
        return [1]
    per_node = max(node.get("GPU", 0) for node in nodes)
    heads, kv = work.shape.heads, work.shape.kv_heads
    return [
        size
        for size in TENSOR_PARALLEL_SIZES
        if size <= per_node and heads % size == 0 and max(size, kv) % min(size, kv) == 0
    ]
