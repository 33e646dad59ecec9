"""Builds the specs that runners and learners are started with."""

from dataclasses import replace

from env_runners.engines.spec import EngineSpec
from env_runners.runner import EngineInfo, RunnerSpec
from learner.core.objective.stop_tokens import StopTokens
from learner.core.objective.top_p_filter import TokenFilter
from learner.learner_spec import LearnerSpec
from learner.plan.memory_budget import MemoryBudget
from learner.plan.placement import Placement
from learner.plan.plan import Plan
from learner.settings.validation import USER_OBJECTS


def runner_spec(plan: Plan, placement: Placement, budget: MemoryBudget) -> RunnerSpec:
    # Engines sample a probe to check their weights where training samples can't show a fault: stale
    # ones differ anyway, and one runner's log-prob gap would be lost in the mean over many.
    probes = plan.trains and (plan.settings.max_staleness > 0 or placement.runners.actors > 1)
    engine = EngineSpec(
        plan.model.spec,
        plan.model.chat,
        plan.context,
        name="vllm" if plan.settings.weight_transport == "nccl" else plan.settings.engine,
        gpus=placement.runners.gpus,
        shares_gpu=placement.shared,
        memory_share=budget.engine.share,
        cache_tokens=budget.engine.cache_tokens,
        max_sequences=budget.engine.max_sequences if budget.engine.gpu_memory else None,
        args=plan.settings.engine_args,
        images=plan.has_images,
        probe_temperature=plan.settings.temperature if probes else None,
        in_driver=not placement.runners.actors,
    )
    return RunnerSpec(
        engine,
        {name: part.episode_config for name, part in plan.parts.items()},
        placement.runners.threads,
    )


def _stop_tokens(plan: Plan) -> StopTokens | None:
    if plan.teacher is None:
        return None
    stops = StopTokens(plan.model.chat.eos_ids, plan.teacher.chat.eos_ids)
    return stops if stops.student and len(stops.student | stops.teacher) > 1 else None


def learner_spec(
    plan: Plan, placement: Placement, budget: MemoryBudget, engine: EngineInfo | None
) -> LearnerSpec:
    # vLLM's kernel for GPUs keeps exactly top_k tokens. Its code for CPUs keeps ties too.
    splits_ties = engine is not None and engine.name == "vllm" and placement.runners.gpus > 0
    token_filter = TokenFilter.of(plan.settings, splits_ties)
    return LearnerSpec(
        plan.settings.model_copy(update=dict.fromkeys(USER_OBJECTS)),
        plan.model.spec,
        replace(plan.objective, token_filter=token_filter, stop_tokens=_stop_tokens(plan)),
        pictured=plan.model.pictured_prompts() if plan.has_images else (),
        sharded=budget.sharded,
        max_tokens=budget.max_tokens,
        recomputes=budget.learner.recomputes,
        offloads=budget.learner.offloads,
        offloads_frozen=budget.learner.offloads_frozen,
        shares_gpu=placement.shared,
        threads=placement.learners.threads,
        teacher=plan.teacher.spec if plan.teacher else None,
        encoder=plan.demonstrations.encoder if plan.demonstrations else None,
        warm_up=plan.warm_up,
        sends_deltas=budget.deltas,
        context_sizes=budget.context_sizes,
    )
