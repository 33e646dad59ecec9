"""Decides how many GPUs a run takes: all of a Ray that Cohort started, else what it asks for."""

from collections.abc import Callable, Sequence

from ray.util.placement_group import PlacementGroup

from learner.config import GRPOConfig
from learner.driver import cluster
from learner.monitoring.logs import logger
from learner.plan.layout_search import lay_out
from learner.plan.memory_budget import GpuInfo
from learner.plan.memory_estimate import Workload
from learner.plan.placement import (
    Extras,
    Placement,
    Resources,
    added_up,
    fits,
    gpus_in,
    place,
    to_ask_for,
)
from learner.plan.plan import Plan
from learner.settings.validation import Settings
from rewards.base.errors import InputError


def on(
    work: Workload,
    nodes: Sequence[Resources],
    own: bool,
    gpu_info: Callable[[], GpuInfo | None],
    extras: Extras = (None, None),
) -> Placement:
    """Places a workload on `nodes`. `own` is whether Cohort starts the Ray."""
    total = work.settings.total_gpus
    if total is None and not (own and gpus_in(nodes)):
        return place(work.settings, nodes, extras)
    gpus = total if isinstance(total, int) else gpus_in(nodes)
    return lay_out(work, gpus, nodes, gpu_info(), extras)


def of_run(config: GRPOConfig, plan: Plan, trial: PlacementGroup | None) -> Placement:
    """Places a run on the connected cluster, or in its trial's placement group."""
    work, extras = plan.workload, _extras(config)
    if trial is None:
        own = cluster.is_own()
        gpu_info = cluster.own_gpu if own else cluster.any_gpu
        return _autoscaled(config, lambda nodes: on(work, nodes, own, gpu_info, extras))
    # A trial has only what Tune reserved for it. Its own bundle comes first.
    nodes = trial.bundle_specs
    if plan.settings.total_gpus is None:
        return place(plan.settings, nodes, extras)
    return lay_out(work, gpus_in(nodes), nodes, cluster.any_gpu(), extras, nodes[1:])


def of_trials(config: GRPOConfig) -> Placement:
    """What Tune should reserve. Model and data are read only if the layout depends on them."""
    cluster.connect()
    if (settings := config.settings()).total_gpus is None:
        return _autoscaled(config, lambda nodes: place(settings, nodes, _extras(config)))
    work = Plan.of(settings).workload
    return _autoscaled(
        config, lambda nodes: on(work, nodes, False, cluster.any_gpu, _extras(config))
    )


def _autoscaled(config: GRPOConfig, fit: Callable[[Sequence[Resources]], Placement]) -> Placement:
    """Places a run, and first waits for more nodes if it doesn't fit and the cluster may grow."""
    try:
        return fit(nodes := cluster.nodes())
    except InputError:
        settings = config.settings()
        bundles = to_ask_for(settings, nodes, _extras(config)) if cluster.may_grow() else []
        if fits(bundles, nodes):
            raise
    needed = ", ".join(f"{amount:g} {name}" for name, amount in added_up(*bundles).items())
    logger.warning(
        f"This run needs {needed}, which the cluster lacks. Waiting up to startup_timeout_s "
        f"({settings.startup_timeout_s:g} s) for nodes to be added."
    )
    cluster.grow(bundles, settings.startup_timeout_s)
    return fit(cluster.nodes())


def idle_note(
    settings: Settings, placement: Placement, nodes: Sequence[Resources], own: bool
) -> str | None:
    idle = gpus_in(nodes) - placement.gpus
    if own or settings.total_gpus is not None or not placement.gpus or idle <= 0:
        return None
    return (
        f"{idle} of the cluster's {gpus_in(nodes)} GPUs sit idle, unless other work has them. "
        "Set total_gpus to use more."
    )


def _extras(config: GRPOConfig) -> Extras:
    return config.custom_resources_per_env_runner, config.custom_resources_per_learner
