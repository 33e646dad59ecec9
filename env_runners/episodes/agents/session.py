"""Answers one episode's requests with the engine, within the run's limits."""

import asyncio
import hashlib
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from env_runners.engines.requests import Completion, TokenGenerator
from env_runners.episodes.agents import replies
from env_runners.episodes.agents.call_tree import ROOT, Exchange, History
from env_runners.episodes.agents.requests import ChatRequest, RequestError, read_request
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.tool_calls import ToolCallParser, described
from env_runners.episodes.tool_templates import call_opening, find_call_parser
from env_runners.models.expert_routing import NO_ROUTES
from env_runners.prompts.chat import Chat, Context, TooLong, Turn
from env_runners.prompts.hints import with_hint
from env_runners.prompts.image_loading import DecodedImage, decode_image, read_image
from env_runners.prompts.row_records import Message
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Ending, Sampling, derive_seed
from rewards.base.errors import InputError

MAX_NOTE = 2000  # characters


class ChatSetup:
    """The run's chat, with a request's tools and template keywords."""

    def __init__(self, chat: Chat, text: str) -> None:
        self.text, (self.schemas, keywords) = text, json.loads(text)
        options = chat.template_kwargs | keywords | described(self.schemas)
        self.chat = replace(chat, template_kwargs=options)

    @cached_property
    def parser(self) -> ToolCallParser | None:
        return find_call_parser(self.chat, self.schemas) if self.schemas else None


class _Prompt(NamedTuple):
    setup: ChatSetup
    asked: list[Message]
    nodes: list[int]
    parent: Exchange | None
    context: Context
    parser: ToolCallParser | None
    opening: str  # the start of a call that `tool_choice` requires
    prefill: str  # the start of the reply, if the agent wrote one
    hinted: Context | None  # the teacher's


@dataclass(eq=False)
class Attempt:
    """A request being answered. It goes on if its client gives up, so a retry can join it."""

    streaming: replies.Streaming
    answer: asyncio.Task[tuple[dict[str, Any], list[Exchange]]]
    waiters: int = 0
    delivered: bool = False


class Session:
    def __init__(
        self,
        config: EpisodeConfig,
        setups: Callable[[str], ChatSetup],
        engine: TokenGenerator,
        sampling: Sampling,
        seed: int,
        memo: Memo,
        hint: str = "",
    ) -> None:
        self._hint = hint
        self._config, self._setups, self._engine = config, setups, engine
        self._sampling, self._seed, self._memo = sampling, seed, memo
        self._attempts: dict[bytes, list[Attempt]] = {}  # by the hash of their body
        self._images: dict[str, DecodedImage] = {}
        self.history = History()
        self.calls = 0
        self.limit: Ending | None = None  # that the latest request ran into
        self.notes: dict[str, str] = {}  # for the user, by topic
        self.fault: asyncio.Future[None] = asyncio.Future()  # an error in the engine or Cohort

    @property
    def busy(self) -> bool:
        """Whether the agent is waiting for the model."""
        return any(one.waiters for same in self._attempts.values() for one in same)

    async def ask(self, body: bytes, is_retry: bool) -> tuple[replies.Streaming, dict[str, Any]]:
        """Answer a request. A repeat is a retry if it says so, or if the first client gave up."""
        same = self._attempts.get(digest := hashlib.sha256(body).digest(), [])
        undelivered = [one for one in same if not one.delivered]
        earlier = [one for one in undelivered if not one.waiters]
        earlier = earlier or ((undelivered or same[-1:]) if is_retry else [])
        attempt = earlier[0] if earlier else self._start_attempt(body, digest)
        attempt.waiters += 1
        try:
            answer, exchanges = await asyncio.shield(attempt.answer)
        finally:
            attempt.waiters -= 1
        attempt.delivered = True
        for exchange in exchanges:
            exchange.delivered = True
        return attempt.streaming, answer

    def note_refusal(self, refusal: RequestError) -> None:
        """Record an error for the user, since the agent may catch it."""
        heading = f"An agent's call was refused for its {refusal.topic}:"
        note, reason = self.notes.get(refusal.topic, heading), f"\n{refusal}"[:MAX_NOTE]
        if reason not in note and len(note) < MAX_NOTE:
            self.notes[refusal.topic] = note + reason

    def _start_attempt(self, body: bytes, digest: bytes) -> Attempt:
        request, overridden = read_request(body)
        for name in overridden:
            self.notes[name] = f"The agent sets {name}, which the run's own sampling overrides."
        if self.calls >= (most := self._config.max_turns):
            self.limit = "turn_limit"
            made = f"This episode has made max_turns ({most}) calls."
            raise RequestError(made, "max_turns_exceeded", topic="max_turns")
        try:
            prompt = self._prompt(request)
        except InputError as error:
            raise RequestError(str(error), param="messages") from None
        except TooLong:
            self.limit = "context"
            raise RequestError(
                f"This model's maximum context length is {self._config.max_prompt_length} tokens "
                "(max_prompt_length), and the messages have more. Reduce their length.",
                "context_length_exceeded",
                "messages",
                topic="length",
            ) from None
        self.calls, self.limit = self.calls + 1, None
        # Seeded by the body, so that concurrent calls get the same seeds in any order.
        same = self._attempts.setdefault(digest, [])
        seed = derive_seed(self._seed, zlib.crc32(body), len(same) + 1)
        with_usage = bool(request.stream_options.get("include_usage"))
        answer = asyncio.create_task(self._answer(request, prompt, seed))
        same.append(Attempt(replies.Streaming(request.stream, with_usage), answer))
        return same[-1]

    def _prompt(self, request: ChatRequest) -> _Prompt:
        setup, limit = self._setups(request.setup), self._config.max_prompt_length
        chat, history, parser = setup.chat, self.history, setup.parser
        asked = chat.complete(Turn(request.history())).messages
        nodes = history.nodes(asked)
        prefill = Turn(asked).prefill if chat.prefills else None
        if prefill is not None:
            asked, nodes = asked[:-1], nodes[:-1]
        parent = history.find_parent(setup.text, asked, nodes)
        known = len(parent.nodes) if parent else 0
        images = [self._decode_images(message) for message in asked]
        turn = Turn(asked[known:], [image for own in images[known:] for image in own])
        required = request.required_tools(list(setup.schemas))
        opening = call_opening(chat, required) if required and not prefill else ""

        def encode(earlier: Context | None, turn: Turn, limit: int | None) -> Context:
            if parent and earlier:
                context = chat.append_turn(parent.continued(earlier), turn, self._memo, limit)
            else:  # A new reply follows, even if the last message is the assistant's.
                text = chat.render(turn.messages)
                context = chat.append(Context([]), text, turn.images, self._memo, limit)
            begun = opening or prefill
            return chat.append(context, begun, (), None, limit) if begun else context

        context, hinted = encode(parent.prompt if parent else None, turn, limit), None
        if self._hint:
            shown = turn if parent else with_hint(turn, self._hint)
            hinted = encode(
                parent.hinted if parent else None, shown, self._config.max_hinted_length
            )
        parser = None if request.tool_choice == "none" else parser
        return _Prompt(setup, asked, nodes, parent, context, parser, opening, prefill or "", hinted)

    def _decode_images(self, message: Message) -> list[DecodedImage]:
        """Decode a message's images, and replace each one's URL with its key."""
        images = []
        for part in () if isinstance(message["content"], str) else message["content"]:
            if (url := part.pop("url", None)) is None:
                continue
            if not url.startswith("data:"):
                raise InputError(f"images aren't fetched. Send {url[:80]} as a data: URL.")
            if url not in self._images:
                self._images[url] = decode_image(read_image(url))
            images.append(self._images[url])
            part["key"] = images[-1].key
        return images

    async def _answer(
        self, request: ChatRequest, prompt: _Prompt, seed: int
    ) -> tuple[dict[str, Any], list[Exchange]]:
        ours, (ids, visual) = self._sampling, prompt.context
        theirs = request.max_completion_tokens or request.max_tokens or ours.max_tokens
        sampling = replace(
            ours, max_tokens=min(ours.max_tokens, theirs), stop=ours.stop + request.stops
        )
        routes = prompt.parent.completion.routes if prompt.parent else NO_ROUTES
        seeds = [derive_seed(seed, index) for index in range(request.n)]
        calls = (self._engine.generate(ids, sampling, own, visual, routes, self) for own in seeds)
        completions = await asyncio.gather(*calls)
        pairs = zip(completions, seeds, strict=True)
        exchanges = [self._exchange(request, prompt, *pair) for pair in pairs]
        choices = []
        for index, exchange in enumerate(exchanges):
            self.history.add(exchange)
            content = exchange.parsed.content.removeprefix(prompt.prefill)
            parsed = exchange.parsed._replace(content=content)
            choices.append(replies.choice(index, parsed, exchange.completion.cut))
        sampled = sum(len(completion.ids) for completion in completions)
        return replies.completion(f"{seed:x}", request.model, choices, len(ids), sampled), exchanges

    def _exchange(
        self, request: ChatRequest, prompt: _Prompt, completion: Completion, seed: int
    ) -> Exchange:
        setup, asked, nodes, parent, context, parser, opening, prefill, hinted = prompt
        chat = setup.chat
        text = chat.reply(context.ids, completion.ids, opening or prefill)
        parsed = replies.read_reply(text, request.stops, parser, setup.schemas, seed)
        if not request.parallel_tool_calls:
            parsed = parsed._replace(tool_calls=parsed.tool_calls[:1])
        nodes = nodes + self.history.nodes([parsed.message], nodes[-1] if nodes else ROOT)
        can_continue = completion.ids[-1] not in chat.stop_ids - chat.eos_ids
        request_parts = setup.text, asked, nodes, parent, context
        return Exchange(*request_parts, completion, parsed, can_continue, hinted=hinted)

    def close(self) -> None:
        for attempt in (one for same in self._attempts.values() for one in same):
            attempt.answer.cancel()
        self._attempts.clear()
