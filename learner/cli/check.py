"""`cohort check`: reports what a run would do, without loading weights or starting actors."""

import logging
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np

from env_runners.episodes.episode_config import row_turn
from learner.cli.dry_run import CheckWarning, dry_run
from learner.cli.learnability import check_keys, check_part
from learner.cli.solution_check import check_solutions
from learner.core.forward.recurrent_layers import has_recurrence
from learner.core.forward.startup_probe import obstacle
from learner.data.demonstrations import Demonstrations
from learner.data.task_stream import TaskSource
from learner.driver import cluster, usable_gpus
from learner.driver.advantages import AdvantageEstimator
from learner.import_conflicts import refuse_import_conflicts
from learner.plan.memory_budget import budget
from learner.plan.placement import ROOMY_CLUSTER, ClusterTooSmall, Resources
from learner.plan.plan import Plan
from learner.plan.task_parts import within
from learner.settings.validation import Settings
from rewards.base.errors import InputError

ROWS_MEASURED = 5000
IMAGES_MEASURED, IMAGES_DECODED = 32, 1000


def findings(values: dict[str, Any]) -> Iterator[str]:
    """Yields the lines of the report, the last of which is the verdict."""
    warned = 0
    for line in _findings(Plan.of(Settings.parse(values))):
        warned += isinstance(line, CheckWarning)
        yield line
    warnings = "the warning" if warned == 1 else f"the {warned} warnings"
    yield (
        f"The run may not do what you mean: see {warnings} above."
        if warned
        else "No mistakes found."
    )


def _findings(plan: Plan) -> Iterator[str]:
    estimator = AdvantageEstimator.of(plan)
    check_keys(plan)
    model, (total, trained) = plan.model, plan.model.shape.whole
    base = total - trained if model.spec.lora else total
    yield f"Model: {model.spec.model_id}, {base:,} parameters, of which {trained:,} are trained."
    yield _compute_path(plan)
    if teacher := plan.teacher:
        yield f"Teacher: {teacher.spec.model_id}, {teacher.shape.whole.total:,} parameters."
    warm_up = f"a warm-up of {plan.warm_up} steps, then " if plan.warm_up else ""
    yield f"Run: {warm_up}{plan.policy_iterations} iterations."
    if plan.demonstrations:
        yield from _demonstrations(plan.demonstrations)
    for part in (part for part in plan.parts.values() if part.settings.has_tasks):
        if part.mixed:
            share = part.weight / sum(plan.training.weights.values())
            yield f"\nPart {part.name}: {share:.1%} of the prompts."
        with within(part.name, part.mixed):
            for source in (part.training, *part.evaluation.values()):
                yield from _prompt_lengths(source)
                yield from check_solutions(part, source)
            yield from dry_run(part, next(part.training.tasks()))
            if plan.policy_iterations:
                yield from check_part(plan, estimator, part)
    for level, message in plan.data_notes():
        yield CheckWarning(f"\nWarning: {message}") if level == logging.WARNING else f"\n{message}"
    yield from _placement(plan)


def _compute_path(plan: Plan) -> str:
    model, pictured = plan.model, plan.model.pictured_prompts() if plan.has_images else ()
    shares = plan.settings.share_prefixes
    if reason := obstacle(model.skeleton, pictured) if shares else "share_prefixes is false":
        path = f"Path: padded batches, since {reason}."
    else:
        path = (
            "Path: shared prefixes, once the start-up probe has compared them with the model's own."
        )
        if has_recurrence(model.config):
            state = "installed" if find_spec("fla") else "not installed (Cohort's `fla` extra)"
            path += f" On a GPU, full speed needs flash-linear-attention, which is {state}."
    return path + (
        " Its routing is replayed, where the engine reports it." if model.shape.has_experts else ""
    )


def _prompt_lengths(source: TaskSource) -> Iterator[str]:
    if not source.shown:
        return
    count = min(len(source.rows), IMAGES_MEASURED if source.rows.has_images else ROWS_MEASURED)
    rows = [source.task(number).row for number in range(count)]
    lengths = [source.prompt_length(row) for row in rows]
    # Decoding is much quicker than processing, so more rows get that.
    for number in range(count, min(len(source.rows), IMAGES_DECODED)):
        with source.error_context(row := source.task(number).row):
            row_turn(row)
    median, high, highest, longest = np.percentile(lengths, [50, 90, 99, 100], method="nearest")
    sample = f" (of a random {len(rows):,})" if len(rows) < len(source.rows) else ""
    yield (
        f"{source.key}: {len(source.rows):,} rows. Prompt tokens{sample}: median {median}, "
        f"90% {high}, 99% {highest}, longest {longest}."
    )
    over = [
        row.origin for row, n in zip(rows, lengths, strict=True) if n > source.max_prompt_length
    ]
    examples = f", such as {', '.join(islice(over, 3))}" if over else ""
    yield (
        f"  {len(over):,} of {len(rows):,} are over max_prompt_length "
        f"({source.max_prompt_length}) and would be passed over{examples}."
    )


def _demonstrations(source: Demonstrations) -> Iterator[str]:
    lengths, index = source.lengths[source.usable], source.batch(0)[0]
    yield (
        f"demonstrations: {len(source.usable):,} rows to train on, with "
        f"{source.trained.sum():,} trained tokens. Tokens of a row: median "
        f"{np.median(lengths):.0f}, longest {lengths.max()}."
    )
    (ids, _), replies = source.encoded(index)
    # Each prefix is decoded whole, since a text's first token may lose its space.
    cuts = [0, *(end for reply in replies for end in (reply.start, reply.stop))]
    texts = [source.encoder.chat.tokenizer.decode(ids[:cut]) for cut in cuts]
    pieces = (longer[len(shorter) :] for shorter, longer in pairwise(texts))
    marked = "".join(piece + mark for piece, mark in zip(pieces, cycle("⟦⟧")))
    yield f"\n{source.rows[index].origin}, with its trained tokens in ⟦ ⟧:\n{marked}\n"


def _placement(plan: Plan) -> Iterator[str]:
    nodes: list[Resources] = [cluster.this_machine()]
    where, own, gpu_info = "this machine", True, cluster.own_gpu()
    if address := cluster.running_address():
        cluster.connect()
        where, own, gpu_info = f"the cluster at {address}", False, cluster.any_gpu()
        nodes = cluster.nodes()
    work = plan.workload
    try:
        placement = usable_gpus.on(work, nodes, own, lambda: gpu_info)
    except ClusterTooSmall as error:
        # A config is often checked on a laptop and run elsewhere.
        yield f"\nWarning: it can't run on {where}. {error}"
        where, gpu_info, nodes = "a larger cluster", None, []
        placement = usable_gpus.on(work, ROOMY_CLUSTER, False, lambda: None)
    refuse_import_conflicts(InputError, actors=bool(placement.bundles))
    yield f"\nPlacement on {where}: {placement}."
    if note := usable_gpus.idle_note(plan.settings, placement, nodes, own):
        yield note
    yield f"Memory: {budget(work, placement, gpu_info, gpu_info)}."
