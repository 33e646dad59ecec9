"""Whole runs, in this process."""

import logging
import math
import threading
from statistics import fmean

import pytest
import torch
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from transformers import AutoModelForCausalLM, AutoTokenizer

from env_runners import runner
from learner import GRPOConfig
from learner.core.objective.advantages import group_advantages
from rewards.base.errors import InputError
from tests.folders import TEMPLATE, save_tiny_model
from tests.runs import ROWS, assert_equal, lines, reward_function, rollouts, weights

GAP = "sampling/sampling_logp_difference/max"


def gain(algorithm):
    rewards = [algorithm.train()["reward"] for _ in range(15)]
    return fmean(rewards[-3:]) - fmean(rewards[:3])


LEARNING = {"lr": 1e-2, "num_generations": 16}


def test_reward_rises(build, engine_name):
    assert gain(build(engine=engine_name, **LEARNING)) > 0.15


@pytest.mark.cluster
def test_reward_falls_if_the_advantages_sign_is_flipped(build):
    assert gain(build(advantage_fn=lambda rewards: -group_advantages(rewards), **LEARNING)) < -0.15


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4}], ids=["full", "lora"])
def test_sampler_and_learner_agree_after_large_updates(build, engine_name, keys):
    rows = [{"question": "Long enough for the prefix cache. " * 8}]
    algorithm = build(engine=engine_name, lr=0.03, dataset=rows, temperature=0.7, **keys)
    before = weights(algorithm)
    assert max(algorithm.train()[GAP] for _ in range(4)) < 1e-3
    assert max((weights(algorithm)[name] - before[name]).abs().max() for name in before) > 0.02


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4}], ids=["full", "lora"])
def test_in_bf16_the_engine_holds_the_master_weights_rounded_to_nearest(build, keys):
    algorithm = build(precision="bf16", **keys)
    algorithm.train()
    masters = algorithm.get_module().model.state_dict()
    rounded = {name: tensor.bfloat16() for name, tensor in masters.items()}
    assert not all(torch.equal(rounded[name].float(), masters[name].float()) for name in masters)
    held = algorithm.env_runner.engine.model.state_dict()
    torch.testing.assert_close(held, rounded, rtol=0, atol=0, check_dtype=False)


def test_runs_in_one_process_may_ask_for_different_threads(build, engine_name):
    for threads in (2, 1):
        algorithm = build(engine=engine_name, num_cpus_per_env_runner=threads)
        assert algorithm.train()[GAP] < 1e-3


def test_learner_and_sampler_each_dismiss_their_workers_for_the_others_turn(build, monkeypatch):
    algorithm, threads = build(), []
    monkeypatch.setattr(runner, "dismiss_workers", lambda: threads.append(threading.get_ident()))
    algorithm.train()
    assert threads[0] == threading.get_ident() != threads[-1]


def test_a_sampler_with_other_weights_stops_the_run(build):
    algorithm = build()
    with torch.no_grad():
        algorithm.env_runner.engine.model.model.norm.weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"log-probs differ by .* Likely causes"):
        algorithm.train()


def test_a_run_writes_its_folder(build, tmp_path, said):
    base = save_tiny_model(tmp_path / "base", template=None)
    run = tmp_path / "run"
    algorithm = build(model_id=base, chat_template=TEMPLATE, output_dir=run, iterations=2)
    results = [algorithm.train() for _ in range(2)]
    assert isinstance(algorithm.learner_group, LearnerGroup)
    assert isinstance(algorithm.env_runner_group, EnvRunnerGroup)
    assert "Engine: transformers, as configured." in said()
    assert [(r["training_iteration"], r["done"]) for r in results] == [(1, False), (2, True)]

    for result, line, groups in zip(
        results, lines(run / "metrics.jsonl"), rollouts(run), strict=True
    ):
        rewards = [completion["reward"] for group in groups for completion in group["completions"]]
        assert len(rewards) == 8
        assert result["reward"] == line["reward"] == pytest.approx(fmean(rewards))
        assert (
            result["env_runners"]["episode_return_mean"] == line["env_runners/episode_return_mean"]
        )
        assert line["step_time"] >= sum(v for k, v in line.items() if k.startswith("timing/"))
    assert GRPOConfig.from_yaml(run / "config.yaml").num_generations == 4
    assert_equal(
        AutoModelForCausalLM.from_pretrained(run / "model").state_dict(), weights(algorithm)
    )
    assert AutoTokenizer.from_pretrained(run / "model").chat_template == TEMPLATE


def test_experts_are_saved_under_their_checkpoint_names(build, tmp_path):
    algorithm = build(model_id=save_tiny_model(tmp_path / "moe", "qwen3_moe", num_hidden_layers=11))
    algorithm.train()
    algorithm.save_model(tmp_path / "saved")
    trained = algorithm.learner_group._learner.own_module.policy.model
    assert "model.layers.10.mlp.experts.3.up_proj.weight" in weights(algorithm)
    assert_equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict(), trained.state_dict()
    )
    with pytest.raises(InputError, match="isn't an empty folder"):
        algorithm.save_model(tmp_path / "saved")


def test_a_model_that_cannot_share_says_so_and_trains(build, tmp_path, said):
    algorithm = build(model_id=save_tiny_model(tmp_path, "falcon_h1"))
    assert max(algorithm.train()[GAP] for _ in range(2)) < 1e-3
    assert sum("can't share prefixes" in line for line in said()) == 1


def test_sharing_prefixes_computes_fewer_tokens_for_the_same_update(build):
    shared, padded = (
        build().train(),
        build(share_prefixes=False, gradient_checkpointing=True).train(),
    )
    assert shared["grad_norm"] == pytest.approx(padded["grad_norm"], rel=1e-4)
    assert shared["learner/computed_tokens"] < padded["learner/computed_tokens"] / 2


def test_long_prompts_are_passed_over_and_counted(build, tmp_path, said):
    rows = [{"question": "short"}, {"question": "long " * 20}, {"question": "x" * 10_000_000}]
    algorithm = build(dataset=rows, max_prompt_length=40, output_dir=tmp_path)
    passed_over = sum(algorithm.train()["prompts/too_long"] for _ in range(3))
    groups = [group for iteration in rollouts(tmp_path) for group in iteration]
    assert [group["prompt"][0]["content"] for group in groups] == ["short"] * 6
    assert passed_over == groups[-1]["task"] + 1 - 6 >= 10
    assert sum("max_prompt_length" in line for line in said()) == 1


def test_a_constant_batch_warns_and_stays_finite(build, said):
    def constant(completions):
        return [0.9] * len(completions)

    algorithm = build(rewards=[constant], prompts_per_iteration=16)
    before, result = weights(algorithm), algorithm.train()
    assert (result["grad_norm"], result["frac_reward_zero_std"]) == (0, 1)
    assert result[GAP] < 1e-3
    assert all(math.isfinite(value) for value in result.values() if isinstance(value, float))
    assert_equal(weights(algorithm), before)
    assert any("all equal" in line for line in said())
    assert any("reward constant has never varied" in line for line in said())


def test_a_batch_that_is_all_truncated_warns_and_stays_finite(build, said):
    result = build(mask_truncated_completions=True, max_completion_length=1).train()
    assert (result["completions/clipped_ratio"], result["loss"], result["grad_norm"]) == (1, 0, 0)
    assert "policy_ratio/mean" not in result
    assert any("every completion was truncated" in line for line in said())


def test_a_wrong_number_of_scores_stops_the_run(build):
    def one_score(completions):
        return [1.0]

    with pytest.raises(InputError, match=r"one_score.* 1 .* 4 "):
        build(rewards=[one_score]).train()


def test_reward_functions_get_weights_metrics_and_the_trainers_state(build, tmp_path, said):
    def step(completions, trainer_state, log_metric, log_extra, answer, **kwargs):
        log_metric("seen", trainer_state.max_steps)
        log_extra("gold", answer)
        return [trainer_state.global_step] * len(completions)

    async def never(completions, **kwargs):
        return [None for completion in completions if completion[0]["role"] == "assistant"]

    algorithm = build(
        rewards=[reward_function(), {"fn": step, "weight": 10}, never], output_dir=tmp_path
    )
    result = [algorithm.train() for _ in range(2)][-1]
    assert result["reward"] == pytest.approx(result["rewards/low_ids/mean"] + 10)
    assert (result["seen"], "rewards/never/mean" in result) == (100, False)
    group = rollouts(tmp_path)[0][0]
    gold = {row["question"]: row["answer"] for row in ROWS}[group["prompt"][0]["content"]]
    assert group["completions"][0]["extras"] == {"gold": gold}
    assert not any("messages" in line for line in said())


def test_skipping_flat_groups_changes_nothing(build):
    def odd_rows(completion_ids, answer):
        return [ids[0] * (int(gold) % 2) for ids, gold in zip(completion_ids, answer, strict=True)]

    keys = {"rewards": [odd_rows], "prompts_per_iteration": 10}
    skipping = build(**keys).train()
    # A loss of the user's own might need them, so none is skipped.
    whole = build(loss_type=lambda ratio, advantages, **_: -ratio * advantages, **keys).train()
    assert skipping["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)
    assert skipping["learner/computed_tokens"] < 0.7 * whole["learner/computed_tokens"]


@pytest.mark.parametrize(("rounds", "informative"), [(20, True), (1, False)])
def test_dynamic_sampling_replaces_flat_groups_up_to_its_cap(build, tmp_path, rounds, informative):
    def one_row(completion_ids, answer):
        return [ids[0] * (gold == "3") for ids, gold in zip(completion_ids, answer, strict=True)]

    algorithm = build(rewards=[one_row], dynamic_sampling_rounds=rounds, output_dir=tmp_path)
    result, (groups,) = algorithm.train(), rollouts(tmp_path)
    assert len(groups) == 2
    assert all(group["completions"][0]["advantage"] for group in groups) == informative
    assert 0 < result["prompts/replaced"] <= 2 * rounds


def test_several_optimizer_steps_move_the_ratio_and_use_the_optimizers_keys(build):
    algorithm = build(num_epochs=2, minibatch_size=4, lr=1e-2, weight_decay=0.1, adam_beta2=0.9)
    result, optimizer = algorithm.train(), algorithm.learner_group._learner.optimizer
    assert {state["step"].item() for state in optimizer.state.values()} == {4}
    assert result["policy_ratio/max"] > 1.2
    assert result["clip_ratio/region_mean"] > 0
    assert result[GAP] < 1e-3
    settings = [(group["weight_decay"], group["betas"]) for group in optimizer.param_groups]
    assert settings == [(0.1, (0.9, 0.9)), (0.0, (0.9, 0.9))]


@pytest.mark.parametrize(
    "keys", [{}, {"precision": "bf16"}, {"precision": "bf16", "lora_rank": 4}], ids=str
)
def test_kl_starts_at_zero_and_grows(build, keys):
    algorithm = build(beta=0.1, lr=1e-2, **keys)
    first, second = algorithm.train()["kl"], algorithm.train()["kl"]
    assert first == pytest.approx(0, abs=1e-9)
    assert second > 1e-3


def test_staleness_is_bounded_and_reported(build, engine_name, tmp_path):
    algorithm = build(
        engine=engine_name, max_staleness=2, lr=1e-2, iterations=8, output_dir=tmp_path
    )
    results = [algorithm.train() for _ in range(8)]
    assert max(result["staleness/max"] for result in results) == 2
    assert max(result[GAP] for result in results) > 0.05
    assert results[0]["sampling/fresh_logp_difference/max"] < 1e-3
    assert sorted(g["task"] for groups in rollouts(tmp_path) for g in groups) == list(range(16))


def test_a_run_says_which_of_its_keys_have_no_effect(build, said):
    build(max_turns=3, checkpoint_interval=5, log_level="ERROR")
    assert [line.split()[0] for line in said() if "no effect" in line] == [
        "max_turns",
        "checkpoint_interval",
    ]
    assert logging.getLogger("ray.rllib").level == logging.ERROR


def test_a_sampler_with_no_finite_log_prob_stops_the_run(build):
    algorithm = build()
    engine = algorithm.env_runner.engine
    step = engine._step
    engine._step = lambda: [(key, token, float("nan")) for key, token, _ in step()]
    with pytest.raises(RuntimeError, match="No token has a finite log-prob"):
        algorithm.train()
