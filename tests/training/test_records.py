"""What the records carry from runners to learners."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest

from env_runners.group_summary import GroupSummary
from env_runners.prompts.row_records import Row
from env_runners.records import Episode, Group, Sampling, Task, TokenPath
from learner.core.forward.policy import FAST, Policy
from learner.core.objective.losses import LOSSES
from learner.core.update import RankBatch
from learner.settings.validation import Settings
from rewards.records import Scores
from tests import learner_assignments, tiny
from tests.core.test_update import UNCORRECTED, gradient_of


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
    batcher = learner_assignments.minibatcher(
        Settings(prompts_per_iteration=1, num_generations=2, lr=1e-6, **keys)
    )
    work = learner_assignments.work(batcher, [group], [[2.0, -1.0]])
    model = tiny.tiny_model()
    actual, report = gradient_of(model, work.minibatches[0], FAST, max_tokens, batcher.objective)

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
    recorder, work = tiny.Recorder(policy), RankBatch([[sample]], [0.0])
    tiny.run_update(policy, recorder, work, UNCORRECTED, max_tokens=9, grad_clip=None)
    logprobs = tiny.own_logprobs(model, sample.ids, sample.trained)
    (-0.5 * (logprobs[0] - 3 * logprobs[2])).backward()
    assert tiny.relative_error(recorder.gradients[0], tiny.gradient(model)) < 1e-5


def test_what_the_driver_hears_of_a_group_does_not_grow_with_its_tokens():
    def size(tokens):
        said = [{"role": "assistant", "content": "x" * tokens}]
        episodes = [Episode([path(range(tokens), range(9, tokens))], said, "terminated")] * 2
        scores = Scores([1.0, 0.0], {}, {}, extras={"reasoning": [said, said]})
        group = Group(Task(0, 0, Row("", {}, ""), 2, Sampling(4)), "", episodes, scores, tokens)
        return len(pickle.dumps(GroupSummary.of(group)))

    assert size(300) == size(30_000) < 1000
