"""One request that is being answered, and how its sampled ids become an answer."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from env_runners.engines.requests import Completion
from env_runners.episodes.agents.call_tree import Exchange
from env_runners.episodes.agents.chat_setup import ChatSetup
from env_runners.episodes.agents.replies import Answer, Delta, Logprob, SampledReply
from env_runners.episodes.agents.requests import ChatRequest
from env_runners.episodes.agents.streaming import DeltaTracker, settled
from env_runners.episodes.tool_calls import ToolCallParser
from env_runners.prompts.chat import Context
from env_runners.prompts.row_records import Message
from rewards.reasoning import without_markers

LEAST_LOGPROB = -1e4  # Below this a token was excluded, and is no alternative.


class EncodedRequest(NamedTuple):
    setup: ChatSetup
    asked: list[Message]
    nodes: list[int]
    parent: Exchange | None
    context: Context
    parser: ToolCallParser | None
    prefill: str  # the start of the reply, if the agent wrote one
    hinted: Context | None  # the teacher's


@dataclass(eq=False)
class Attempt:
    """It goes on if its client gives up, so that a retry can join it."""

    request: ChatRequest
    prompt: EncodedRequest
    seed: int
    completions: list[Completion]  # which grow as they are sampled
    answer: asyncio.Task[Answer] = field(init=False)
    sampling: asyncio.Future[None] = field(default_factory=asyncio.Future)  # once it has begun
    exchanges: list[Exchange] = field(default_factory=list)
    waiters: int = 0
    delivered: bool = False  # whether any of it has reached the agent

    @property
    def name(self) -> str:
        return f"{self.seed:x}"

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt.context.ids)

    async def until_sampling(self) -> None:
        """Wait for any grammar, and raise if it is refused."""
        awaited: list[asyncio.Future] = [self.sampling, self.answer]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if self.answer.done():
            self.answer.result()

    async def until_answered(self) -> None:
        await asyncio.shield(self.answer)
        self.deliver()

    def deliver(self) -> None:
        self.delivered = True
        for exchange in self.exchanges:
            exchange.delivered = True

    def abandon(self) -> None:
        """End the replies of a stream that the agent has stopped reading."""
        for completion in self.completions:
            completion.abandoned = True

    def text(self, completion: Completion) -> str:
        return self.prompt.setup.chat.reply(
            self.prompt.context.ids, completion.ids, self.prompt.prefill
        )

    def new_deltas(self, tracker: DeltaTracker) -> Iterator[Delta]:
        """Yield what has been settled of an unfinished reply since the last time."""
        completion = self.completions[tracker.choice]
        if tracker.looked_at == len(completion.ids):
            return
        tracker.looked_at = len(completion.ids)
        thought, content = settled(self.text(completion), self.request.stops, self.prompt.parser)
        logprobs = self._logprobs(completion, tracker.tokens)
        for delta in tracker.advance(thought, self._after_prefill(content, whole=False), logprobs):
            self.deliver()
            yield delta

    def _after_prefill(self, content: str, whole: bool) -> str:
        prefill = self.prompt.prefill
        for begun in (prefill, prefill.lstrip(), prefill.strip()):
            if content.startswith(begun):
                return content.removeprefix(begun)
        return content if whole else ""

    def reply(self, exchange: Exchange) -> SampledReply:
        parsed, completion = exchange.parsed, exchange.completion
        tokenizer, tokens = self.prompt.setup.chat.tokenizer, len(completion.ids)
        thought_tokens = (
            min(tokens, len(tokenizer.tokenize(parsed.thought))) if parsed.thought else 0
        )
        return SampledReply(
            without_markers(parsed.thought),
            self._after_prefill(parsed.content, whole=True),
            parsed.tool_calls,
            completion.cut and not parsed.stop,
            parsed.stop,
            tokens,
            thought_tokens,
            self._logprobs(completion),
        )

    def _logprobs(self, completion: Completion, start: int = 0) -> list[Logprob]:
        """Those of the sampling distribution, for each token but one that ends the reply."""
        chat, count = self.prompt.setup.chat, self.request.top_logprobs

        def entry(token: int, logprob: float) -> Logprob:
            text = chat.tokenizer.decode([token])
            return {
                "token": text,
                "logprob": logprob,
                "bytes": [*text.encode()] * ("\ufffd" not in text),
            }

        def likeliest(place: int) -> list[Logprob]:
            ranked = sorted(completion.alternatives[place].items(), key=lambda pair: -pair[1])
            return [entry(*pair) for pair in ranked[:count] if pair[1] > LEAST_LOGPROB]

        return [
            entry(token, completion.logprobs[place])
            | {"top_logprobs": likeliest(place) if count else []}
            for place, token in enumerate(
                completion.ids[start:] if self.request.logprobs else (), start
            )
            if token not in chat.stop_ids
        ]
