from itertools import combinations
from statistics import fmean, stdev

import pytest

from learner.driver.evaluation import pass_at
from rewards.errors import InputError
from tests.runs import ROWS, assert_equal, lines, weights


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
    assert [metrics[f"high/{key}"] for key in ("reward", "prompts", "prompts/too_long")] == [
        1,
        5,
        1,
    ]
    assert len(lines(tmp_path / "rollouts" / "000000-evaluation.jsonl")) == 8


def test_evaluation_leaves_training_as_it_was(build, tmp_path):
    plain = build()
    evaluating = build(
        eval_dataset=ROWS, max_eval_prompts=3, evaluation_interval=2, output_dir=tmp_path
    )
    assert evaluating.evaluate() == evaluating.evaluate()
    for _ in range(3):
        expected, result = plain.train(), evaluating.train()
        assert result["reward"] == expected["reward"]
        assert ("evaluation" in result) == (result["training_iteration"] == 2)
    assert_equal(weights(evaluating), weights(plain))
    assert [line.get("evaluation/prompts") for line in lines(tmp_path / "metrics.jsonl")] == [
        None,
        3,
        None,
    ]
    with pytest.raises(InputError, match="eval_dataset isn't set"):
        plain.evaluate()
