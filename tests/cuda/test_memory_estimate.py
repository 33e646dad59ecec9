"""The plan's estimate against the peak of an update, at real models' width."""

import gc
from unittest import mock

import pytest

from benchmarks.shapes import FIELDS, SIZES, config_of
from learner.core.update import RankBatch
from learner.models.shape import Part
from learner.plan.memory_estimate import LearnerMemory
from scripts.fit_page import workload
from tests.cuda.learners import learner_on_gpu, long_samples

pytestmark = pytest.mark.fake_gpu

LORA = {"lora_rank": 16}
WAYS = [
    ("1.5B", {"optim": "adamw_8bit"}, 1, False, 2048),
    ("8B", LORA | {"load_in_4bit": True}, 1, False, 2048),
    ("32B", {}, 8, True, 4096),
]
# The same ways to train, at other sizes.
MORE = [
    ("1.5B", LORA, 1, False, 8192),
    ("1.5B", {}, 4, False, 16_384),
    ("8B", {}, 1, False, 8192),
    ("8B", {}, 8, False, 1024),
    ("32B", {}, 1, True, 16_384),
    ("32B", LORA, 1, False, 2048),
]


def model_and_workload(size, layers, keys):
    """Keeps only `layers` of the model's layers, unless that is None."""
    family, *values = SIZES[size]
    sizes = dict(zip(FIELDS, values, strict=True))
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    with mock.patch.dict(SIZES, {(name := f"{size}, {layers}"): (family, *sizes.values())}):
        return config_of(name), workload(name, **keys)


def tracked_peak(size, layers, keys, shards, recomputes, tokens, context=1):
    """Runs two micro-batches, so that the second has the first one's gradient beside it."""
    gc.collect()
    config, work = model_and_workload(size, layers, keys)
    planned = {"max_tokens": tokens, "recomputes": recomputes, "context_sizes": [context]}
    with learner_on_gpu(config, work.settings, work.model, shards, **planned) as (gpu, learner):
        learner.update(RankBatch([long_samples(2, context * tokens)], [1e-6]))
    return gpu.peak


@pytest.mark.parametrize(
    ("layers", "size", "keys", "shards", "recomputes", "tokens"),
    [
        *((4, *case) for case in WAYS),
        *(pytest.param(None, *case, marks=pytest.mark.thorough) for case in WAYS + MORE),
    ],
    ids=str,
)
def test_the_estimate_is_never_under_and_at_most_15_percent_over(
    on_fake_gpu, layers, size, keys, shards, recomputes, tokens
):
    peak = on_fake_gpu(tracked_peak, size, layers, keys, shards, recomputes, tokens)
    _, work = model_and_workload(size, layers, keys)
    estimate = LearnerMemory(work, 2, True, shards, recomputes).peak(tokens)
    print(f"The estimate is {estimate / peak:.3f} of {peak / 2**30:.1f} GiB.")
    assert peak <= estimate <= 1.15 * peak
    if (size, shards) == ("32B", 8):  # Without FSDP's root unit it would be under.
        rootless = work._replace(shape=work.shape._replace(root=Part(0, 0)))
        assert LearnerMemory(rootless, 2, True, shards, recomputes).peak(tokens) < peak


@pytest.mark.parametrize(
    ("layers", "size", "ranks", "recomputes", "tokens"),
    [
        (4, "8B", 2, True, 65_536),
        pytest.param(4, "1.5B", 4, False, 8192, marks=pytest.mark.thorough),  # with 2 key heads
        pytest.param(None, "8B", 8, True, 16_384, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_the_estimate_holds_where_learners_share_a_sample(
    on_fake_gpu, layers, size, ranks, recomputes, tokens
):
    peak = on_fake_gpu(tracked_peak, size, layers, {}, ranks, recomputes, tokens, ranks)
    _, work = model_and_workload(size, layers, {})
    estimate = LearnerMemory(work, 2, True, ranks, recomputes, context=ranks).peak(tokens)
    print(f"The estimate is {estimate / peak:.3f} of {peak / 2**30:.1f} GiB.")
    assert peak <= estimate <= 1.15 * peak
