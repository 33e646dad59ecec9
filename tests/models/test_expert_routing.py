"""Routing replay: the engine's choices of experts, used again by the learner."""

import asyncio
import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from env_runners.models import expert_routing
from env_runners.models.expert_routing import Recorder, Routes
from env_runners.records import Sampling
from learner.core.batch_to_device import to_device
from learner.core.forward.policy import FAST, PLAIN, Policy
from learner.core.shared_routes import with_shared_routes
from learner.core.update import RankBatch
from tests import tiny
from tests.engines import interpreted
from tests.engines.driving import Rig, random_prompts
from tests.folders import save_tiny_model
from tests.learner_assignments import groups_of

ROUTED = ["qwen3_moe", "gpt_oss", "llama4_text", "gemma4_text", "nemotron_h", "granitemoehybrid"]


@torch.no_grad()
def own_routes(model, ids):
    return Recorder(copy.deepcopy(model))(input_ids=torch.tensor(np.array([ids])))[1][0]


def routed_by(model, samples):
    return [replace(s, routes=Routes([own_routes(model, s.inputs)])) for s in samples]


def score(policy, samples):
    return policy(to_device(policy.packer.pack(samples, policy.device), policy.device))


@pytest.mark.parametrize("path", [FAST, PLAIN], ids=["tree", "padded"])
@pytest.mark.parametrize("architecture", ROUTED)
def test_its_own_routes_change_nothing_and_others_are_counted(architecture, path):
    model, samples = tiny.tiny_model(architecture), tiny.random_samples(0, groups=2, size=3)
    policy = Policy(copy.deepcopy(model))
    policy.use(path)
    tiny.assert_matches(policy, model, routed_by(model, samples))
    assert not score(policy, routed_by(model, samples)).rerouted.any()
    assert score(policy, samples).rerouted is None
    others = score(policy, routed_by(tiny.tiny_model(architecture, seed=1), samples))
    assert others.rerouted.float().mean() > 0.5
    assert (others.logprobs - score(policy, samples).logprobs).abs().max() > 0.01


@pytest.mark.parametrize("recomputes", [False, True])
def test_given_experts_are_weighed_by_the_learners_own_gates(recomputes):
    """The twin's router may choose only those experts."""
    model, (sample,) = (
        tiny.tiny_model("qwen3_moe", norm_topk_prob=True),
        tiny.random_samples(0, 1, 1),
    )
    policy = Policy(copy.deepcopy(model))
    policy.use(FAST)
    policy.recomputes = recomputes
    order = np.random.default_rng(0).random((len(sample.ids), 2, 4)).argsort(-1)
    for number, layer in enumerate(model.model.layers):

        def forced(hidden, router=layer.mlp.gate, chosen=order[:, number, :2]):
            logits = hidden @ router.weight.T
            return logits, logits.gather(1, chosen := torch.tensor(chosen)).softmax(-1), chosen

        layer.mlp.gate.forward = forced
    tiny.assert_matches(policy, model, [replace(sample, routes=Routes([order[:-1, :, :2]]))])


@pytest.mark.parametrize("agreed", [with_shared_routes, list], ids=["one_group", "several"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))]
)
def test_no_split_changes_the_update_where_routes_of_a_prefix_disagree(seed, agreed):
    rng, gradients = np.random.default_rng(seed), []
    samples = [
        replace(s, routes=Routes([rng.random((len(s.inputs), 2, 4)).argsort(-1)[..., :2]]))
        for s in tiny.random_samples(seed)
    ]
    for max_tokens in (1, 80, 10_000):
        policy = Policy(tiny.tiny_model("qwen3_moe"))
        policy.use(FAST)
        recorder, work = tiny.Recorder(policy), RankBatch([agreed(samples)], [0.0])
        metrics = tiny.run_update(policy, recorder, work, max_tokens=max_tokens, grad_clip=None)
        gradients.append((recorder.gradients[0], metrics["sampling/routing_difference"]))
    for gradient, share in gradients[1:]:
        assert tiny.relative_error(gradient, gradients[0][0]) < 1e-4
        assert share == pytest.approx(gradients[0][1])


def routes_through_pauses_and_turns(engine, folder):
    """For each reply: what the engine gave, and what the weights that read each token choose."""
    rig, models = Rig(engine, folder), {}
    stem = random_prompts(40)[0]
    prompts = [[*stem, *end] for end in ([5, 6, 7], [5, 6, 7], [9])]
    # vLLM itself doesn't end a request at a stop string. One of these ends each reply early.
    stopping = Sampling(40, stop=tuple(rig.chat.decode([token]) for token in range(4, 260)))

    async def run():
        calls = [rig.engine.generate(p, Sampling(6), n) for n, p in enumerate(prompts)]
        replies = asyncio.gather(*calls)
        for seed in range(2):
            rig.scramble(seed)
            models[rig.version] = copy.deepcopy(rig.model)
            for _ in range(4):
                await asyncio.sleep(0)
        first, *_ = replies = await replies
        prompts.append([*prompts[0], *first.ids, 8, 9])
        return [*replies, await rig.engine.generate(prompts[3], stopping, 3, routes=first.routes)]

    rig.engine.pause()
    replies, expected = asyncio.run(run()), []
    assert sorted(set(replies[0].versions)) == list(models)
    assert not replies[3].cut
    for prompt, reply in zip(prompts, replies, strict=True):
        by_version = {v: own_routes(model, prompt + reply.ids[:-1]) for v, model in models.items()}
        versions = reply.versions[:1] * (len(prompt) - 1) + reply.versions
        expected.append(np.array([by_version[v][n] for n, v in enumerate(versions)]))
    expected[3][: len(expected[0])] = expected[0]
    return [
        (np.concatenate(reply.routes), own) for reply, own in zip(replies, expected, strict=True)
    ]


def test_each_token_has_the_route_of_the_weights_that_read_it(engine_name, tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1])
    if engine_name == "vllm":
        with interpreted.process() as process:
            pairs = process.submit(routes_through_pauses_and_turns, "vllm", folder).result()
    else:
        pairs = routes_through_pauses_and_turns(engine_name, folder)
    for given, own in pairs:
        assert given.dtype == np.uint8
        np.testing.assert_array_equal(np.sort(given), np.sort(own))


def test_replay_narrows_the_gap_that_rounding_leaves(build, tmp_path, monkeypatch):
    keys = {"model_id": save_tiny_model(tmp_path, "gpt_oss", num_local_experts=32), "lr": 1e-9}
    keys |= {"precision": "bf16", "num_generations": 16, "max_completion_length": 24}
    replayed = build(**keys).train()
    monkeypatch.setattr(expert_routing, "routers", lambda model: [])
    free, gap = build(**keys).train(), "sampling/sampling_logp_difference/mean"
    assert 0 < replayed["sampling/routing_difference"] < 0.3
    assert "sampling/routing_difference" not in free
    assert replayed[gap] < 0.8 * free[gap]


def test_a_group_sends_its_prompts_routes_once(build, tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3_moe")
    algorithm = build(model_id=folder, dataset=[{"prompt": "long " * 50}])
    (group, _) = groups_of(algorithm._driver.sample())
    episodes = pickle.loads(pickle.dumps(group)).episodes
    paths = [episode.paths[0] for episode in episodes]
    assert all(path.routes.length == len(path.ids) - 1 for path in paths)
    assert len({id(path.routes[0]) for path in paths}) == 1
    assert len(paths[0].routes[0]) == paths[0].sampled[0]
