from itertools import combinations
from statistics import fmean, stdev

import pytest
from transformers import AutoModelForCausalLM

from learner.driver.evaluation import pass_at
from learner.storage.run_files import read_stamp
from rewards.base.errors import InputError
from tests.runs import ROWS, assert_equal, lines, reward_function, weights
from tests.storage.test_mishaps import kill
from tests.training.test_checkpoints import train


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_mean_over_all_subsets(passed):
    outcomes = [True] * passed + [False] * (6 - passed)
    for k in range(1, 7):
        assert pass_at(k, passed, 6) == pytest.approx(fmean(map(any, combinations(outcomes, k))))


def test_named_sets_get_reward_pass_at_k_and_errors(build, tmp_path):
    def first_few(completions, answer):
        return [float(index < int(gold) - 1) for index, gold in enumerate(answer)]

    sets = {"low": ROWS[:3], "high": [*ROWS[5:], {"question": "x" * 600, "answer": "1"}]}
    algorithm = build(
        rewards=[first_few], eval_dataset=sets, num_generations_eval=4, output_dir=tmp_path
    )
    metrics = algorithm.evaluate()
    assert metrics["low/reward"] == metrics["low/pass@1"] == pytest.approx(0.25)
    assert metrics["low/reward_stderr"] == pytest.approx(stdev([0, 0.25, 0.5]) / 3**0.5)
    assert metrics["low/pass@2"] == pytest.approx(fmean([0, 0.5, 5 / 6]))
    assert metrics["low/pass@4"] == pytest.approx(2 / 3)
    assert metrics["high/reward"] == metrics["high/pass@4"] == pytest.approx(5 / 6)
    counts = [metrics[f"high/prompts{end}"] for end in ("", "/too_long", "/failed")]
    assert counts == [6, 1, 0]
    assert len(lines(tmp_path / "rollouts" / "000000-evaluation.jsonl")) == 9


def test_evaluation_leaves_training_as_it_was(build, tmp_path):
    plain = build()
    held_out = [row | {"question": f"And {row['question']}"} for row in ROWS]
    evaluating = build(
        eval_dataset=held_out, max_eval_prompts=3, evaluation_interval=2, output_dir=tmp_path
    )
    assert evaluating.evaluate() == evaluating.evaluate()
    for _ in range(3):
        expected, result = plain.train(), evaluating.train()
        assert result["reward"] == expected["reward"]
        assert ("evaluation" in result) == (result["training_iteration"] == 2)
    assert_equal(weights(evaluating), weights(plain))
    counts = [line.get("evaluation/prompts") for line in lines(tmp_path / "metrics.jsonl")]
    assert counts == [3, None, 3, None]
    with pytest.raises(InputError, match="eval_dataset isn't set"):
        plain.evaluate()


def scripted(*scores):
    """Training is scored as usual, and the held-out row by how many iterations have passed."""
    usual = reward_function()

    def score(completion_ids, answer, trainer_state):
        return (
            [scores[trainer_state.global_step]] if answer == ["held out"] else usual(completion_ids)
        )

    return {"rewards": [score], "eval_dataset": [{"question": "?", "answer": "held out"}]}


def evaluated(run):
    return [
        (m["training_iteration"], m.get("evaluation/reward")) for m in lines(run / "metrics.jsonl")
    ]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [(0, 0), (1, None), (2, None), (3, 3)]),
        ({"eval_on_start": False}, [(1, None), (2, None), (3, 3)]),
        ({"evaluation_interval": 0}, [(1, None), (2, None), (3, None)]),
        ({"evaluation_interval": 2}, [(0, 0), (1, None), (2, 2), (3, 3)]),
    ],
    ids=str,
)
def test_a_run_evaluates_when_it_is_asked_to_and_at_its_end(build, tmp_path, keys, expected):
    keys = keys | scripted(0, 1, 2, 3) | {"iterations": 3, "output_dir": tmp_path}
    crashed = build(**keys)
    assert ("evaluation_on_start" in crashed.train()) == ((0, 0) in expected)
    kill(crashed)
    train(build(**keys), 3)
    assert evaluated(tmp_path) == expected


@pytest.mark.cluster
@pytest.mark.parametrize(("greater", "best"), [(None, 3), (False, 5)])
def test_the_best_model_is_kept_through_a_crash_and_a_resume(build, tmp_path, greater, best):
    keys = scripted(0.3, 0.2, 0.5, 0.9, 0.9, 0.1, 0.4) | {"output_dir": tmp_path}
    keys |= {"metric_for_best_model": "reward", "greater_is_better": greater}
    keys |= {"evaluation_interval": 1, "checkpoint_interval": 2, "eval_on_start": True}
    seen = {}
    for iterations, end in ((3, kill), (2, lambda algorithm: algorithm.stop()), (2, kill)):
        algorithm = build(**keys)
        for _ in range(iterations):
            algorithm.train()
            seen[algorithm.iteration] = weights(algorithm)
        end(algorithm)
    assert read_stamp(tmp_path / "best")["iteration"] == best
    kept = AutoModelForCausalLM.from_pretrained(tmp_path / "best").state_dict()
    assert_equal({name: kept[name] for name in seen[best]}, seen[best])

    # Scores on other rows can't be compared with the stored one.
    other = build(**keys | {"eval_dataset": [{"question": "!", "answer": "held out"}]})
    other.evaluate()
    assert read_stamp(tmp_path / "best")["iteration"] == 6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metric_for_best_model": "rewrad"}, "Did you mean 'reward'"),
        ({"metric_for_best_model": "eval_reward"}, "Did you mean 'reward'"),
        ({"metric_for_best_model": "pass@8"}, "an evaluation has reward, pass@1"),
        ({"metric_for_best_model": "eval_loss"}, "an evaluation has reward"),
        ({"eval_dataset": {"a": ROWS, "b": ROWS}}, "an evaluation has a/reward"),
        ({"eval_dataset": None}, "metric_for_best_model is set, but eval_dataset isn't"),
        ({"output_dir": None}, "needs output_dir"),
        ({}, "no run wrote .*best"),
    ],
)
def test_a_best_model_that_cannot_be_kept_is_refused(build, tmp_path, keys, message):
    (tmp_path / "best").mkdir()
    usual = {"metric_for_best_model": "reward", "eval_dataset": ROWS, "output_dir": tmp_path}
    with pytest.raises(InputError, match=message):
        build(**usual | keys)


def test_a_threshold_that_right_answers_cannot_reach_is_pointed_out(build, said):
    def right(completions, answer):
        return [float(int(gold) % 2) for gold in answer]

    keys = {"rewards": [{"fn": right, "weight": 0.5}], "eval_dataset": ROWS}
    assert build(pass_reward="right", **keys).evaluate()["pass@1"] == 0.5
    assert not any("pass_threshold" in message for message in said())
    assert build(**keys).evaluate()["pass@1"] == 0
    assert any("pass_threshold (1); the highest was 0.5" in message for message in said())
