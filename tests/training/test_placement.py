import pytest

from learner.plan.placement import ClusterTooSmall, place
from learner.settings.validation import Settings
from rewards.base.errors import InputError


def on(gpus, nodes=1, cpus=16, **keys):
    return place(Settings(**keys), [{"CPU": cpus, "GPU": gpus}] * nodes)


def gpus_of(placement):
    return [bundle.get("GPU", 0) for bundle in placement.bundles]


def test_without_gpus_everything_runs_in_this_process():
    placement = on(0)
    assert (placement.runners.actors, placement.learners.actors, placement.bundles) == (0, 0, [])


def test_a_driver_and_three_actors_fit_two_cores():
    placement = on(0, cpus=2, num_env_runners=1, num_learners=2)
    assert placement.driver["CPU"] + sum(bundle["CPU"] for bundle in placement.bundles) <= 2
    assert (placement.runners.threads, placement.learners.threads) == (2, 1)


def test_a_single_gpu_is_reserved_and_shared():
    placement = on(1)
    assert placement.shared
    assert gpus_of(placement) == [1]
    assert placement.runners.request["GPU"] == placement.learners.request["GPU"] == 0.5


@pytest.mark.parametrize(
    ("gpus", "keys", "shared", "bundles"),
    [
        (2, {}, False, [1, 1]),
        (8, {"num_learners": 4}, False, [1] * 5),
        (4, {"num_learners": 4}, True, [1] * 4),
        (8, {"num_learners": 2, "share_gpus": True}, True, [1, 1]),
        (
            8,
            {"num_learners": 4, "num_env_runners": 2, "num_gpus_per_env_runner": 2},
            False,
            [2, 2, 1, 1, 1, 1],
        ),
        (8, {"num_gpus_per_env_runner": 2, "share_gpus": True}, True, [2]),
        (8, {"num_learners": 8, "num_gpus_per_env_runner": 4}, True, [4, 4]),
        (1, {"num_gpus_per_env_runner": 0}, False, [1]),
        (1, {"num_learners": 0}, True, []),
    ],
)
def test_layouts(gpus, keys, shared, bundles):
    placement = on(gpus, **keys)
    assert (placement.shared, gpus_of(placement)) == (shared, bundles)
    # A Tune trial plans again from its own bundles, and must come to the same.
    again = place(Settings(**keys), [placement.driver, *placement.bundles])
    assert (again.shared, again.bundles) == (placement.shared, placement.bundles)


def test_a_trial_that_computes_in_its_own_process_reserves_the_gpu():
    assert on(4, num_learners=0, num_env_runners=0).driver["GPU"] == 1


@pytest.mark.parametrize(
    ("cluster", "keys", "message"),
    [
        ({"gpus": 2}, {"num_learners": 3, "num_env_runners": 1}, "4 GPU and the cluster has 2"),
        ({"gpus": 0}, {"num_gpus_per_learner": 1}, "1 GPU and the cluster has 0"),
        ({"gpus": 0, "cpus": 2}, {"num_learners": 12}, "3 CPU and the cluster has 2"),
        ({"gpus": 1, "nodes": 4}, {"num_gpus_per_env_runner": 2}, "on one node"),
    ],
)
def test_too_small_a_cluster_is_refused_with_what_is_missing(cluster, keys, message):
    with pytest.raises(ClusterTooSmall, match=message):
        on(**cluster, **keys)


@pytest.mark.parametrize(
    ("gpus", "keys", "message"),
    [
        (1, {"max_staleness": 1}, "can't overlap"),
        (8, {"share_gpus": True, "num_learners": 3, "num_env_runners": 2}, "share_gpus needs"),
        (2, {"num_learners": 0, "num_env_runners": 1}, "make both at least 1"),
        (2, {"parallelism": "fsdp"}, "2 or more"),
    ],
)
def test_layouts_that_cannot_work_are_refused(gpus, keys, message):
    with pytest.raises(InputError, match=message):
        on(gpus, **keys)
