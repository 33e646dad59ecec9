"""What the records can carry, though no feature makes it yet."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from env_runners.prompts.row import Row
from env_runners.records import MAIN, Episode, Group, Sampling, Task, TokenPath
from env_runners.runner import GRPOEnvRunner
from learner import GRPOConfig
from learner.core.losses import LOSSES
from learner.core.policy import FAST, Policy
from learner.core.update import Work
from learner.plan import specs
from learner.plan.budget import budget
from learner.plan.placement import place
from learner.plan.plan import Plan
from learner.plan.recipe import Recipe
from learner.settings.validation import Settings
from rewards.records import Scores
from tests import tiny
from tests.core.test_update import UNCORRECTED, gradient_of
from tests.runs import tiny_config


def path(ids, sampled):
    zeros = np.zeros(len(sampled))
    return TokenPath(np.array(ids), np.array(sampled), zeros, zeros)


@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.parametrize("max_tokens", [1, 100])
def test_an_episode_of_several_paths_trains_each_token_once_as_one_completion(
    loss_type, max_tokens
):
    """The second path goes on from the first, the third forks, and the last starts afresh."""
    forked = [
        path([5, 6, 7, 8], [2, 3]),
        path([5, 6, 7, 8, 9, 10], [5]),
        path([5, 6, 7, 11, 12], [4]),
        path([13, 14, 15], [1, 2]),
    ]
    episodes = [
        Episode(forked, [], "terminated"),
        Episode([path([5, 6, 9], [2])], [], "terminated"),
    ]
    task = Task(0, 0, Row("", {}, ""), 2, Sampling(4))
    group = Group(task, "", episodes, Scores([1.0, 0.0], {}, {}), token_limit=12)
    keys = {"loss_type": loss_type, "sampler_correction": False}
    recipe = Recipe.of(Settings(prompts_per_iteration=1, num_generations=2, **keys), iterations=1)
    (work,) = recipe.work([group], [[2.0, -1.0]], version=0, ranks=1)
    model = tiny.tiny_model()
    actual, report = gradient_of(model, work.minibatches[0], FAST, max_tokens, recipe.objective)

    each = [
        sum(tiny.own_logprobs(model, p.ids, p.sampled).sum() for p in e.paths) for e in episodes
    ]
    divisors = {"grpo": (12, 2), "sapo": (12, 2), "dr_grpo": (24, 24)}.get(loss_type, (7, 7))
    (-2 * each[0] / divisors[0] + each[1] / divisors[1]).backward()
    assert tiny.relative_error(actual, tiny.gradient(model)) < 1e-5
    assert report["learner/computed_tokens"] == (8 if max_tokens > 1 else 16)
    assert episodes[0].replies == [[7, 8], [10], [12], [14, 15]]


def test_each_token_has_an_advantage_of_its_own():
    model, advantages = tiny.tiny_model(), np.array([1.0, 0.0, -3.0])
    sample = replace(tiny.sample([5, 6, 7, 8], weight=0.5), advantages=advantages)
    policy = Policy(copy.deepcopy(model))
    recorder, work = tiny.Recorder(policy), Work([[sample]], [0.0])
    tiny.run_update(policy, recorder, work, UNCORRECTED, max_tokens=9, grad_clip=None)
    logprobs = tiny.own_logprobs(model, sample.ids, sample.trained)
    (-0.5 * (logprobs[0] - 3 * logprobs[2])).backward()
    assert tiny.relative_error(recorder.gradients[0], tiny.gradient(model)) < 1e-5


def test_a_task_is_played_and_scored_by_the_part_that_it_names(local_ray, model_folder):
    from tests.episodes.test_envs import Counting

    plan = Plan.of(tiny_config(model_id=model_folder).settings())
    game = Plan.of(tiny_config(model_id=model_folder, env=Counting, rewards=[]).settings())
    placement = place(plan.settings, [{"CPU": 2}])
    spec = specs.runner_spec(plan, placement, budget(plan.workload, placement, None, None))
    runner, task, groups = GRPOEnvRunner(config=GRPOConfig()), next(plan.training.tasks()), {}
    try:
        runner.start(spec._replace(parts=spec.parts | {"game": game.rules}))
        runner.on_engine(type(runner.engine).keep_weights)
        groups |= runner.sample({MAIN: task, "game": replace(task, part="game")}).groups
        while len(groups) < 2:
            groups |= runner.sample(wait_s=1).groups
    finally:
        runner.stop()
    turns = {name: len(group.episodes[0].replies) for name, group in groups.items()}
    assert turns == {MAIN: 1, "game": 3}
    assert [list(groups[name].scores.by_function) for name in (MAIN, "game")] == [["low_ids"], []]
