"""Users' losses and advantages, the manual's among them, and dynamic sampling by one reward."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from learner.core.forward.policy import FAST, Policy
from learner.core.update import RankBatch
from learner.plan.objective import objective_of
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from tests import tiny
from tests.agents.test_training import AGENTS
from tests.episodes.test_envs import NO_DATA, Counting
from tests.learner_assignments import groups_of
from tests.runs import ROWS, rollouts

MANUAL = Path(__file__).parents[2] / "docs" / "losses.md"


@pytest.fixture
def manual(tmp_path):
    """From a function's name in the manual to a reference to it."""
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "ideas.py").write_text("\n".join(blocks))
    return lambda name: f"{tmp_path}/ideas.py:{name}"


def watched(algorithm):
    """An iteration's groups and samples."""
    seen, train_on, learner = {}, algorithm._driver.update, algorithm.learner_group._learner
    update = learner.update
    algorithm._driver.update = lambda batch: seen.update(groups=groups_of(batch)) or train_on(batch)
    learner.update = lambda work: seen.update(samples=work.minibatches[0]) or update(work)
    algorithm.train()
    return seen["groups"], seen["samples"]


def test_the_manuals_discounted_returns_give_each_turn_its_advantage(build, manual, tmp_path):
    class Uneven(Counting):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, self.turn > 1 and len(action) % 2, False, {}

    def bonus(completions):
        return [len(text) / 7 for text in completions]

    keys = {"env": Uneven, "max_turns": 4, "dataset": None, "output_dir": tmp_path / "run"}
    algorithm = build(advantage_fn=manual("by_turn"), rewards=[bonus], beta=0.1, **keys)
    groups, samples = watched(algorithm)
    by_ids = {sample.ids.tobytes(): sample.advantages for sample in samples}
    assert len({len(e.turns) for group in groups for e in group.episodes}) > 1
    for group, stored in zip(groups, rollouts(tmp_path / "run")[0], strict=True):
        returns = []
        for episode in group.episodes:
            steps = [len(message["content"]) for message in episode.turns]
            steps[-1] += len(episode.text) / 7
            later = (enumerate(steps[turn:]) for turn in range(len(steps)))
            returns.append([sum(0.9**k * reward for k, reward in own) for own in later])
        every = np.concatenate(returns)
        for episode, own, line in zip(group.episodes, returns, stored["completions"], strict=True):
            each = (np.array(own) - every.mean()) / (every.std() + 1e-4)
            expected = each.repeat([len(reply) for reply in episode.replies])
            assert by_ids[episode.paths[0].ids.tobytes()] == pytest.approx(expected, abs=1e-5)
            assert line["advantage"] == pytest.approx(expected.mean())


@pytest.mark.parametrize("max_tokens", [1, 1000])
def test_the_manuals_loss_trains_the_fifth_of_each_completion_with_most_entropy(manual, max_tokens):
    model, samples = tiny.tiny_model(initializer_range=0.1), tiny.random_samples(0)
    for sample in samples:
        logits = model(input_ids=torch.tensor(sample.ids)[None]).logits[0, sample.trained - 1]
        odds = torch.distributions.Categorical(logits=logits)
        forks = odds.entropy().topk(-(-len(logits) // 5)).indices
        logprobs = odds.log_prob(torch.tensor(sample.ids[sample.trained]))
        (-5 * sample.weights[0] * sample.advantages[0] * logprobs[forks].sum()).backward()
    expected = tiny.gradient(model)

    settings = Settings(loss_type=manual("at_the_forks"), sampler_correction=False)
    (policy := Policy(model)).use(FAST)
    recorder, objective = tiny.Recorder(policy), objective_of(settings)
    options = {"max_tokens": max_tokens, "grad_clip": None}
    tiny.run_update(policy, recorder, RankBatch([samples], [0.0]), objective, **options)
    assert tiny.relative_error(recorder.gradients[0], expected) < 1e-4


def test_the_manuals_other_functions_train(build, manual):
    keys = {"loss_type": manual("reinforce"), "advantage_fn": manual("above_the_median")}
    assert build(**keys).train()["grad_norm"] > 0


@pytest.mark.cluster
@pytest.mark.parametrize("unit", ["turn", "token"])
def test_an_agents_branches_get_their_values_in_the_order_of_its_calls(build, tmp_path, unit):
    def counting(turn_lengths, lengths):
        width = turn_lengths.shape[2] if unit == "turn" else lengths.max()
        return torch.arange(1, width + 1).expand(*lengths.shape, -1)

    late = """
def returning(row, base_url, api_key):
    first = ask(base_url, api_key, "Hi")
    ask(base_url, api_key, "Aside")
    return len(ask(base_url, api_key, "Hi", first, "More"))
"""
    (tmp_path / "mine.py").write_text(AGENTS + late)
    keys = {"agent": f"{tmp_path}/mine.py:returning", "rewards": [], "prompts_per_iteration": 1}
    (group,), samples = watched(build(advantage_fn=counting, **keys))
    lengths = [call.completion_tokens for call in group.episodes[0].calls]
    values = np.arange(1, 4).repeat(lengths) if unit == "turn" else np.arange(sum(lengths)) + 1
    first, aside, last = np.split(values, np.cumsum(lengths)[:2])
    assert [s.advantages.tolist() for s in samples[:2]] == [[*aside], [*first, *last]]


def test_a_function_gets_the_keywords_that_it_names_and_no_new_ones_otherwise(build):
    def advantage(scores, rows, lengths=None, turn_rewards=3, **others):
        assert [*others] == ["rewards"] and turn_rewards == 3 and [*scores] == ["env", "low_ids"]
        assert {*rows[0]} == {"question", "answer", "prompt"} and len(rows) == len(lengths) == 2
        return scores["low_ids"] * lengths + int(rows[0]["answer"])

    def loss(token_ids, entropy=0.5, **others):
        assert len(others) == 6 and entropy == 0.5
        return -others["logprobs"] * (token_ids < 0)

    algorithm = build(advantage_fn=advantage, loss_type=loss, env=Counting)
    groups, samples = watched(algorithm)
    low_ids, answer = (
        groups[0].scores.by_function["low_ids"][0],
        groups[0].task.row.columns["answer"],
    )
    assert samples[0].advantages[0] == pytest.approx(
        low_ids * len(samples[0].trained) + int(answer)
    )
    assert algorithm.metrics.peek("grad_norm") == 0
    with pytest.raises(InputError, match=r"takes 'length', but may name only.*Did you mean"):
        build(advantage_fn=lambda rewards, length: rewards)


def test_an_advantage_function_gets_its_own_copy_of_each_row(build, tmp_path):
    def scribbling(rewards, rows):
        for row in rows:
            row["prompt"][0]["content"] = "Changed"
        return rewards

    data = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    build(advantage_fn=scribbling, dataset=data, output_dir=tmp_path).train()
    assert [group["prompt"] for group in rollouts(tmp_path)[0]] == [data[0]["prompt"]] * 2


def test_a_failed_episode_is_its_groups_worst_under_gdpo_too(build, tmp_path):
    class Flaky(Counting):
        def step(self, action):
            return super().step(action) if len(action) % 3 else 1 / 0

    def failing_pays(completion_messages):
        return [-len(messages) for messages in completion_messages]

    keys = NO_DATA | {"rewards": [{"fn": failing_pays, "weight": 9}], "num_generations": 12}
    keys |= {"multi_objective_aggregation": "normalize_then_sum", "output_dir": tmp_path}
    assert 0 < build(env=Flaky, **keys).train()["episodes/failed"] < 24
    for group in rollouts(tmp_path)[0]:
        failed = {c["advantage"] for c in group["completions"] if c["ending"] == "failed"}
        assert failed == {min(c["advantage"] for c in group["completions"])}


def test_dynamic_sampling_can_go_by_one_reward_while_another_varies_a_little(build, tmp_path):
    def right(completions, answer):
        return [float(answer[0] in "123" and index == 0) for index in range(len(completions))]

    def brevity(completions):
        return [-0.001 * index for index in range(len(completions))]

    keys = {"rewards": [right, brevity], "dynamic_sampling_rounds": 20, "dataset": ROWS[:9]}
    assert build(**keys).train()["prompts/replaced"] == 0
    algorithm = build(dynamic_sampling_reward="right", output_dir=tmp_path, **keys)
    assert sum(algorithm.train()["prompts/replaced"] for _ in range(3)) > 0
    for group in (group for batch in rollouts(tmp_path) for group in batch):
        assert {c["rewards"]["right"] for c in group["completions"]} == {0, 1}
    with pytest.raises(
        InputError, match=r"dynamic_sampling_reward is 'rigt'.*Did you mean 'right'"
    ):
        build(dynamic_sampling_reward="rigt", **keys)
