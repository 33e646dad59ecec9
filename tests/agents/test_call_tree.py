"""Random agents that go on, fork, rewrite, summarise and call side by side."""

import asyncio
import json
import random

import numpy as np
import pytest

from env_runners.episodes.agents.apis import chat_completions
from env_runners.episodes.agents.chat_setup import ChatSetups
from env_runners.episodes.agents.session import Session
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.records import Sampling
from env_runners.shared_prefixes import tree_size
from learner.core.forward.policy import FAST, PLAIN
from learner.core.samples import Sample
from learner.core.shared_routes import with_shared_routes
from tests import tiny
from tests.core.test_update import gradient_of
from tests.engines.driving import Rig
from tests.folders import save_tiny_model

MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.thorough) for seed in (3, 4, 5)]


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def rig(request, tmp_path_factory):
    rig = Rig("transformers", save_tiny_model(tmp_path_factory.mktemp("model"), request.param))
    rig.send()
    return rig


async def wander(session, rng):
    """Returns how many of its requests went on from a reply that it hadn't changed."""

    def user():
        return {"role": "user", "content": "".join(rng.choices("ab ", k=rng.randint(1, 5)))}

    chats, continued = [], 0

    async def call():
        nonlocal continued
        move = rng.choice(["go on"] * 3 + ["fork", "rewrite", "summarise"]) if chats else "begin"
        chat = [] if move == "begin" else chats[-1] if move == "go on" else rng.choice(chats)
        if move == "fork":
            chat = chat[: 2 * rng.randint(1, len(chat) // 2)]
        elif move == "rewrite":
            chat = [chat[0], {"role": "assistant", "content": "Something else."}, *chat[2:]]
        elif move == "summarise":
            chat = [{"role": "user", "content": "So far"}, chat[-1] | {"content": "a summary."}]
        chat = [*chat, user()]
        body = {"messages": chat, "n": rng.choice([1, 1, 2]), "max_tokens": rng.randint(1, 8)}
        with session.asking(json.dumps(body).encode(), chat_completions.read, False) as attempt:
            await attempt.until_answered()
        replies = [{"role": "assistant", "content": one.content} for one in attempt.answer.result()]
        chats.extend([*chat, reply] for reply in replies)
        continued += body["n"] * (move in ("go on", "fork") and len(chat) > 3)

    for _ in range(5):
        await asyncio.gather(*(call() for _ in range(rng.choice([1, 1, 3]))))
    return continued


def sample(ids, trained, logprobs, routes):
    ones = np.ones(len(trained))
    return Sample(np.array(ids), trained, np.array(logprobs), ones > 0, ones, ones, routes=routes)


@pytest.mark.parametrize("seed", [0, 1, 2, *MORE_SEEDS])
def test_the_tree_of_an_agents_calls_has_the_gradient_of_each_call_alone(rig, seed):
    calls = []

    class Watched:
        async def generate(self, ids, *rest):
            calls.append((ids, reply := await rig.engine.generate(ids, *rest)))
            return reply

    async def run_episode():
        episode_config = EpisodeConfig(rig.chat, [], 1, 1, 390, max_turns=99)
        session = Session(episode_config, ChatSetups(rig.chat), Watched(), Sampling(8), seed, {})
        return session.history, await wander(session, random.Random(seed))

    history, continued = asyncio.run(run_episode())
    together = [sample(p.ids, p.sampled, p.logprobs, p.routes) for p in history.paths()]
    alone = [
        sample(ids + r.ids, np.arange(len(r.ids)) + len(ids), r.logprobs, r.routes)
        for ids, r in calls
    ]
    actual, report = gradient_of(rig.model, with_shared_routes(together), FAST, 10_000)
    expected, _ = gradient_of(rig.model, alone, PLAIN, 1000)
    assert tiny.relative_error(actual, expected) < 1e-4
    assert report["sampling/sampling_logp_difference/max"] < 1e-4
    assert report["learner/computed_tokens"] == tree_size([one.keys for one in alone])

    # Random bytes don't survive being decoded, so only ids that were kept can match here.
    ends = [ids + reply.ids for ids, reply in calls]
    assert sum(any(ids[: len(end)] == end for end in ends) for ids, _ in calls) >= continued
    messages, records = history.transcript()
    for record, exchange in zip(records, history.exchanges, strict=True):
        follows = {r.start: r.follows for r in records}
        told, at = [], record.reply
        while at is not None:
            told.append(messages[at]["content"].strip())
            at = follows.get(at, at - 1)
        sent = [m["content"].strip() for m in (*exchange.asked, exchange.parsed.message)]
        assert told[::-1] == sent
