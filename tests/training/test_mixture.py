"""Several tasks in one run, and rewards by verl's data source."""

import os
import random
from collections import Counter
from itertools import islice

import pytest
from ray import tune

from learner import GRPO, GRPOConfig
from learner.cli.check import findings
from learner.plan.plan import Plan
from learner.records import Progress
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from tests.episodes.test_envs import GAP, Counting
from tests.folders import TEMPLATE
from tests.runs import (
    KEYS,
    ROWS,
    assert_equal,
    lines,
    rollouts,
    tiny_config,
    weights,
    write_project,
)

LONG = [{"question": "x" * 600}]
HELD_OUT = [{"question": f"What is {n} + 2?", "answer": str(n + 2)} for n in range(3)]
GAME = {"env": Counting, "dataset": None, "rewards": [], "max_turns": 3, "max_eval_prompts": 2}


def stream(model_folder, mixture):
    return Plan.of(tiny_config(model_id=model_folder, mixture=mixture).settings()).training


@pytest.mark.parametrize("seed", range(4))
def test_parts_keep_their_exact_shares_and_go_on_from_any_place(model_folder, seed):
    rng = random.Random(seed)
    shares = {name: rng.randint(1, 7) for name in "abcd"[: 2 + seed % 3]}
    rows = {name: ROWS[: rng.randint(1, 10)] for name in shares}
    mixture = {
        name: {"weight": share / 10, "dataset": rows[name] + LONG * rng.randint(0, 3)}
        for name, share in shares.items()
    }
    source, total = stream(model_folder, mixture), sum(shares.values())
    drawn = list(islice(source.draws(Progress()), 20 * total))
    for start in range(0, len(drawn), total):
        assert Counter(draw.task.part for draw in drawn[start : start + total]) == shares
    for name, own in rows.items():
        answers = [task.row.columns["answer"] for task, *_ in drawn if task.part == name]
        for start in range(0, len(answers) - len(own), len(own)):
            assert sorted(answers[start : start + len(own)]) == sorted(r["answer"] for r in own)
    assert len({draw.task.seed for draw in drawn}) == len(drawn)

    task, *_, places = drawn[at := rng.randrange(len(drawn) - 9)]
    reordered = stream(model_folder, dict(reversed(mixture.items())))
    resumed = reordered.draws(Progress(1, task.number + 1, 0, places))
    assert list(islice(resumed, 9)) == drawn[at + 1 : at + 10]


def test_each_part_is_sampled_scored_evaluated_and_reported_by_its_own_keys(build, tmp_path):
    def sees(completions, prompt_messages, log_metric):
        log_metric("seen", 1)
        return [len(prompt_messages[0])] * len(completions)

    sums = {
        "weight": 3,
        "system_prompt": "Add.",
        "max_completion_length": 2,
        "dataset": ROWS + LONG,
    }
    sums |= {"eval_dataset": HELD_OUT, "chat_template": TEMPLATE.replace(":", "==")}
    mixture = {"sums": sums, "game": GAME | {"rewards": [sees]}}
    keys = {"prompts_per_iteration": 2, "evaluation_interval": 2, "iterations": None}
    algorithm = build(mixture=mixture, output_dir=tmp_path, **keys)
    assert algorithm.iterations == 8  # in which 11 sums come up, at 3 in 4
    first, second = algorithm.train(), algorithm.train()
    assert (first["mixture/sums/groups"], first["mixture/game/groups"]) == (1, 1)
    assert (second["mixture/sums/groups"], second["mixture/game/groups"]) == (2, 0)
    assert "mixture/game/reward" not in second and "mixture/sums/rewards/sees/mean" not in first
    assert first["mixture/sums/completions/max_length"] == 2
    assert first["mixture/game/episodes/mean_turns"] == 3 and first["mixture/game/seen"] == 1
    assert first["mixture/game/rewards/sees/mean"] == first["rewards/sees/mean"] == 1
    both = first["mixture/sums/reward"] + first["mixture/game/reward"]
    assert first["reward"] == pytest.approx(both / 2) and first[GAP] < 1e-3
    held = second["evaluation"]
    assert (held["mixture/sums/prompts"], held["mixture/game/prompts"]) == (3, 2)
    both = 3 * held["mixture/sums/reward"] + held["mixture/game/reward"]
    assert held["reward"] == pytest.approx(both / 4)
    prompts = {group["part"]: group["prompt"][0]["role"] for group in rollouts(tmp_path)[0]}
    assert prompts == {"sums": "system", "game": "user"}
    shown = "\n".join(findings(dict(algorithm.config.settings())))
    assert "Part sums: 75.0%" in shown and "system==Add.<|end|>" in shown and "user:None" in shown


@pytest.mark.cluster
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_resumed_mixture_has_the_prompts_of_an_unbroken_run(build, tmp_path, staleness):
    mixture = {"few": {"dataset": ROWS[:2] + LONG, "weight": 0.7}, "many": {"weight": 0.4}}
    keys = {"mixture": mixture, "prompts_per_iteration": 3, "max_staleness": staleness}
    keys["iterations"] = 4  # By its end, a run has trained on every task that it issued.

    def run(folder, iterations):
        algorithm = build(output_dir=tmp_path / folder, **keys)
        for _ in range(iterations):
            algorithm.train()
        trained = weights(algorithm)
        algorithm.stop()
        groups = (group for batch in rollouts(tmp_path / folder) for group in batch)
        return trained, [(g["part"], g["task"], g["prompt"]) for g in groups]

    run("broken", 2)
    resumed, unbroken = run("broken", 2), run("whole", 4)
    assert sorted(resumed[1], key=str) == sorted(unbroken[1], key=str) and len(resumed[1]) == 12
    if not staleness:
        assert resumed[1] == unbroken[1]
        assert_equal(resumed[0], unbroken[0])
    assert sum(line["prompts/too_long"] for line in lines(tmp_path / "whole/metrics.jsonl")) >= 3
    for change, named in [({"weight": 1}, "mixture.many.weight"), ({"dataset": ROWS[1:]}, "rows")]:
        keys["mixture"] = mixture | {"many": mixture["many"] | change}
        with pytest.raises(InputError, match=named):
            run("broken", 1)


def test_a_files_paths_are_its_parts_too_and_a_checkpoint_brings_them_back(
    local_ray, model_folder, tmp_path
):
    own = {"dataset": "rows.jsonl", "rewards": ["scoring.py:low_ids"]}
    keys = {"mixture": {"a": own, "b": own | {"weight": 2}}, "dataset": None, "rewards": []}
    config = GRPOConfig.from_yaml(write_project(tmp_path, model_folder, **keys))
    algorithm = config.build_algo()
    algorithm.train()
    path, expected = algorithm.save_to_path(tmp_path / "saved"), algorithm.train()["reward"]
    algorithm.stop()
    restored = GRPO.from_checkpoint(path)
    assert restored.train()["reward"] == expected
    restored.stop()

    config.training(mixture={"a": own | {"weight": tune.grid_search([1, 2])}})
    variants = tune.search.variant_generator.generate_variants(config.to_dict())
    assert [variant["mixture"]["a"]["weight"] for _, variant in variants] == [1, 2]


def test_a_part_that_keeps_failing_is_not_hidden_by_the_others(build):
    class Broken(Counting):
        def step(self, action):
            return 1 / 0

    algorithm = build(mixture={"good": {}, "bad": GAME | {"env": Broken}}, prompts_per_iteration=8)
    with pytest.raises(InputError, match="mixture: bad: The env keeps failing"):
        algorithm.train(), algorithm.train(), algorithm.train()


@pytest.mark.parametrize("is_async", [False, True])
def test_parts_share_reward_workers_and_keep_their_own_functions(build, is_async):
    def paying(amount):
        def score(completions, log_metric):
            log_metric("process", os.getpid())
            return [amount] * len(completions)

        async def awaited(completions, log_metric):
            return score(completions, log_metric)

        return {"fn": awaited if is_async else score, "name": "same"}

    parts = {f"p{n}": {"rewards": [paying(n)]} for n in range(6)}
    algorithm = build(mixture=parts, prompts_per_iteration=1)
    results = [algorithm.train() for _ in parts]
    assert [result["reward"] for result in results] == [*range(6)]
    assert len({result["process"] for result in results}) <= 1 + is_async  # One may be warming up.


@pytest.mark.parametrize(
    ("mixture", "message"),
    [
        ({"a": {"weight": 0}}, "mixture: a: weight is 0, but must be a number above 0"),
        ({"a": {"wieght": 1}}, "mixture: a: Unknown key 'wieght'. Did you mean 'weight'"),
        ({"a": {"lr": 1}}, "mixture: a: lr holds for the whole run"),
        ({"a": {"max_turns": 0}}, "mixture: a: max_turns is 0"),
        ({"a": {}, "b": {"dataset": None}}, "mixture: b: dataset isn't set"),
        ({"a": {"dataset": "gone.csv"}}, "mixture: a: dataset: .*gone.csv"),
        ({"a": {"max_completion_length": 600}}, "mixture: a: .*don't fit the model's context"),
        ({"a/b": {}}, "goes into metrics' names"),
        ([{"dataset": "a.csv"}], "mixture is .*must be a valid dictionary"),
        ({"a": "a.csv"}, "mixture is .*must be a valid dictionary"),
    ],
)
def test_a_mistake_names_its_part(model_folder, mixture, message):
    with pytest.raises(InputError, match=message):
        stream(model_folder, mixture)


def test_a_key_is_reported_as_unused_only_if_no_part_uses_it():
    keys = KEYS | {"reward_workers": 2, "max_turns": 4}
    assert Settings(mixture={"a": {}, "b": {"env": Counting}}, **keys).ignored() == []
    assert Settings(mixture={"a": {"max_turns": 2}, "b": {"env": Counting}}, **keys).ignored() == [
        "mixture: a: max_turns has no effect, since none of env, tools and agent is set."
    ]


def test_rewards_and_a_verl_functions_numbers_are_reported_by_data_source(build):
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        right = data_source == "openai/gsm8k"
        return {"score": 2.0 * right, "acc": right, "pred": solution_str}

    sources = ("openai/gsm8k", "aime", "aime")
    rows = [row | {"data_source": source} for row, source in zip(ROWS, sources, strict=False)]
    keys = {"dataset": rows, "eval_dataset": rows, "prompts_per_iteration": 3}
    algorithm = build(rewards=[{"fn": compute_score, "format": "verl"}], **keys)
    for metrics in (algorithm.train(), algorithm.evaluate()):
        assert metrics["acc"] == pytest.approx(1 / 3) and "pred" not in metrics
        for source, expected in {"openai/gsm8k": [2, 2, 1, 1], "aime": [0, 0, 0, 2]}.items():
            names = ("reward", "rewards/compute_score/mean", "acc", "groups")
            assert [metrics[f"data_source/{source}/{name}"] for name in names] == expected
