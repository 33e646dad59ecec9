"""The real endpoint with the stock clients. Replies are dictated, unless an engine is given."""

import asyncio
import re
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import cache, partial, wraps
from types import SimpleNamespace

import anthropic
import openai

from env_runners.engines.grammar import GrammarState
from env_runners.engines.requests import Completion
from env_runners.episodes.agents.chat_setup import ChatSetups
from env_runners.episodes.agents.endpoint import Endpoint
from env_runners.episodes.agents.session import Session
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.records import Sampling
from tests.episodes.test_templates import chat_of

ASK = [{"role": "user", "content": "Hi"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("add", "drop")
]
CALL = '<tool_call>\n{"name": "add",   "arguments": {"a":1}}\n</tool_call>'


class Dictation:
    """Spells `ab` as two tokens, where the tokenizer would make it one."""

    def __init__(self, chat, replies):
        self.chat, self.replies, self.asked = chat, list(replies), []
        self.gate = asyncio.Event()
        self.gate.set()
        self.after_token = None  # awaited with the completion so far

    async def generate(self, ids, sampling, seed, visual, routes, owner, into=None):
        self.asked.append(SimpleNamespace(ids=ids, sampling=sampling, seed=seed))
        text = self.replies.pop(0) if self.replies else "ab<|im_end|>"
        pieces = re.split("(?<=a)(?=b)", text)
        encode = partial(self.chat.tokenizer.encode, add_special_tokens=False)
        reply = [token for piece in pieces for token in encode(piece)][: sampling.max_tokens]
        await self.gate.wait()
        own, state = into or Completion(), sampling.grammar and GrammarState(sampling.grammar, ())
        for token in reply:
            if state:
                state.mask()
                state.advance(token)
            own.ids, own.logprobs, own.versions = (
                [*own.ids, token],
                [*own.logprobs, -1.0],
                [*own.versions, 0],
            )
            if own.abandoned:
                return own
            if self.after_token:
                await self.after_token(own)
        own.cut = reply[-1] not in self.chat.eos_ids
        return own


@cache
def _setups(template, **keys):
    """Shared among tests, as among a runner's episodes, since a compiler takes seconds to start."""
    chat = chat_of(template, **keys)
    return chat, ChatSetups(chat)


@asynccontextmanager
async def served(*replies, template="qwen3", max_turns=10, engine=None, setups=None, **keys):
    chat, setups = (engine.spec.chat, setups) if engine else _setups(template, **keys)
    episode_config = replace(EpisodeConfig(chat, [], 1, 1, 4000), max_turns=max_turns)
    engine = engine or Dictation(chat, replies)
    session = Session(episode_config, setups, engine, Sampling(200, 0.7), 0, {})
    with closing(Endpoint()) as endpoint, endpoint.serving(session) as key:
        access = {"base_url": endpoint.base_url, "api_key": key}
        # With this, the SDKs check each reply against their types.
        access |= {"_strict_response_validation": True}
        async with (
            openai.AsyncOpenAI(**access) as client,
            anthropic.AsyncAnthropic(**access) as claude,
        ):
            ask = partial(client.chat.completions.create, model="gpt-4o", messages=ASK)
            own = {"engine": engine, "session": session, "decode": chat.tokenizer.decode}
            yield SimpleNamespace(ask=ask, client=client, claude=claude, **own)


def on_a_loop(test):
    return wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))
