"""An engine that gives canned replies, for `cohort check`."""

import random
from itertools import cycle
from typing import Any

import numpy as np

from env_runners.engines.grammar import Grammar
from env_runners.engines.requests import Completion
from env_runners.prompts.chat import Chat
from env_runners.records import Sampling
from rewards.reasoning import CLOSERS

ENDINGS = ['"', "}", "]", ",", "</parameter>", "</arg_value>", *CLOSERS.values()]
MAX_INVENTED = 4096  # tokens


class MockEngine:
    """Gives its `replies` in turn. If it `stops`, they end in EOS or are cut at the token limit."""

    def __init__(self, chat: Chat, *replies: str, stops: bool = False) -> None:
        self._chat, self._stops, self._rng = chat, stops, random.Random(0)
        self.replies = cycle(replies)
        self.first_prompt: list[int] = []

    async def generate(
        self, ids: list[int], sampling: Sampling, *args: Any, **kwargs: Any
    ) -> Completion:
        self.first_prompt = self.first_prompt or ids
        text, grammar = next(self.replies), sampling.grammar
        reply = whole = self._allowed(text, grammar) if grammar else self._encode(text)
        if self._stops:
            whole += sorted(self._chat.eos_ids)[:1]
            reply = whole[: sampling.max_tokens]
        return Completion(reply, [0.0] * len(reply), [0] * len(reply), cut=reply != whole)

    def _encode(self, text: str) -> list[int]:
        return self._chat.tokenizer.encode(text, add_special_tokens=False)

    def _allowed(self, text: str, grammar: Grammar) -> list[int]:
        """Return `text` if the grammar allows it, or else a short random reply that it does."""
        import xgrammar

        matcher = xgrammar.GrammarMatcher(grammar.compiled)
        if matcher.accept_string(text) and matcher.is_completed():
            return self._encode(text)
        matcher.reset()
        reply: list[int] = []
        while not matcher.is_completed() and len(reply) < MAX_INVENTED:
            endings = self._rng.sample(ENDINGS, len(ENDINGS))
            if ending := next(filter(matcher.accept_string, endings), None):
                reply += self._encode(ending)
                continue
            usable = grammar.well_formed.after(reply[-1] if reply else None)
            matcher.fill_next_token_bitmask(bits := np.empty_like(usable)[None])
            allowed = np.unpackbits((bits[0] & usable).view(np.uint8), bitorder="little")
            if not allowed.any():
                break
            reply.append(int(self._rng.choice(np.flatnonzero(allowed).tolist())))
            matcher.accept_token(reply[-1])
        return reply
