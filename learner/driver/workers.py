"""A run's runners and learners: starting them in turn, moving weights, replacing what is lost."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from env_runners.engines.base import EngineSpec
from env_runners.runner import EngineInfo, RunnerSpec
from env_runners.weights.chunks import Chunk
from learner.config import GRPOConfig
from learner.driver import cluster
from learner.driver.faults import Failures, Interrupted, LearnerLost
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.runner_group import GRPORunnerGroup
from learner.driver.sampler import Sampler
from learner.models import lora
from learner.monitoring.logs import logger
from learner.plan import memory
from learner.plan.placement import Placement, Resources, place
from learner.plan.plan import Plan
from learner.settings.validation import USER_OBJECTS
from learner.shadowing import refuse_shadowing
from learner.worker.learner import LearnerSpec
from learner.worker.module import ModuleSpec
from rewards.errors import InputError


def placement_of(config: GRPOConfig, nodes: list[Resources]) -> Placement:
    extras = config.custom_resources_per_env_runner, config.custom_resources_per_learner
    return place(config.settings(), nodes, *extras)


class Workers:
    """Nothing is loaded until `start_runners` and then `start_learners`."""

    def __init__(
        self,
        config: GRPOConfig,
        plan: Plan,
        trial: PlacementGroup | None = None,
        on_replaced: Callable[[list[int]], None] = lambda indices: None,
    ) -> None:
        cluster.connect()
        settings = plan.settings
        # A trial has only what Tune reserved for it.
        self.placement = placement_of(config, trial.bundle_specs if trial else cluster.nodes())
        refuse_shadowing(InputError, actors=bool(self.placement.bundles))
        self.failures = Failures(settings.max_failures)
        self.ranks = max(1, self.placement.learners.actors)
        self._on_replaced = on_replaced
        self.interrupted = False
        self.runners: GRPORunnerGroup
        self.learners: GRPOLearnerGroup
        self.version = 0
        self._linked: tuple[int, list[int]] | None = None  # when, and whom, NCCL last joined
        self._plan = plan
        self._config = config.replaced(**dict.fromkeys(USER_OBJECTS))  # Actors get specs instead.
        self._reservation = cluster.Reservation(
            self.placement, trial, config.placement_strategy, settings.startup_timeout_s
        )

    def start_runners(self) -> None:
        """Engines go first: on a shared GPU, vLLM sizes its cache while nothing else moves."""
        plan, settings, role = self._plan, self._plan.settings, self.placement.runners
        self._reservation.wait()
        self._budget = memory.budget(plan, self.placement, *self._reservation.gpu_sizes())
        logger.info(f"Placement: {self.placement}.")
        engine = EngineSpec(
            plan.model.spec,
            plan.model.chat,
            plan.context,
            name="vllm" if settings.weight_transport == "nccl" else settings.engine,
            gpus=role.gpus,
            shares_gpu=self.placement.shared,
            memory_share=self._budget.engine_share,
            args=settings.engine_args,
            images=plan.has_images,
        )
        spec = RunnerSpec(
            engine,
            plan.rules,
            plan.rewards,
            settings.reward_timeout_s,
            settings.reward_workers,
            role.threads,
        )
        self.runners = GRPORunnerGroup(self._config, spec, self._reservation)
        info = self.runners.start(self.runners.slots)
        if info is None:
            raise RuntimeError(f"No runner started: {'; '.join(self.runners.lost.values())}")
        self.engine: EngineInfo = info
        logger.info(f"Engine: {info.name}, {info.reason}.")
        self.sampler = Sampler(
            self.runners, self.attend, settings.max_groups_per_env_runner, settings.stall_timeout_s
        )

    def start_learners(self) -> GRPOLearnerGroup:
        """Also replaces a group that has failed. The new one holds the initial weights."""
        plan, settings = self._plan, self._plan.settings
        if first := not hasattr(self, "learners"):
            logger.info(f"Memory: {self._budget}.")
        else:
            self.learners.shutdown()
        self.sampler.clear()
        # Learners take any free bundle, so every runner must be in its own before they start.
        while self.runners.lost:
            self._replace_runners()
        self._reservation.wait()
        self.yield_gpus()
        module = ModuleSpec(
            plan.model.spec,
            settings.temperature,
            reference=settings.beta > 0,
            sharded=self._budget.sharded,
            share_prefixes=settings.share_prefixes,
            gradient_checkpointing=settings.gradient_checkpointing,
            freeze_vision_tower=settings.freeze_vision_tower,
            pictured=plan.model.pictured_prompts() if plan.has_images else (),
        )
        spec = LearnerSpec(
            module,
            plan.recipe.objective,
            self._budget.max_tokens,
            settings.grad_clip,
            betas=(settings.adam_beta1, settings.adam_beta2),
            weight_decay=settings.weight_decay,
            shares_gpu=self.placement.shared,
            offload_optimizer=settings.offload_optimizer,
            threads=self.placement.learners.threads,
        )
        self.learners = GRPOLearnerGroup(self._config, spec, self._reservation)
        note, dtype = self.learners.call("describe")[0]
        self.precision = "fp32" if dtype == self.engine.dtype == torch.float32 else "bf16"
        if first and note:
            logger.warning(note)
        return self.learners

    def utilisation(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Of the last iteration. A side counts as idle only if it has devices of its own."""
        runners, step_time = self.placement.runners.actors, metrics["step_time"]
        figures = {"compute/engine_s": self.sampler.engine_s / max(1, runners)}
        if runners and self.placement.learners.actors and not self.placement.shared:
            figures["idle/learners"] = metrics["timing/sampling"] / step_time
            figures["idle/runners"] = max(0.0, 1 - self.sampler.busy_s / runners / step_time)
        return figures

    def yield_gpus(self) -> None:
        """Before the learners need theirs. The next weights wake the engines."""
        if self.placement.shared:
            self.runners.each("sleep")

    def send_weights(self, version: int, slots: list[int] | None = None) -> None:
        self.version = version
        slots = self.runners.slots if slots is None else slots
        spec = self._plan.model.spec
        try:
            if not hasattr(self, "learners"):  # Evaluation alone.
                self._send_stored(spec.adapter_id, slots)
            elif spec.lora:
                self.runners.send_weights(self.learners.stream("adapter"), version, slots)
            elif self._plan.settings.weight_transport == "nccl":
                self._broadcast()
            else:
                self.runners.send_weights(self._weights(broadcast=False), version, slots)
        except RayError as error:  # A chunk is gone with the learner that made it.
            raise LearnerLost(f"a learner failed: {error}") from error

    def _send_stored(self, adapter_id: str | None, slots: list[int]) -> None:
        if adapter_id is None:
            self.runners.each("keep_weights", slots=slots)
        else:
            self.runners.send_weights([Chunk(lora.stored_adapter(adapter_id))], 0, slots)

    def _weights(self, broadcast: bool) -> Iterator[Any]:
        names = self.engine.takes_checkpoint_names
        return self.learners.stream(
            "weights", broadcast, dtype=self.engine.dtype, checkpoint_names=names
        )

    def _broadcast(self) -> None:
        """A group's members are fixed, so any recovery makes a new one, and all runners receive."""
        slots, width = self.runners.slots, max(1, self.placement.runners.gpus)

        def check(chunk: Any = None) -> Any:
            if self.runners.slots != slots:  # A broadcast has no time-out, so the sender is stuck.
                raise LearnerLost(f"NCCL lost a member: {'; '.join(self.runners.lost.values())}")
            return chunk

        if self._linked != (self.failures.total, slots):
            group = self.learners.call("host", 1 + width * len(slots))[0]
            self.runners.call(
                "join", {slot: (group, 1 + width * i) for i, slot in enumerate(slots)}
            )
            self._linked = check((self.failures.total, slots))
        self.runners.send_weights(map(check, self._weights(broadcast=True)), self.version, slots)
        check()

    def attend(self) -> None:
        """Replaces lost runners, which get the current weights before anything else."""
        while self.runners.lost and not self.interrupted:
            self.send_weights(self.version, self._replace_runners())
        if self.interrupted:
            raise Interrupted

    def _replace_runners(self) -> list[int]:
        self.failures.record("; ".join(self.runners.lost.values()))
        self.sampler.take_back(self.runners.lost)
        slots = self.runners.replace_lost()
        self._on_replaced([slot + 1 for slot in slots])
        return slots

    def stop(self) -> None:
        try:
            if hasattr(self, "learners"):
                self.learners.shutdown()
            if hasattr(self, "runners"):
                self.runners.stop()
        finally:
            self._reservation.release()
