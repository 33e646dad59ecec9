"""`total_gpus`: among the layouts that fit, the one that is expected to be fastest."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from learner.plan.budget import Budget, Card, WontFit, budget
from learner.plan.memory import GIB, Workload
from learner.plan.placement import Extras, Placement, Resources, TooSmall, arrange, gpus_in, place
from rewards.errors import InputError

# Layouts are only compared, so round figures for one large card do for all cards.
UNKNOWN_CARD = Card(79 * GIB)
FLOPS = 4e14
MEMORY_RATE, LINK_RATE, HOST_RATE = 2e12, 1e11, 1e10  # bytes a second
LAYER_S, EXCHANGE_S = 5e-5, 4e-5  # in a decoding step, and more with tensor parallelism
TURN_S = 1.0  # to put an engine to sleep and wake it
CLOSE_ENOUGH = 1.05  # More GPUs must gain more than this.

WIDTHS = (1, 2, 4, 8)  # of an engine, in GPUs


def lay_out(
    work: Workload,
    total: int,
    nodes: Sequence[Resources],
    card: Card | None,
    extras: Extras = (None, None),
    bundles: Sequence[Resources] | None = None,
) -> Placement:
    """On up to `total` of the nodes' GPUs. A Tune trial gives the `bundles` that it must fill."""
    if total > gpus_in(nodes):
        raise TooSmall(f"total_gpus is {total}, but the cluster has {gpus_in(nodes)}. Lower it.")
    known, card = card is not None, card or UNKNOWN_CARD
    timed: list[tuple[float, Placement]] = []
    refusals: list[tuple[Placement, WontFit]] = []
    for placement in _placements(work, total, nodes, card, extras):
        if bundles is not None and _cards(bundles) != _cards(placement.bundles):
            continue
        try:
            fitted = budget(work, placement, card, card)
            timed.append((step_time(work, placement, fitted), placement))
        except WontFit as error:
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
        with suppress(TooSmall):  # of cores, or of GPUs on one node
            return chosen[1].fitting(nodes)
    return place(work.settings, nodes, extras)  # The keys that are set ask for more, and win.


def _cards(bundles: Sequence[Resources]) -> list[float]:
    return [bundle.get("GPU", 0) for bundle in bundles]


def _placements(
    work: Workload, total: int, nodes: Sequence[Resources], card: Card, extras: Extras
) -> Iterator[Placement]:
    """All ways to fill in the scale keys that are `auto`."""
    settings = work.settings

    def choices(key: str, values: Sequence[Any]) -> Sequence[Any]:
        return values if getattr(settings, key) == "auto" else [getattr(settings, key)]

    def counts(most: int) -> list[Any]:
        """Each small number, and a few of the large ones."""
        steps = {base << shift for base in range(1, 9) for shift in range(most.bit_length())}
        return ["auto", *(count for count in sorted({*steps, most}) if 0 < count <= most)]

    widths = _engine_widths(work, nodes, card) if total else [0]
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


def _engine_widths(work: Workload, nodes: Sequence[Resources], card: Card) -> list[int]:
    """Only vLLM can span GPUs. It divides the heads among them, and needs bf16 for LoRA."""
    in_fp32 = work.model.precision == "fp32" or not card.has_bf16
    if not work.vllm or work.model.four_bit or (work.model.lora and in_fp32):
        return [1]
    on_a_node, heads, kv = (
        max(n.get("GPU", 0) for n in nodes),
        work.shape.heads,
        work.shape.kv_heads,
    )
    return [w for w in WIDTHS if w <= on_a_node and heads % w == 0 and max(w, kv) % min(w, kv) == 0]


def step_time(work: Workload, placement: Placement, fitted: Budget) -> float:
    """Seconds for an iteration in which every completion runs to its limit."""
    sampling = _sampling_time(work, placement, fitted)
    update = _update_time(work, placement, fitted) if placement.learners.gpus else 0.0
    if work.settings.max_staleness:
        return max(sampling, update)
    return sampling + update + TURN_S * placement.shared


def _sampling_time(work: Workload, placement: Placement, fitted: Budget) -> float:
    """Each decoding step reads all the weights and the cache. A group stays on one runner."""
    settings, shape, width = work.settings, work.shape, max(1, placement.runners.gpus)
    batches = 1 + settings.max_staleness  # under way at once
    groups = math.ceil(batches * settings.prompts_per_iteration / max(1, placement.runners.actors))
    steps = work.longest - work.prompt
    tokens = groups * (work.prompt + settings.num_generations * steps)
    rounds = math.ceil(tokens / (fitted.cache_tokens or tokens))
    step = fitted.engine / MEMORY_RATE + shape.depth * (LAYER_S + EXCHANGE_S * math.log2(width))
    cached = groups * settings.num_generations * (work.prompt + steps / 2)
    reading = steps * cached * 2 * shape.cache / MEMORY_RATE
    computing = 2 * shape.whole.total * tokens / FLOPS
    return (rounds * steps * step + (reading + computing) / width) / batches


def _update_time(work: Workload, placement: Placement, fitted: Budget) -> float:
    settings, shape, learner = work.settings, work.shape, fitted.learner
    count, groups = max(1, placement.learners.actors), settings.prompts_per_step
    samples = math.ceil(groups * settings.num_generations / count)
    tokens = math.ceil(groups / count) * work.prompt + samples * (work.longest - work.prompt)
    passes = (2 if work.model.lora else 3) + learner.recomputes + bool(settings.beta)
    exchanged = 8 * shape.whole.trained if count > 1 else 0
    if fitted.sharded:  # in each micro-batch, and the weights too, twice
        exchanged = math.ceil(tokens / fitted.max_tokens) * (exchanged // 2 + 4 * shape.whole.total)
    step = 2 * passes * shape.whole.total * tokens / FLOPS + exchanged / LINK_RATE
    step += 2 * work.teacher.whole.total * tokens / FLOPS if work.teacher else 0
    moved = 2 * learner.optimizer * fitted.offloads + learner.frozen * fitted.parks
    steps = settings.num_epochs * settings.prompts_per_iteration / groups
    return steps * step + moved / HOST_RATE
