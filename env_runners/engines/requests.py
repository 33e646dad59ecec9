"""A request to an engine, and the completion that it gets."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from env_runners.engines.grammar import GrammarState
from env_runners.models.expert_routing import NO_ROUTES, Routes
from env_runners.models.token_masks import Mask
from env_runners.prompts.chat import Chat
from env_runners.prompts.image_inputs import ImageInputs
from env_runners.records import Sampling, derive_seed


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    cut: bool = False  # at the token limit, rather than ended by the model or a stop string
    routes: Routes = NO_ROUTES  # of the prompt and of all but the last id, if the engine has them
    masks: list[Mask] = field(default_factory=list)  # under a grammar
    alternatives: list[dict[int, float]] = field(default_factory=list)  # under `top_logprobs`
    abandoned: bool = False  # Its reader has gone, so the next token ends it.


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    base_seed: int
    done: asyncio.Future[Completion]
    visual: ImageInputs | None = None
    completion: Completion = field(default_factory=Completion)
    owner: object = None
    grammar_state: GrammarState | None = None  # while it runs

    def begin(self) -> None:
        """Prepare to be decoded, for the first time or after a pause."""
        if self.sampling.grammar:
            self.grammar_state = GrammarState(self.sampling.grammar, self.completion.ids)

    def add(self, token: int, logprob: float, version: int, chat: Chat) -> bool:
        """Append a sampled token, and return whether it ends the completion."""
        own, state = self.completion, self.grammar_state
        own.masks += [state.masks[len(own.ids)]] if state else []
        own.ids.append(token)
        own.logprobs.append(logprob)
        own.versions.append(version)
        stopped = own.abandoned or self._has_stopped(chat)
        own.cut = bool(state and state.is_stuck) if stopped else not self.tokens_left
        return stopped or own.cut

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.completion.ids

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - len(self.completion.ids)

    @property
    def seed(self) -> int:
        """The sampling seed. It changes after a pause, so that no noise is drawn twice."""
        return derive_seed(self.base_seed, len(self.completion.ids))

    def _has_stopped(self, chat: Chat) -> bool:
        """Whether the completion ends in a stop token or a stop string."""
        ids, stops = self.completion.ids, self.sampling.stop
        if ids[-1] in chat.stop_ids:
            return True
        if not stops:
            return False
        # A token holds at least a byte. One more, as decoders trim the first one's space.
        reach = max(len(stop.encode()) for stop in stops) + 1
        tail = chat.tokenizer.decode(ids[-reach:])
        return any(stop in tail for stop in stops)


class TokenGenerator(Protocol):
    """The part of an engine that an episode needs."""

    async def generate(
        self,
        ids: list[int],
        sampling: Sampling,
        seed: int,
        visual: ImageInputs | None,
        routes: Routes,
        owner: object,
        into: Completion | None = None,
    ) -> Completion: ...
