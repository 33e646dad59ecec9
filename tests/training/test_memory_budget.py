"""Real models' shapes on real GPUs' sizes."""

import random
from dataclasses import replace

import pytest

from learner.plan.host_memory import Host
from learner.plan.layout_search import lay_out
from learner.plan.memory_budget import (
    CONTEXT,
    OVERHEAD,
    DoesNotFit,
    GpuInfo,
    budget,
    within_free_memory,
)
from learner.plan.memory_estimate import GIB
from learner.plan.placement import ClusterTooSmall, place
from learner.plan.plan import Plan
from rewards.base.errors import InputError
from scripts.fit_page import CARDS, planned, workload
from tests.runs import tiny_config

T4, SMALL, LARGE, H100 = (gpu_info for gpus, gpu_info in CARDS.values() if gpus == 1)
LORA = {"lora_rank": 16}
FOUR_BIT = LORA | {"load_in_4bit": True}


def fit(size, gpu_info, gpus=1, **keys):
    """With the layout that the keys alone give."""
    work = workload(size, **keys)
    return budget(work, place(work.settings, [{"CPU": 64, "GPU": gpus}]), gpu_info, gpu_info)


def laid_out(size, gpus, gpu_info=H100, **keys):
    placement = planned(workload(size, **keys), gpus, gpu_info).placement
    return placement.runners[:2], placement.learners.actors, placement.shared


def test_a_sample_too_long_for_the_gpu_turns_on_recomputation():
    short, long = (fit("3B", SMALL, **LORA, max_completion_length=n) for n in (256, 4096))
    assert (short.learner.recomputes, long.learner.recomputes) == (False, True)
    assert short.learner.peak(512 + 4096) > SMALL.memory - 2 * OVERHEAD
    assert long.max_tokens >= 512 + 4096


def test_the_longest_sample_is_measured_and_counts_every_turn(model_folder):
    from tests.episodes.test_envs import Counting

    def longest(**keys):
        plan = Plan.of(tiny_config(model_id=model_folder, **keys).settings())
        return plan.workload, len(plan.model.chat.tokenizer.encode("word " * 30))

    work, tokens = longest(dataset=[{"prompt": "a"}, {"prompt": "word " * 30}])
    assert (work.prompt, work.longest) == (tokens, tokens + 6)
    work, _ = longest(env=Counting, max_turns=4)
    assert work.longest == work.prompt + 4 * 6


@pytest.mark.parametrize(
    ("size", "gpu_info", "keys", "message", "remedy"),
    [
        ("1.5B", SMALL, {}, "learner won't fit.*of a 22.0 GiB.*lora_rank", LORA),
        ("1.5B", SMALL, {}, "adamw_8bit", {"optim": "adamw_8bit"}),
        ("14B", SMALL, LORA, "load_in_4bit", FOUR_BIT),
        (
            "8B",
            SMALL,
            LORA | {"max_completion_length": 30_000},
            "30512 tokens.*lower max_completion_length",
            {"max_completion_length": 1000},
        ),
        (
            "1.5B",
            LARGE,
            {"max_tokens_per_microbatch": 500_000},
            "lower max_tokens_per_microbatch",
            {"max_tokens_per_microbatch": 32_768},
        ),
        (
            "1.5B",
            LARGE,
            {"engine_args": {"gpu_memory_utilization": 0.05}},
            "engine won't fit.*can have 2.2 GiB",
            {"engine_args": {}},
        ),
    ],
)
def test_what_will_not_fit_is_named_with_a_key_that_makes_it_fit(
    size, gpu_info, keys, message, remedy
):
    with pytest.raises(DoesNotFit, match=message):
        fit(size, gpu_info, **keys)
    fitted = fit(size, gpu_info, **keys | remedy)
    assert fitted.learner.peak(fitted.max_tokens) < gpu_info.memory


def test_a_gpu_without_bf16_is_counted_in_fp32():
    old, new = fit("1.5B", T4, **LORA), fit("1.5B", GpuInfo(T4.memory), **LORA)
    assert old.engine.weights == 2 * new.engine.weights
    assert old.learner.frozen == 2 * new.learner.frozen


def test_a_4_bit_base_puts_4b_on_a_t4_and_14b_on_24_gb():
    assert fit("4B", T4, **FOUR_BIT).engine.concurrency >= 8
    assert fit("14B", SMALL, **FOUR_BIT).learner.offloads_frozen


def test_a_sharing_engine_leaves_room_for_adams_state():
    kept, offloaded = fit("1.5B", LARGE), fit("1.5B", LARGE, offload_optimizer=True)
    assert not kept.learner.offloads
    assert (1 - kept.engine.share) * LARGE.memory > 12 * 1.54e9
    gained = (offloaded.engine.share - kept.engine.share) * LARGE.memory
    assert gained == pytest.approx(8 * workload("1.5B").shape.whole.trained)
    assert fit("1.5B", LARGE, gpus=2).engine.share == 0.9
    assert fit("32B", H100, 8, num_learners=8, num_gpus_per_env_runner=2).learner.offloads


def test_a_given_share_makes_the_learner_offload_or_is_refused():
    assert fit("1.5B", LARGE, engine_args={"gpu_memory_utilization": 0.8}).learner.offloads
    with pytest.raises(
        DoesNotFit, match=r"gpu_memory_utilization is 0.9, but the learner keeps 6.8"
    ):
        fit("1.5B", LARGE, engine_args={"gpu_memory_utilization": 0.9})


def on_host(gpu_info, memory, gpus=1):
    return gpu_info._replace(host=Host(memory * GIB, gpus))


def test_the_base_is_offloaded_only_where_a_larger_cache_shortens_the_step():
    chosen, cramped = fit("4B", SMALL, **LORA), fit("4B", on_host(SMALL, 21), **LORA)
    assert (chosen.learner.offloads_frozen, cramped.learner.offloads_frozen) == (True, False)
    assert chosen.engine.concurrency > 3 * cramped.engine.concurrency
    assert chosen.step_s < cramped.step_s
    assert not fit(
        "4B", SMALL, **LORA, prompts_per_iteration=1, num_generations=4
    ).learner.offloads_frozen


def test_the_step_counts_the_way_of_the_weights_and_each_move_to_the_host():
    def step(**keys):
        few = {"prompts_per_iteration": 1, "share_gpus": True}  # so that the cache is no limit
        return fit("1.5B", H100, 2, **few | keys).step_s

    plain, apart = step(), {"share_gpus": False}
    assert step(offload_optimizer=True) > plain + 2
    assert step(weight_transport="object_store") > plain + 2
    assert step(**apart, weight_transport="nccl") < step(**apart) - 2
    assert step(**apart, weight_transport="object_store") < step(weight_transport="object_store")


def test_each_sequence_of_a_recurrent_model_has_room_for_its_state():
    engine = fit("3.5-4B", on_host(SMALL, 24), **LORA).engine
    state = 24 * 32 * 128 * 128 * 4  # layers, heads, a head's matrix, and fp32
    assert engine.cache / state / 2 < engine.max_sequences < engine.cache / state < 256
    assert fit("4B", SMALL, **LORA).engine.max_sequences == 256


def test_a_host_too_small_for_the_base_and_the_sleeping_engine_is_refused_with_a_way_out():
    with pytest.raises(
        DoesNotFit, match=r"host memory \(RAM\).* of 32.0 GiB.*load_in_4bit"
    ) as error:
        fit("8B", on_host(SMALL, 32), **LORA)
    assert "15.3 GiB for frozen weights" in str(error.value)
    assert "GiB for sleeping engines" in str(error.value)
    assert fit("8B", on_host(SMALL, 32), **FOUR_BIT).host.total < 30 * GIB
    assert 2 * 15.3 * GIB < fit("8B", on_host(SMALL, 64), **LORA).host.total < 48 * GIB


def test_a_node_holds_the_share_of_each_of_its_gpus():
    def adam(gpus_on_a_node):
        keys = {"num_learners": 8, "num_gpus_per_env_runner": 2}
        return fit("32B", on_host(H100, 1000, gpus_on_a_node), 8, **keys).host.parts["Adam's state"]

    assert adam(8) == 2 * adam(4) == 8 * workload("32B").shape.whole.trained


def test_engines_on_a_small_host_are_not_charged_for_the_learners_on_a_large_one():
    work = workload("3B", offload_optimizer=True)
    placement = place(work.settings, [{"CPU": 8, "GPU": 1}] * 2)
    small, large = on_host(H100, 12), on_host(H100, 64)
    assert budget(work, placement, small, large).host.fits
    with pytest.raises(DoesNotFit, match="set offload_optimizer to false"):
        budget(work, placement, large, small)


def test_a_layout_is_chosen_that_fits_the_host():
    assert laid_out("8B", 2, SMALL, **LORA, prompts_per_iteration=256)[2]
    assert not laid_out("8B", 2, on_host(SMALL, 32, 2), **LORA, prompts_per_iteration=256)[2]


def test_micro_batches_shrink_to_what_a_sleeping_engine_leaves_free():
    planned = fit("3B", SMALL, **LORA)

    def measured(held):
        return within_free_memory(planned, SMALL.memory - CONTEXT - held * GIB)

    assert measured(1) == measured(0.5) == planned
    assert measured(4).max_tokens < planned.max_tokens
    assert (planned.learner.recomputes, measured(13).learner.recomputes) == (False, True)
    for held in (4, 13):
        budget = measured(held)
        assert budget.learner.peak(budget.max_tokens) < SMALL.memory - OVERHEAD - held * GIB
        assert budget.engine == planned.engine
    with pytest.raises(
        DoesNotFit, match=r"only 5.0 GiB.*asleep.* hold 16.0 GiB.*end those processes"
    ):
        measured(16)


def test_learners_shard_when_a_whole_copy_would_crowd_the_gpu():
    assert fit("1.5B", SMALL, gpus=8, num_learners=4).sharded
    assert not fit("1.5B", H100, gpus=8, num_learners=4).sharded


def test_32b_trains_in_full_on_one_node_by_sharing_it_with_wide_engines():
    (runners, width), learners, shared = laid_out("32B", 8)
    assert (runners * width, learners, shared) == (8, 8, True)
    assert width > 1


def test_a_run_is_not_refused_for_gpus_that_are_not_known_yet():
    work, nodes = workload("32B"), [{"CPU": 64, "GPU": 4}]
    with pytest.raises(DoesNotFit):
        lay_out(work, 4, nodes, H100)
    assert lay_out(work, 4, nodes, None).learners.actors == 4


def test_no_engine_spans_gpus_unless_it_is_vllm():
    work = workload("32B", **LORA)
    widths = [
        planned(work._replace(vllm=vllm), 8, H100).placement.runners.gpus for vllm in (True, False)
    ]
    assert widths[0] > widths[1] == 1


def test_a_run_takes_the_gpus_that_its_batch_can_use():
    assert laid_out("1.5B", 8, prompts_per_iteration=256) == ((8, 1), 8, True)
    (runners, _), learners, _ = laid_out("1.5B", 8, prompts_per_iteration=1, num_generations=2)
    assert runners == 1
    assert learners <= 2


def test_sampling_that_runs_ahead_gets_gpus_of_its_own():
    (runners, width), learners, shared = laid_out(
        "8B", 8, max_staleness=2, **LORA, prompts_per_iteration=256
    )
    assert (runners * width + learners, shared) == (8, False)


def test_scale_keys_that_are_set_win():
    assert laid_out("1.5B", 8, num_learners=3, prompts_per_iteration=256)[1] == 3
    assert not laid_out("1.5B", 8, share_gpus=False, prompts_per_iteration=256)[2]
    work = workload("1.5B", num_learners=4, num_env_runners=2)
    assert lay_out(work, 2, [{"CPU": 8, "GPU": 8}], H100).gpus == 6
    assert lay_out(workload("1.5B"), 0, [{"CPU": 8, "GPU": 8}], H100).bundles == []
    with pytest.raises(ClusterTooSmall, match="total_gpus is 9, but the cluster has 8"):
        lay_out(work, 9, [{"CPU": 8, "GPU": 8}], H100)


@pytest.mark.parametrize("seed", range(12))
def test_a_layout_fits_beats_the_default_and_is_found_again_from_its_bundles(seed):
    pick = random.Random(seed).choice
    keys = {"prompts_per_iteration": pick([1, 8, 512]), "max_staleness": pick([0, 0, 2])}
    work = workload(pick(["0.6B", "8B", "14B"]), **keys, **pick([LORA, FOUR_BIT]))
    nodes, gpu_info = (
        [{"CPU": 32, "GPU": pick([2, 4, 8])}] * pick([1, 3]),
        GpuInfo(pick([44, 79]) * GIB),
    )
    total = pick([2, nodes[0]["GPU"] * len(nodes)])
    chosen, default = lay_out(work, total, nodes, gpu_info), place(work.settings, nodes)
    assert chosen.fitting(nodes).gpus <= total
    ours, theirs = (budget(work, p, gpu_info, gpu_info).step_s for p in (chosen, default))
    assert ours <= 1.05 * theirs
    trial = [chosen.driver, *chosen.bundles]
    assert (
        lay_out(work, chosen.gpus, trial, gpu_info, bundles=chosen.bundles).bundles
        == chosen.bundles
    )


def test_learners_share_a_sample_only_if_it_does_not_fit_otherwise():
    sizes = {}
    for tokens in (16_384, 65_536, 131_072, 262_144):
        fitted = planned(workload("8B", max_completion_length=tokens - 512), 8, H100)
        sizes[tokens] = fitted.learner.context
        assert fitted.learner.peak(fitted.learner.longest) < H100.memory - OVERHEAD
        assert ("sharing each micro-batch" in str(fitted)) == (fitted.learner.context > 1)
    assert sizes == {16_384: 1, 65_536: 1, 131_072: 2, 262_144: 4}
    with pytest.raises(DoesNotFit, match="leave context_parallel_size to the plan"):
        planned(workload("8B", max_completion_length=131_072, context_parallel_size=1), 8, H100)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"context_parallel_size": 3}, "must divide the heads.*can work: 1, 2, 4\\."),
        ({"context_parallel_size": 4, "num_learners": 6}, r"num_learners \(6\).*can work: 1, 2\."),
        ({"context_parallel_size": 2, "share_prefixes": False}, "share_prefixes is false"),
    ],
)
def test_a_context_size_that_cannot_work_is_refused_with_those_that_can(
    model_folder, keys, message
):
    with pytest.raises(InputError, match=message):
        Plan.of(tiny_config(model_id=model_folder, **keys).settings())


def test_deltas_are_planned_where_they_help_and_the_host_has_room():
    apart = {"num_env_runners": 1, "num_learners": 2, "share_gpus": False}
    roomy = fit("4B", H100._replace(host=Host(512 * GIB, 8)), 3, **apart)
    size = 2 * roomy.learner.work.shape.whole.total
    assert roomy.deltas and roomy.host.parts["the last sync's weights"] == 2 * size
    tight = Host(int(roomy.host.total - size), 8)
    assert not fit("4B", H100._replace(host=tight), 3, **apart).deltas
    for keys in (LORA, {"precision": "fp32"}, {"weight_transport": "nccl"}):
        work = workload("1.5B", **apart, **keys)
        work = work._replace(model=replace(work.model, precision=keys.get("precision", "auto")))
        assert not budget(work, roomy.placement, H100, H100).deltas
    assert not fit("1.5B", H100).deltas  # over IPC
