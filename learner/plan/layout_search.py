"""`total_gpus`: among the layouts that fit, the one that is expected to be fastest."""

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
CLOSE_ENOUGH = 1.05  # More GPUs must gain more than this.

WIDTHS = (1, 2, 4, 8)  # of an engine, in GPUs


def lay_out(
    work: Workload,
    total: int,
    nodes: Sequence[Resources],
    gpu_info: GpuInfo | None,
    extras: Extras = (None, None),
    bundles: Sequence[Resources] | None = None,
) -> Placement:
    """On up to `total` of the nodes' GPUs. A Tune trial gives the `bundles` that it must fill."""
    if total > gpus_in(nodes):
        raise ClusterTooSmall(
            f"total_gpus is {total}, but the cluster has {gpus_in(nodes)}. Lower it."
        )
    known, gpu_info = gpu_info is not None, gpu_info or UNKNOWN_GPU
    timed: list[tuple[float, Placement]] = []
    refusals: list[tuple[Placement, DoesNotFit]] = []
    for placement in _placements(work, total, nodes, gpu_info, extras):
        if bundles is not None and _cards(bundles) != _cards(placement.bundles):
            continue
        try:
            timed.append((budget(work, placement, gpu_info, gpu_info).step_s, placement))
        except DoesNotFit as error:
            refusals.append((placement, error))
    if refusals and not timed:
        roomiest, refusal = max(refusals, key=lambda r: (r[0].learners.actors, r[0].runners.gpus))
        if known:
            raise refusal
        timed.append((0.0, roomiest))  # The real cards may be larger, and are asked later.
    while timed:
        best = min(time for time, _ in timed)
        close = (pair for pair in timed if pair[0] <= CLOSE_ENOUGH * best)
        timed.remove(chosen := min(close, key=lambda pair: (pair[1].gpus, pair[0])))
        with suppress(ClusterTooSmall):  # of cores, or of GPUs on one node
            return chosen[1].fitting(nodes)
    return place(work.settings, nodes, extras)  # The keys that are set ask for more, and win.


def _cards(bundles: Sequence[Resources]) -> list[float]:
    return [bundle.get("GPU", 0) for bundle in bundles]


def _placements(
    work: Workload, total: int, nodes: Sequence[Resources], gpu_info: GpuInfo, extras: Extras
) -> Iterator[Placement]:
    """All ways to fill in the scale keys that are `auto`."""
    settings = work.settings

    def choices(key: str, values: Sequence[Any]) -> Sequence[Any]:
        return values if getattr(settings, key) == "auto" else [getattr(settings, key)]

    def counts(most: int) -> list[Any]:
        """Each small number, and a few of the large ones."""
        steps = {base << shift for base in range(1, 9) for shift in range(most.bit_length())}
        return ["auto", *(count for count in sorted({*steps, most}) if 0 < count <= most)]

    widths = _engine_widths(work, nodes, gpu_info) if total else [0]
    for width, own, shared in product(
        choices("num_gpus_per_env_runner", widths),
        choices("num_gpus_per_learner", [min(total, 1)]),
        choices("share_gpus", [False, True]),
    ):
        for runners in choices("num_env_runners", counts(total // width if width else 0)):
            left = total - width * (1 if runners == "auto" else runners)
            for learners in choices("num_learners", counts(0 if shared else left * own)):
                keys = {"num_env_runners": runners, "num_gpus_per_env_runner": width}
                keys |= {"num_learners": learners, "num_gpus_per_learner": own}
                with suppress(InputError):  # It is at odds with another key.
                    keyed = settings.model_copy(update=keys | {"share_gpus": shared})
                    if (placement := arrange(keyed, nodes, extras)).gpus <= total:
                        yield placement


def _engine_widths(work: Workload, nodes: Sequence[Resources], gpu_info: GpuInfo) -> list[int]:
    """Only vLLM can span GPUs. It divides the heads among them, and needs bf16 for LoRA."""
    in_fp32 = work.model.precision == "fp32" or not gpu_info.has_bf16
    if not work.vllm or work.model.four_bit or (work.model.lora and in_fp32):
        return [1]
    on_a_node, heads, kv = (
        max(n.get("GPU", 0) for n in nodes),
        work.shape.heads,
        work.shape.kv_heads,
    )
    return [w for w in WIDTHS if w <= on_a_node and heads % w == 0 and max(w, kv) % min(w, kv) == 0]
