import asyncio
import math
from collections import Counter

import numpy as np
import pytest
import torch

from env_runners.engines.sampling import draw
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.group_rollout import RolloutWorker
from env_runners.prompts.row_records import Row
from env_runners.records import Sampling, Task
from learner.settings.validation import Settings
from tests import learner_assignments
from tests.engines.driving import random_prompts
from tests.folders import END, EOS

X, Y, Z = 70, 71, 72
PROMPT = [1, 9, 8]


def first_tokens(rig, count=200, **sampling):
    """How often each id came first, and with which log-prob."""
    replies = rig.generate([PROMPT] * count, max_tokens=1, **sampling)
    return Counter(r.ids[0] for r in replies), {r.ids[0]: r.logprobs[0] for r in replies}


def learners_samples(rig, size, max_tokens):
    """Samples a group, and returns it with what a learner would be sent."""
    worker = RolloutWorker(EpisodeConfig(rig.chat, [], 1, 1, 400), rig.engine)
    group = asyncio.run(
        worker.rollout_group(Task(0, 0, Row("go", {}, "row"), size, Sampling(max_tokens)))
    )
    worker.close()
    batcher = learner_assignments.minibatcher(
        Settings(prompts_per_iteration=1, num_generations=size, lr=1e-6)
    )
    work = learner_assignments.work(batcher, [group], [[1.0] * size], rig.version)
    return group, work.minibatches[0]


def test_the_learner_gets_the_sampled_ids_and_not_their_text(rig):
    a, b, ab = rig.chat.tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    rig.fix_logits({a: 0, b: 0})
    group, samples = learners_samples(rig, size=16, max_tokens=2)
    texts = [episode.text for episode in group.episodes]
    assert rig.chat.tokenizer.encode("ab")[1:] == [ab]
    sample = samples[texts.index("ab")]
    assert sample.ids[sample.trained].tolist() == [a, b]


@pytest.mark.parametrize("eos", [EOS, END])
def test_either_eos_finishes_and_is_trained(rig, eos):
    assert rig.chat.tokenizer.pad_token_id == EOS
    rig.fix_logits({X: 0, eos: 0})
    group, samples = learners_samples(rig, size=48, max_tokens=3)
    outcomes = {
        (tuple(sample.ids[sample.trained]), episode.cut)
        for sample, episode in zip(samples, group.episodes, strict=True)
    }
    finished = {((X,) * n + (eos,), False) for n in range(3)}
    assert outcomes == finished | {((X, X, X), True)}


@pytest.mark.parametrize(("temperature", "expected"), [(0.5, -0.1429), (1, -0.4076), (5, -0.9119)])
def test_logprobs_are_at_the_temperature(rig, temperature, expected):
    rig.fix_logits({X: 2, Y: 1, Z: 0})
    counts, logprobs = first_tokens(rig, temperature=temperature)
    assert logprobs[X] == pytest.approx(expected, abs=1e-3)
    assert counts[X] / 200 == pytest.approx(math.exp(expected), abs=0.12)


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.7}, {"min_p": 0.5}])
def test_under_a_filter_log_probs_are_of_what_is_left(rig, cut):
    rig.fix_logits({X: math.log(0.5), Y: math.log(0.3), Z: math.log(0.2)})
    counts, logprobs = first_tokens(rig, 60, **cut)
    assert set(counts) == {X, Y}
    assert 0.5 / math.exp(logprobs[X]) == pytest.approx(0.8, abs=1e-3)


def test_the_saved_top_k_is_ignored(rig):
    assert rig.model.generation_config.top_k == 1
    rig.fix_logits({X: 0.2, Y: 0.1, Z: 0})
    assert set(first_tokens(rig, 60)[0]) == {X, Y, Z}


def test_temperature_0_is_greedy(rig):
    rig.fix_logits({X: 0.2, Y: 0.1, Z: 0})
    assert set(first_tokens(rig, 20, temperature=0)[0]) == {X}


def test_a_stop_string_ends_a_completion_and_stays_in_it(rig):
    rig.fix_logits({X: 0, Y: 0})
    stop = rig.chat.decode([X, Y, Y])
    replies = rig.generate([PROMPT] * 12, max_tokens=100, stop=(stop,))
    for reply in replies:
        text = rig.chat.decode(reply.ids)
        assert text.index(stop) == len(text) - len(stop)
        assert not reply.cut


def test_a_completion_depends_on_its_seed_and_not_on_its_neighbours(rig):
    rig.scramble(0)
    prompts = random_prompts(5, 40, 17)
    alone = rig.generate(prompts[:1])[0].ids
    assert rig.generate(prompts)[0].ids == alone != rig.generate(prompts[:1], seed=1)[0].ids


def tokens_computed(rig, prompts):
    rig.scramble(1)
    model = getattr(rig.engine, "model", None) or rig.engine.llm.apply_model(lambda m: m)[0]
    seen = []
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, a: seen.append(a[0].numel())):
        rig.generate(prompts, max_tokens=1)
    return sum(seen)


def test_a_groups_prompt_is_computed_once(rig):
    # vLLM shares whole blocks of its cache, and recomputes the one token past them.
    assert 97 <= tokens_computed(rig, random_prompts(97) * 8) <= 97 + 7


def test_what_all_prompts_start_with_is_computed_once(rig):
    stem, *endings = random_prompts(128, 9, 9, 9)
    assert tokens_computed(rig, [stem + ending for ending in endings]) == 128 + 3 * 9


@pytest.mark.parametrize("lengths", [(0, 1, 30), (2, 5), (16, 17, 40)])
def test_prompts_that_start_alike_get_the_models_logprobs(rig, lengths):
    rig.scramble(2)
    stem, *endings = random_prompts(21, *lengths)
    assert rig.gap([stem + ending for ending in endings] * 3) < 1e-3


@pytest.mark.parametrize("vocabulary", [1, 255, 256, 257, 5000])
def test_a_draw_is_the_inverse_of_the_plain_running_sum(vocabulary):
    torch.manual_seed(vocabulary)
    logits, uniforms = 3 * torch.randn(300, vocabulary), torch.rand(300, dtype=torch.float64)
    logits[::2, : vocabulary // 2] = -torch.inf  # whole sections that can't be drawn
    logits[1::2, vocabulary // 2 + 1 :] = -torch.inf
    uniforms[:2], uniforms[2:4] = 0.0, 1 - 1e-9
    tokens, logprobs = draw(logits, Sampling(1), uniforms)
    masses = logits.double().softmax(-1)
    mass, end = (x.gather(1, tokens[:, None])[:, 0] for x in (masses, masses.cumsum(-1)))
    assert ((end - mass - 1e-6 < uniforms) & (uniforms < end + 1e-6) & (mass > 0)).all()
    torch.testing.assert_close(logprobs, mass.log().float())


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(RuntimeError, match="aren't finite"):
        draw(torch.tensor([[0.0, torch.nan]]), Sampling(1), torch.tensor([0.5]))


@pytest.mark.parametrize("seed", range(3))
def test_uneven_groups_that_end_at_different_times_get_the_models_logprobs(rig, seed):
    rig.scramble(seed)
    rng = np.random.default_rng(seed)
    distinct = random_prompts(*rng.integers(1, 60, 4))
    prompts = [distinct[index] for index in rng.choice(4, 30, p=[0.6, 0.25, 0.1, 0.05])]
    stop = tuple("abcdefghijklmnopqrstuvwxyz")
    assert len({len(reply.ids) for reply in rig.generate(prompts, stop=stop)}) > 2
    assert rig.gap(prompts, stop=stop) < 1e-3


def test_more_prompt_tokens_than_one_step_takes(rig):
    rig.scramble(0)
    assert rig.gap(random_prompts(*range(330, 370)), max_tokens=2) < 1e-3
