"""Which finished groups make up a batch, when sampling runs ahead."""

import json
import random
from collections import Counter

import pytest

from learner.plan.plan import Plan
from learner.records import Progress
from tests.runs import tiny_config
from tests.training.simulated_runners import SimulatedRun

ROWS = [{"question": f"Row {n}?", "n": n} for n in range(40)]
LONG = [{"question": "x y " * 400, "n": -1}]


def plan_of(model_folder, **keys):
    return Plan.of(tiny_config(model_id=model_folder, **{"dataset": ROWS} | keys).settings())


def long_tailed(task):
    rng = random.Random(task.seed)
    rewards = [float(rng.random() < 0.3) for _ in range(task.size)]
    return rewards, int(rng.lognormvariate(2, 1)) + 1


def identities(batches):
    return sorted((g.task.number, g.task.part, g.task.seed) for b in batches for g in b.groups)


@pytest.mark.parametrize("seed", range(12))
def test_every_task_is_trained_once_and_within_its_staleness(model_folder, seed):
    rng = random.Random(seed)
    size, staleness, iterations = rng.choice([1, 3, 8]), rng.choice([1, 2, 5]), 16
    keys = {"prompts_per_iteration": size, "iterations": iterations}
    keys["max_groups_per_env_runner"] = rng.choice([2, 128])
    keys |= {"mixture": {"a": {"weight": 2}, "b": {"dataset": ROWS[:3] + LONG}}} if seed % 2 else {}
    plan = plan_of(model_folder, max_staleness=staleness, **keys)
    options = {"runners": 3, "dies": lambda: seed % 3 == 0 and rng.random() < 0.02}

    batches, progress = [], Progress()
    for stop in (*sorted(rng.sample(range(1, iterations), 2)), iterations):
        run = SimulatedRun(plan, long_tailed, start=progress, **options)
        batches += [run.train() for _ in range(stop - progress.iteration)]
        progress = Progress(**json.loads(json.dumps(run.progress.as_stored())))

    for iteration, batch in enumerate(batches):
        assert len(batch.groups) == size
        assert all(iteration - g.summary.oldest_version <= staleness for g in batch.groups)
    in_order = SimulatedRun(plan_of(model_folder, **keys), long_tailed)
    expected = [in_order.train() for _ in range(iterations)]
    assert identities(batches) == identities(expected)
    assert progress == in_order.progress
    assert sum(batch.too_long for batch in batches) == sum(batch.too_long for batch in expected)
    assert not any(batch.skipped for batch in batches)


@pytest.mark.parametrize("seed", range(3))
def test_dynamic_sampling_keeps_to_the_staleness_too(model_folder, seed):
    keys = {"max_staleness": 2, "prompts_per_iteration": 4, "dynamic_sampling_rounds": 2}
    run = SimulatedRun(plan_of(model_folder, seed=seed, iterations=20, **keys), long_tailed, 2)
    batches = [run.train() for _ in range(20)]
    for iteration, batch in enumerate(batches):
        assert all(iteration - one.oldest_version <= 2 for one in batch.summaries)
    assert sum(len(batch.summaries) for batch in batches) == len(run.begun) > 80


def test_a_slow_group_is_trained_later_and_holds_up_no_batch(model_folder):
    def outcome(task):
        return [0.0, 1.0] * 2, 25 if task.number == 2 else 1

    run = SimulatedRun(plan_of(model_folder, max_staleness=3), outcome, update_s=10)
    batches = [run.train() for _ in range(5)]
    numbers = [[group.task.number for group in batch.groups] for batch in batches]
    assert numbers == [[0, 1], [3, 4], [5, 6], [2, 7], [8, 9]]
    assert batches[1].after.pending == [(2, "main", 2)] and batches[3].after.pending is None
    assert run.now == 1 + 5 * 10


def test_rows_known_to_be_long_start_first_and_are_spread_over_the_runners(model_folder):
    def outcome(task):
        return [0.0, 1.0] * 2, 1 + task.row.columns["n"] // 512

    rows = [{"question": f"Row {n}?", "n": n} for n in range(1024)]
    keys = {"dataset": rows, "prompts_per_iteration": 1024, "max_groups_per_env_runner": 999}
    run = SimulatedRun(plan_of(model_folder, **keys), outcome, runners=256)
    run.train(), run.begun.clear(), run.train()
    by_runner = [[outcome(t)[1] for own, t in run.begun if own == slot] for slot in run.slots]
    assert Counter(map(tuple, by_runner)) == {(2, 2, 1, 1): 256}
