"""`prompt_selection: adaptive`, and the rows' records that every run keeps."""

import json
import random
import tracemalloc
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest

from env_runners.records import derive_seed
from learner.cli.train_command import progress_line
from learner.data import prompt_selection
from learner.data.row_history import RowHistory
from learner.data.task_stream import NoRows, TaskSource
from learner.plan.plan import Plan
from learner.records import RowResult
from learner.report.page import write_report
from tests.runs import assert_equal, lines, rollouts, tiny_config, weights
from tests.training.simulated_runners import SimulatedRun

ADAPTIVE = {"prompt_selection": "adaptive", "num_generations": 8, "prompts_per_iteration": 4}


def rows(count, tag=""):
    """One row in four is live: only its rewards can differ."""
    return [{"question": f"Row {tag}{n}?", "live": n % 4 == 0, "n": n} for n in range(count)]


def simulated(model_folder, reward, count=96, **keys):
    """`reward` gets the row's columns and the completion's own random numbers."""

    def outcome(task):
        rngs = (random.Random(derive_seed(task.seed, index, 1)) for index in range(task.size))
        return [reward(task.row.columns, rng) for rng in rngs], 1 + task.seed % 3

    config = tiny_config(model_id=model_folder, **ADAPTIVE | {"dataset": rows(count)} | keys)
    return SimulatedRun(Plan.of(config.settings()), outcome, runners=2, update_s=2)


def trained(run, iterations):
    return [group for _ in range(iterations) for group in run.train().groups]


def live_share(groups):
    return fmean(group.task.row.columns["live"] for group in groups)


REWARDS = {
    "too hard": lambda row, rng: float(row["live"] and rng.random() < 0.4),
    "too easy": lambda row, rng: float(not row["live"] or rng.random() < 0.6),
    "huge": lambda row, rng: 1e30 * (row["live"] and rng.random() < 0.4),
    "continuous": lambda row, rng: row["n"] % 3 - 50 + rng.gauss(0, 1 if row["live"] else 0.01),
}


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("kind", REWARDS)
def test_samples_go_to_the_rows_whose_rewards_differ(model_folder, kind, staleness):
    run = simulated(model_folder, REWARDS[kind], max_staleness=staleness)
    trained(run, 50)  # A row is written off only after a few tries.
    run.begun.clear()
    groups = trained(run, 40)
    assert live_share(groups) > 0.85
    useful = 8 * sum(group.task.row.columns["live"] for group in groups)
    assert useful / sum(task.size for _, task in run.begun) > 0.6  # and 0.25 under shuffle


@pytest.mark.parametrize("chance", [0.0, 0.05, 0.5])
def test_rows_that_are_all_alike_are_hardly_screened(model_folder, chance):
    run = simulated(model_folder, lambda row, rng: float(rng.random() < chance), count=400)
    trained(run, 50)
    assert sum(task.size for _, task in run.begun) < 1.1 * 50 * 4 * 8


def test_a_row_that_was_too_hard_comes_back_once_the_model_can_solve_it(model_folder):
    improved = False

    def reward(row, rng):
        return float((row["live"] or (improved and row["n"] == 1)) and rng.random() < 0.5)

    run = simulated(model_folder, reward, count=32)
    trained(run, 30)
    assert [group.task.row.columns["n"] for group in trained(run, 50)].count(1) <= 2
    improved = True
    assert [group.task.row.columns["n"] for group in trained(run, 300)][-200:].count(1) > 10


def test_no_row_is_shut_out_for_good(model_folder):
    run = simulated(model_folder, REWARDS["too hard"], count=16)
    trained(run, 20)
    run.begun.clear()
    assert live_share(trained(run, 300)) > 0.9
    assert {task.row.columns["n"] for _, task in run.begun} == set(range(16))


def of_kinds(count):
    """Rows whose prompts show which of them are live."""
    return [
        row | {"question": f"{'Add' if row['live'] else 'Prove'} {row['n']}"} for row in rows(count)
    ]


def test_on_a_first_pass_rows_like_those_with_no_signal_are_skipped_unscreened(model_folder):
    run = simulated(model_folder, REWARDS["too hard"], dataset=of_kinds(4000))
    trained(run, 5)
    run.begun.clear()
    assert live_share(trained(run, 40)) > 0.85
    assert run.progress.cursor < 4000
    assert sum(task.size for _, task in run.begun) < 1.05 * 40 * 4 * 8


def test_samples_move_on_from_rows_that_have_been_learned_to_those_now_in_reach(model_folder):
    def reward(row, rng):
        chances = (1.0, 0.4) if improved else (0.4, 0.0)
        return float(rng.random() < chances[not row["live"]])

    improved = False
    run = simulated(model_folder, reward, dataset=of_kinds(96))
    assert live_share(trained(run, 30)[40:]) > 0.85
    improved = True
    assert live_share(trained(run, 45)[120:]) < 0.15


def test_parts_keep_their_shares_and_are_judged_by_their_own_rewards(model_folder):
    def reward(row, rng):
        return row.get("scale", 1) * REWARDS["too hard"](row, rng)

    large = [row | {"scale": 1000} for row in rows(48, "large")]
    run = simulated(model_folder, reward, mixture={"a": {"weight": 3}, "b": {"dataset": large}})
    trained(run, 80)
    groups = trained(run, 30)
    assert [group.task.part for group in groups].count("b") == 30
    for part in "ab":
        assert live_share([group for group in groups if group.task.part == part]) > 0.75


def test_held_out_rows_are_not_screened_and_every_other_row_is_accounted_for(model_folder):
    data = [*rows(40), {"question": "x y " * 400, "live": True, "n": -1}]
    run = simulated(model_folder, REWARDS["too hard"], dataset=data, eval_dataset=data[:8])
    batches = [run.train() for _ in range(20)]
    assert not {task.row.columns["n"] for _, task in run.begun} & set(range(8))
    held_out = run.plan.training.sources["main"].skips(0, run.progress.cursor)
    counted = sum(len(batch.groups) + batch.skipped + batch.too_long for batch in batches)
    assert counted + held_out == run.progress.cursor


CHANCES, PAYS = np.array([0.7, 0.15, 0.15]), np.array([0.0, 0.2, 1.0])  # of a toy policy's actions


def gradient_errors(model_folder):
    """The mean gradient of the logits on screened rows, off the true one by standard errors."""

    def reward(row, rng):
        return rng.choices(PAYS.tolist(), CHANCES)[0] if row["n"] % 3 == 0 else 0.0

    keys = {"scale_rewards": "none", "prompts_per_iteration": 16, "max_completion_length": 2}
    run, gradients = simulated(model_folder, reward, count=12_000, **keys), []
    for batch in [run.train() for _ in range(50)][3:]:
        for group, advantages in zip(batch.groups, batch.advantages, strict=True):
            if group.task.row.columns["n"] % 3 == 0:
                actions = np.equal.outer(group.summary.rewards, PAYS)
                gradients.append(advantages @ (actions - CHANCES) / 7)  # The mean has its own.
    screened = sum(task.size == 2 for _, task in run.begun)
    assert screened > 4 * len(gradients) > 1200
    true = CHANCES * (PAYS - CHANCES @ PAYS)
    return (np.mean(gradients, 0) - true) / np.std(gradients, 0) * len(gradients) ** 0.5


def test_a_screened_group_has_the_true_gradient_and_would_not_if_it_kept_its_screen(
    model_folder, monkeypatch
):
    assert np.abs(gradient_errors(model_folder)).max() < 3
    monkeypatch.setattr(prompt_selection, "derive_seed", lambda seed: seed)
    assert np.abs(gradient_errors(model_folder)).max() > 6


@pytest.mark.parametrize("seed", range(4))
def test_a_record_has_the_variance_within_groups_and_survives_storing(seed):
    rng, history = np.random.default_rng(seed), RowHistory({"a": 5}, group_size=8)
    before, after = rng.normal(-40, 3, 8), rng.normal(10, 0.1, 8)
    history.add(RowResult("a", 3, 1, n, own.tolist()) for n, own in enumerate([before, after]))
    record = history.records["a"][3]
    assert (record["samples"], record["iteration"]) == (12, 1)
    assert record["mean"] == pytest.approx((before.mean() + 2 * after.mean()) / 3)
    assert record["variance"] == pytest.approx((before.var(ddof=1) + 2 * after.var(ddof=1)) / 3)
    (other := RowHistory({"a": 5}, 8)).add([RowResult("a", 0, 1, 0, [1.0])])
    other.load(stored := history.as_stored())
    assert len(stored["a"]) == 1 and np.array_equal(other.records["a"], history.records["a"])


def test_a_million_rows_take_under_50_mib():
    tracemalloc.start()
    try:
        source = TaskSource("dataset", NoRows(10**6), None, 9, 8, None, 0)
        history, cursor = RowHistory({"main": 10**6}, 8), 10**6 - 10
        history.add(
            RowResult("main", source.index(n), 1, 0, [n % 4 == 0, 0] * 4)
            for n in range(cursor - 99, cursor)
        )
        selection = prompt_selection.Selection.at(source, history.records["main"], cursor)
        assert len(list(selection.screens(cursor, 512, ()))) < 8192
        assert next(selection.chosen(cursor + 100)) > 10**6
        assert 32e6 < tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


SCORING = """
def if_live(completion_ids, live, **kwargs):
    return [float(own and ids[0] % 2) for ids, own in zip(completion_ids, live)]

def by_answer(completion_ids, n, **kwargs):
    return [float(own == 1 or (own > 1 and index % 2)) for index, own in enumerate(n)]

def agent(row, base_url, api_key):
    import json, urllib.request
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
    headers = {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    return float(row["live"] and sum(reply.encode()) % 2)
"""
exec(SCORING, USERS := {"__name__": "__main__"})  # These travel by value, without this module.
REAL = ADAPTIVE | {"dataset": rows(16), "rewards": [USERS["if_live"]], "max_completion_length": 2}
REAL |= {"num_generations": 4, "lr": 1e-4}


class PaysIfLive(gym.Env):
    def reset(self, *, seed=None, options=None):
        self.live = options["live"]
        return "Go.", {}

    def step(self, action):
        return "", float(self.live and sum(action.encode()) % 2), True, False, {}


@pytest.mark.parametrize(
    "keys",
    [
        {"max_staleness": 1},
        {"env": PaysIfLive, "rewards": []},
        pytest.param({"agent": USERS["agent"], "rewards": []}, marks=pytest.mark.cluster),
        pytest.param({"engine": "vllm"}, marks=pytest.mark.vllm),
    ],
    ids=["stale", "env", "agent", "vllm"],
)
def test_a_real_run_trains_on_the_live_rows_and_says_so(build, tmp_path, keys):
    algorithm = build(output_dir=tmp_path, **REAL | {"dataset": rows(32)} | keys)
    results = [algorithm.train() for _ in range(20)]
    numbers = [int(g["row"].split()[-1]) for batch in rollouts(tmp_path)[12:] for g in batch]
    assert fmean((number - 1) % 4 == 0 for number in numbers) > 0.7
    assert sum(result["screening/tokens"] for result in results) > 0
    assert fmean(result["prompts/chosen_ratio"] for result in results[12:]) < 0.5
    assert "of rows chosen" in progress_line(results[-1], 12, 0)


def test_a_resumed_run_equals_an_unbroken_one_however_it_was_stored_or_evaluated(build, tmp_path):
    def state(algorithm):
        records = algorithm.get_state()["row_records"]["main"].tolist()
        return algorithm.get_state()["progress"], records

    whole = build(**REAL)
    skipped = [whole.train()["prompts/skipped"] for _ in range(8)]
    assert sum(skipped[:5]) and sum(skipped[5:])

    keys = REAL | {
        "output_dir": tmp_path,
        "eval_dataset": rows(6, "held"),
        "evaluation_interval": 2,
    }
    first = build(**keys | {"iterations": 5, "checkpoint_interval": 4})
    assert [first.train() for _ in range(5)][-1]["evaluation"]["prompts"] == 6
    in_memory = build(**REAL)
    in_memory.set_state(first.get_state())
    first.stop()
    (damaged,) = tmp_path.glob("checkpoints/000005/*/rows.npz")
    damaged.write_bytes(damaged.read_bytes()[:-1])
    resumed = build(**keys)
    assert resumed.iteration == 4
    for algorithm in (resumed, in_memory):
        while algorithm.iteration < 8:
            algorithm.train()
        assert_equal(weights(algorithm), weights(whole))
        assert state(algorithm) == state(whole)


def test_an_update_that_fails_leaves_the_records_as_they_were(build, monkeypatch):
    algorithm = build(**REAL)
    algorithm.train()
    before = algorithm.get_state()["row_records"]["main"]
    with monkeypatch.context() as patch:
        patch.setattr(algorithm._workers, "yield_gpus", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            algorithm.train()
    assert np.array_equal(algorithm.get_state()["row_records"]["main"], before)


def test_a_checkpoint_of_other_rows_restores_without_their_records(build, tmp_path):
    (trained_on_more := build(**REAL)).train()
    algorithm = build(**REAL | {"dataset": rows(2)})
    algorithm.restore_from_path(trained_on_more.save_to_path(tmp_path))
    assert len(algorithm.get_state()["row_records"]["main"]) == 0
    assert algorithm.train()["training_iteration"] == 2


def test_every_run_lists_the_rows_never_and_always_solved(build, tmp_path):
    data = [row | {"answer": f"gold {row['n']}"} for row in rows(4)]
    keys = {"rewards": [USERS["by_answer"]], "iterations": 2, "dynamic_sampling_rounds": 3}
    algorithm = build(dataset=data, output_dir=tmp_path / "run", **keys)
    assert algorithm.train()["prompts/replaced"] + algorithm.train()["prompts/replaced"] > 1
    (listed,) = lines(tmp_path / "run" / "cohort-rows.json")
    assert (listed["iteration"], listed["tried"]) == (2, 4)
    for n, kind in enumerate(["never", "always"]):
        (row,) = listed[kind]["rows"]
        assert (row["prompt"], row["columns"]["answer"]) == (f"Row {n}?", f"gold {n}")
        assert listed[kind]["count"] == 1 and row["tries"] >= 4
    write_report([tmp_path / "run"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert json.dumps("gold 0") in page and json.dumps("gold 2") not in page


def test_adaptive_without_a_dataset_says_that_it_has_no_effect(build, said):
    class Rowless(PaysIfLive):
        def reset(self, *, seed=None, options=None):
            return super().reset(options={"live": seed % 2})

    algorithm = build(**REAL | {"dataset": None, "rewards": [], "env": Rowless})
    assert any(line.startswith("prompt_selection has no effect") for line in said())
    assert [algorithm.train()["prompts/skipped"] for _ in range(3)] == [0, 0, 0]
