"""Connects to Ray, inspects the cluster, and reserves a run's resources."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

import ray
import torch
from ray._common.utils import get_system_memory
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from learner.monitoring.logs import logger
from learner.plan.host_memory import Host
from learner.plan.memory_budget import GpuInfo
from learner.plan.placement import Placement, Resources, Role, fits
from rewards.base.errors import InputError

# How many nodes an autoscaler's group with no limit counts as.
UNLIMITED_NODES = 1024
VISIBLE = "CUDA_VISIBLE_DEVICES"

_started: set[str] = set()  # the first node of each Ray that `connect` started


def running_address() -> str | None:
    """The cluster that `ray.init()` would join."""
    return ray._private.services.canonicalize_bootstrap_address(None)


def connect() -> None:
    """Joins the running cluster, or starts one that only this machine can reach."""
    if ray.is_initialized():
        return
    if starts := running_address() is None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        constants = ray._private.ray_constants
        os.environ[constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable when it was imported.
    ray.init(include_dashboard=False, logging_level=logging.WARNING)
    if starts:
        _started.add(ray.get_runtime_context().get_node_id())


def is_own() -> bool:
    """Whether Cohort started this Ray, so that nobody else is counting on its GPUs."""
    return ray.get_runtime_context().get_node_id() in _started


def nodes() -> list[Resources]:
    """The resources of each node that the cluster has, or that its autoscaler may add."""
    autoscaler = ray._private.state.state.get_cluster_config()
    groups = autoscaler.node_group_configs if autoscaler else []
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    possible = [
        dict(group.resources)
        for group in groups
        for _ in range(UNLIMITED_NODES if group.max_count < 0 else group.max_count)
    ]
    # The groups include the nodes that are up, but the head may belong to none.
    return max(possible, alive, key=len)


def may_grow() -> bool:
    """Whether `nodes` may fall short. KubeRay's autoscaler doesn't say what it can add."""
    started_here = ray._private.worker.global_worker.node.is_head()
    return not started_here and not ray._private.state.state.get_cluster_config()


def grow(bundles: list[Resources], timeout_s: float) -> None:
    """Asks an autoscaler, if there is one, for the bundles, and waits until they fit."""
    request, deadline = ray.util.placement_group(bundles), time.monotonic() + timeout_s
    try:
        while not fits(bundles, nodes()) and time.monotonic() < deadline:
            time.sleep(1)
    finally:
        ray.util.remove_placement_group(request)


def living_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def this_machine() -> Resources:
    """What Ray would find if it started here."""
    return {"CPU": ray._private.utils.get_num_cpus(), "GPU": torch.cuda.device_count()}


def own_gpu() -> GpuInfo | None:
    """The first GPU that this process sees, and its host."""
    if not torch.cuda.is_available():
        return None
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return GpuInfo(torch.cuda.get_device_properties(0).total_memory, native, own_host())


def own_host() -> Host:
    """This node's memory and number of GPUs."""
    gpus = torch.cuda.device_count()
    if ray.is_initialized():  # A task sees only the GPUs that it reserved.
        here = ray.get_runtime_context().get_node_id()
        gpus = next(n["Resources"].get("GPU", 0) for n in ray.nodes() if n["NodeID"] == here)
    return Host(get_system_memory(), int(gpus))


def any_gpu() -> GpuInfo | None:
    """One of the cluster's GPUs, seen by a task that reserves none and so never has to wait."""
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("GPU"):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ask = ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=there)(own_gpu)
            return ray.get(ask.remote())
    return None


class Reservation:
    """A placement group for a run's actors: a new one, or the one that Tune gave the trial."""

    def __init__(
        self, placement: Placement, trial: PlacementGroup | None, strategy: str, timeout_s: float
    ) -> None:
        self.placement, self.timeout_s = placement, timeout_s
        self._own = trial is None and bool(placement.bundles)
        self.group = ray.util.placement_group(placement.bundles, strategy) if self._own else trial
        self._first = 0 if trial is None else 1  # A trial's own bundle comes first.
        self._visible: dict[tuple[int, str], str] = {}  # by bundle and node

    def wait(self) -> None:
        """Waits until all bundles are placed: at the start, and after a node is lost."""
        if self.group is None or self.group.wait(5):
            return
        logger.warning(f"Waiting for the cluster to have {self.placement.bundles} free.")
        if not self.group.wait(self.timeout_s):
            raise TimeoutError(
                f"The cluster didn't have {self.placement.bundles} free within startup_timeout_s "
                f"({self.timeout_s:g} s). End other jobs, add nodes, or raise that key."
            )

    def bundle(self, index: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.group, self._first + index)

    def _run_in(self, index: int, gpus: float, function: Callable[[], Any]) -> ray.ObjectRef:
        """Starts a task in a bundle. Its process ends with it, and frees its CUDA context."""
        task = ray.remote(num_cpus=0, num_gpus=gpus, max_calls=1)(function)
        return task.options(scheduling_strategy=self.bundle(index)).remote()

    def runner_environment(self, index: int) -> dict[str, str]:
        """Shows a runner its bundle's GPUs, if it is the learners there that reserve them."""
        role = self.placement.runners
        if not role.gpus or role.request.get("GPU"):
            return {}
        node_ids = ray.util.placement_group_table(self.group)["bundles_to_node_id"]
        # Cached, since the task can run only while no learner is there.
        where = index, node_ids[self._first + index]
        if where not in self._visible:
            visible = self._run_in(index, role.gpus, lambda: os.environ[VISIBLE])
            self._visible[where] = ray.get(visible)
        return {VISIBLE: self._visible[where]}

    def gpu_infos(self) -> tuple[GpuInfo | None, GpuInfo | None]:
        """A runner's GPU and a learner's, asked before any actor holds them."""

        def ask(role: Role, index: int, keys: str) -> GpuInfo | None:
            if not role.gpus:
                return None
            if role.actors:
                return ray.get(self._run_in(index, role.gpus, own_gpu))
            if not torch.cuda.is_available():
                raise InputError(
                    f"num_{keys}s is 0, which means in this process, but the cluster's GPUs are "
                    f"elsewhere. Set it to 1, or num_gpus_per_{keys} to 0."
                )
            return own_gpu()

        runner = ask(self.placement.runners, 0, "env_runner")
        if self.placement.shared:
            return runner, runner
        return runner, ask(self.placement.learners, len(self.placement.bundles) - 1, "learner")

    def free_memory(self) -> int:
        """The free bytes of the fullest shared GPU. Call it before the learners start."""

        def least_free() -> int:  # Nested, so that a task has no more than torch to import.
            return min(torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count()))

        if not self.placement.bundles:
            return torch.cuda.mem_get_info()[0]
        gpus = self.placement.learners.request["GPU"] * self.placement.runners.gpus
        bundles = range(len(self.placement.bundles))
        return min(ray.get([self._run_in(index, gpus, least_free) for index in bundles]))

    def release(self) -> None:
        if self._own:
            ray.util.remove_placement_group(self.group)
            self._own = False
