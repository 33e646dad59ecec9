"""Places runners and learners: a pure function of the settings and a cluster's resources."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from learner.settings.validation import Settings
from rewards.base.errors import InputError

Resources = Mapping[str, float]
Extras = tuple[Resources | None, Resources | None]  # a runner's and a learner's

# Small, so that a driver and three actors fit two cores. Threads are set apart from these.
ACTOR_CPUS = 0.25
DRIVER_CPUS = 0.5
ROOMY_CLUSTER = [{"CPU": 64, "GPU": 8}] * 128
NO_RUNNERS: dict[str, Any] = {
    "num_env_runners": 0,
    "num_gpus_per_env_runner": 0,
    "share_gpus": False,
}
NO_RUNNERS |= {"max_staleness": 0, "weight_transport": "auto"}


class ClusterTooSmall(InputError):
    """The cluster lacks something that the run asks for."""


class Role(NamedTuple):
    """The runners, or the learners."""

    actors: int  # 0 means in the driver's process
    gpus: int  # that each one computes on
    request: Resources  # what each actor asks Ray for
    threads: int


@dataclass(frozen=True)
class Placement:
    runners: Role
    learners: Role
    shared: bool  # an engine and a learner take turns on each GPU
    driver: Resources  # what a Tune trial reserves for itself
    bundles: list[Resources]  # one for each runner, then one for each learner that shares none
    has_engine: bool = True

    @property
    def gpus(self) -> int:
        return gpus_in([*self.bundles, self.driver])

    def fitting(self, nodes: Sequence[Resources]) -> "Placement":
        """Returns itself if it fits the nodes, and else raises `ClusterTooSmall`."""
        _check_fit([*self.bundles, added_up({"GPU": self.driver.get("GPU", 0)})], nodes)
        return self

    def __str__(self) -> str:
        def describe(role: Role, name: str) -> str:
            where = f"{role.gpus} GPU{'s' * (role.gpus > 1)}" if role.gpus else "CPU"
            if not role.actors:
                return f"{name} in this process on {where}"
            plural = role.actors > 1
            return f"{role.actors} {name} actor{'s, each' * plural} on {where}"

        runners = describe(self.runners, "runner") if self.has_engine else "no engine"
        parts = runners, describe(self.learners, "learner")
        turns = f", taking turns on the same GPU{'s' * (self.gpus > 1)}"
        return ", ".join(parts) + turns * self.shared


def gpus_in(resources: Sequence[Resources]) -> int:
    return int(sum(one.get("GPU", 0) for one in resources))


def place(
    settings: Settings, nodes: Sequence[Resources], extras: Extras = (None, None)
) -> Placement:
    """Places a run as its scale keys say. `nodes` are all that the cluster has or may add."""
    return arrange(settings, nodes, extras).fitting(nodes)


def arrange(settings: Settings, nodes: Sequence[Resources], extras: Extras) -> Placement:
    """Builds the placement, without checking that it fits the nodes."""
    if not settings.needs_engine:
        settings, extras = settings.model_copy(update=NO_RUNNERS), (None, extras[1])
    total = gpus_in(nodes)
    runner_gpus = _unless_auto(settings.num_gpus_per_env_runner, min(total, 1))
    learner_gpus = _unless_auto(settings.num_gpus_per_learner, min(total, 1))
    runners, learners = _actor_counts(settings, runner_gpus, learner_gpus, total)
    size = _unless_auto(settings.context_parallel_size, 1)
    if settings.num_learners == "auto" and max(1, learners) % size:
        settings = settings.model_copy(update={"num_learners": size * (learners // size + 1)})
        runners, learners = _actor_counts(settings, runner_gpus, learner_gpus, total)
    wanted = max(runners, 1) * runner_gpus + max(learners, 1) * learner_gpus

    can_share = _can_share(runners, runner_gpus, learners, learner_gpus)
    shared = _unless_auto(settings.share_gpus, can_share and (wanted > total or not runners))

    # Taking turns, each side can have all the cores. At the same time, they split them.
    cores = int(max(node.get("CPU", 1) for node in nodes))

    def role(actors: int, gpus: int, reserved: float, cpus: Any, extra: Resources | None) -> Role:
        busy = max(runners, 1) + max(learners, 1) if settings.max_staleness else max(actors, 1)
        threads = max(1, int(_unless_auto(cpus, cores // busy)))
        request = {"CPU": _unless_auto(cpus, ACTOR_CPUS), "GPU": reserved}
        return Role(actors, gpus, added_up(request, extra or {}), threads)

    reserved: tuple[float, float] = runner_gpus, learner_gpus
    if shared:
        # Ray has no halves of several GPUs, so such a runner is only told which are its bundle's.
        reserved = (0.5, 0.5) if runner_gpus == 1 else (0, 1)
    runner = role(runners, runner_gpus, reserved[0], settings.num_cpus_per_env_runner, extras[0])
    learner = role(learners, learner_gpus, reserved[1], settings.num_cpus_per_learner, extras[1])
    _refuse_conflicts(settings, runner, learner, shared)
    # One bundle is the only way to tell Ray who shares a GPU.
    colocated = [added_up(runner.request, *[learner.request] * runner_gpus)] * runners
    bundles = colocated if shared else [runner.request] * runners + [learner.request] * learners
    local = [role.request for role in (runner, learner) if not role.actors]
    driver = added_up({"CPU": DRIVER_CPUS}, *local)
    return Placement(runner, learner, shared, driver, bundles, settings.needs_engine)


def _can_share(runners: int, runner_gpus: int, learners: int, learner_gpus: int) -> bool:
    return bool(runner_gpus and learner_gpus) and runners * runner_gpus == learners


def _unless_auto(value: Any, default: Any) -> Any:
    return default if value == "auto" else value


def added_up(*parts: Resources) -> Resources:
    sums: Counter[str] = Counter()
    for part in parts:
        sums.update(part)
    return {name: amount for name, amount in sums.items() if amount}


def _actor_counts(
    settings: Settings, runner_gpus: int, learner_gpus: int, total: int
) -> tuple[int, int]:
    """Resolves the numbers of runners and learners. Only an actor can reserve a GPU."""
    runners, learners = settings.num_env_runners, settings.num_learners

    if not (runner_gpus and learner_gpus):
        runners = _unless_auto(runners, min(runner_gpus, 1))
        return runners, _unless_auto(learners, min(learner_gpus, 1))
    least = _unless_auto(runners, 1) * runner_gpus + _unless_auto(learners, 1)
    sharing = settings.share_gpus is True or least > total
    if runners == "auto":
        enough = math.ceil(_unless_auto(learners, 1) / runner_gpus)
        runners = enough if sharing else min(enough, 1)
    return runners, _unless_auto(learners, runners * runner_gpus if sharing else min(runners, 1))


def _refuse_conflicts(settings: Settings, runner: Role, learner: Role, shared: bool) -> None:
    (runners, runner_gpus), (learners, learner_gpus) = runner[:2], learner[:2]
    if shared and not _can_share(runners, runner_gpus, learners, learner_gpus):
        raise InputError(
            "share_gpus needs one learner on each of the runners' GPUs. This run has "
            f"{runners} runners of {runner_gpus} GPUs and {learners} learners of {learner_gpus}."
        )
    if shared and settings.max_staleness:
        raise InputError(
            f"max_staleness is {settings.max_staleness}, but sampling can't overlap the update "
            "while engine and learner share a GPU. Set it to 0, or give each its own GPU."
        )
    if runner_gpus and learner_gpus and not shared and not (runners and learners):
        raise InputError(
            f"num_env_runners is {runners} and num_learners is {learners}. This process reserves "
            "no GPU, so it can't keep out of the other side's way: make both at least 1."
        )
    if runner_gpus > 1 and not runners:
        raise InputError("num_gpus_per_env_runner above 1 needs num_env_runners of at least 1.")
    separate = runners and learners and runner_gpus and learner_gpus and not shared
    if settings.weight_transport == "nccl" and not separate:
        raise InputError(
            "weight_transport is nccl, which needs runner and learner actors on GPUs of their own. "
            "Set it to object_store."
        )
    if max(1, learners) % (size := _unless_auto(settings.context_parallel_size, 1)):
        raise InputError(f"context_parallel_size is {size}, which must divide {learners} learners.")
    if settings.parallelism == "fsdp" and learners < 2:
        raise InputError(f"parallelism is fsdp, but num_learners is {learners}. Make it 2 or more.")


def fits(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    try:
        _check_fit(bundles, nodes)
    except ClusterTooSmall:
        return False
    return True


def to_ask_for(settings: Settings, nodes: Sequence[Resources], extras: Extras) -> list[Resources]:
    """Returns the bundles to request from an autoscaling cluster that is too small."""
    if isinstance(settings.total_gpus, int) and settings.total_gpus > gpus_in(nodes):
        return [{"GPU": 1}] * settings.total_gpus
    keys = settings.num_gpus_per_env_runner, settings.num_gpus_per_learner
    on_gpus = gpus_in(nodes) or any(gpus not in ("auto", 0) for gpus in keys)
    return arrange(settings, ROOMY_CLUSTER if on_gpus else nodes, extras).bundles


def _check_fit(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> None:
    """Raises `ClusterTooSmall` unless the bundles fit the nodes. Ray would wait for ever."""
    free = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.get("GPU", 0)):
        fitting = (n for n in free if all(n.get(k, 0) >= v - 1e-9 for k, v in bundle.items()))
        if (node := next(fitting, None)) is not None:
            node.update({name: node[name] - amount for name, amount in bundle.items()})
            continue
        needed, there = added_up(*bundles), added_up(*nodes)
        short = [
            f"{amount:g} {name} and the cluster has {there.get(name, 0):g}"
            for name, amount in needed.items()
            if amount > there.get(name, 0)
        ]
        need = "; ".join(short) or f"{bundle} on one node, and none has that left"
        raise ClusterTooSmall(
            f"This run needs {need}. Lower num_env_runners, num_learners or what each asks for, "
            "set share_gpus, or add nodes."
        )
