"""Answers one episode's requests with the engine, within the run's limits."""

import asyncio
import hashlib
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from env_runners.engines.requests import Completion, TokenGenerator
from env_runners.episodes.agents.attempt import Attempt, EncodedRequest
from env_runners.episodes.agents.call_tree import Exchange, History
from env_runners.episodes.agents.chat_setup import ChatSetups
from env_runners.episodes.agents.replies import Answer, read_reply
from env_runners.episodes.agents.requests import ChatRequest, Constraint, RequestError, read_body
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.models.expert_routing import NO_ROUTES
from env_runners.prompts.chat import Context, TooLong, Turn
from env_runners.prompts.hints import with_hint
from env_runners.prompts.image_loading import DecodedImage, decode_image, read_image
from env_runners.prompts.row_records import Message
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Ending, Sampling, derive_seed
from rewards.base.errors import InputError

MAX_NOTE = 2000  # characters
MAX_COUNTED = 4  # times max_prompt_length, in a request that only counts tokens

Reader = Callable[[dict[str, Any], "Session"], ChatRequest]


class Session:
    def __init__(
        self,
        config: EpisodeConfig,
        setups: ChatSetups,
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
        self._asked = Counter[int]()  # by the checksum of a prompt and its options
        self.stored: dict[str, list[Any]] = {}  # what later requests may name by an id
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

    @contextmanager
    def asking(self, body: bytes, read: Reader, is_retry: bool) -> Iterator[Attempt]:
        """Start or join an attempt. A repeat is a retry if it says so, or if a client gave up."""
        same = self._attempts.setdefault(hashlib.sha256(body).digest(), [])
        undelivered = [one for one in same if not one.delivered]
        earlier = [one for one in undelivered if not one.waiters]
        earlier = earlier or ((undelivered or same[-1:]) if is_retry else [])
        if not earlier:
            same.append(self._start_attempt(self._read(body, read)))
        attempt = (earlier or same[-1:])[0]
        attempt.waiters += 1
        try:
            yield attempt
        finally:
            attempt.waiters -= 1
            if attempt.delivered and not attempt.waiters:
                attempt.abandon()

    def count(self, body: bytes, read: Reader) -> int:
        limit = MAX_COUNTED * self._config.max_prompt_length
        return len(self._checked_prompt(self._read(body, read), limit).context.ids)

    @contextmanager
    def blaming_the_runner(self) -> Iterator[None]:
        """Have any other error than a refusal end the episode's task, and not fail the agent."""
        try:
            yield
        except (RequestError, ConnectionError):
            raise
        except Exception as error:
            if not self.fault.done():
                self.fault.set_exception(error)
            raise RequestError(f"The runner failed: {error}", status=500, topic="runner") from None

    def note_refusal(self, refusal: RequestError) -> None:
        """Record an error for the user, since the agent may catch it."""
        heading = f"An agent's call was refused for its {refusal.topic}:"
        note, reason = self.notes.get(refusal.topic, heading), f"\n{refusal}"[:MAX_NOTE]
        if reason not in note and len(note) < MAX_NOTE:
            self.notes[refusal.topic] = note + reason

    def _read(self, body: bytes, read: Reader) -> ChatRequest:
        given, overridden = read_body(body)
        request = read(given, self)
        for name in overridden:
            self.notes[name] = f"The agent sets {name}, which the run's own sampling overrides."
        return request

    def _start_attempt(self, request: ChatRequest) -> Attempt:
        if self.calls >= (most := self._config.max_turns):
            self.limit = "turn_limit"
            made = f"This episode has made max_turns ({most}) calls."
            raise RequestError(made, "max_turns_exceeded", topic="max_turns")
        prompt = self._checked_prompt(request, self._config.max_prompt_length)
        constraint = request.constraint(list(prompt.setup.schemas))
        if constraint and prompt.prefill:
            raise RequestError(
                "A reply with a format can't go on from a prefill.", param="messages"
            )
        self.calls, self.limit = self.calls + 1, None
        ours = self._sampling
        sampling = replace(
            ours,
            max_tokens=min(
                ours.max_tokens,
                request.max_completion_tokens or request.max_tokens or ours.max_tokens,
            ),
            stop=ours.stop + request.stops,
            top_logprobs=request.top_logprobs if request.logprobs else 0,
        )
        # By what is asked, so that neither the order of concurrent calls nor the API changes it.
        options = (
            f"{sampling.max_tokens} {sampling.stop!a} {request.n} {constraint and constraint[:3]!a}"
        )
        checksum = zlib.crc32(array("q", prompt.context.ids), zlib.crc32(options.encode()))
        self._asked[checksum] += 1
        seed = derive_seed(self._seed, checksum, self._asked[checksum])
        attempt = Attempt(request, prompt, seed, [Completion() for _ in range(request.n)])
        attempt.answer = asyncio.create_task(self._answer(attempt, sampling, constraint))
        return attempt

    def _checked_prompt(self, request: ChatRequest, limit: int) -> EncodedRequest:
        try:
            return self._prompt(request, limit)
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

    def _prompt(self, request: ChatRequest, limit: int) -> EncodedRequest:
        setup = self._setups.of(request)
        chat, history, parser = setup.chat, self.history, setup.parser
        asked = chat.complete(Turn(request.history())).messages
        nodes = history.nodes(asked)
        prefill = Turn(asked).prefill if chat.prefills or request.continue_final_message else None
        if prefill is not None:
            asked, nodes = asked[:-1], nodes[:-1]
        if not asked:
            raise InputError("a reply can't be begun before any other message.")
        parent = history.find_parent(setup.text, asked, nodes)
        known = len(parent.nodes) if parent else 0
        images = [self._decode_images(message) for message in asked]
        turn = Turn(asked[known:], [image for own in images[known:] for image in own])

        def encode(earlier: Context | None, turn: Turn, limit: int | None) -> Context:
            if parent and earlier:
                context = chat.append_turn(parent.continued(earlier), turn, self._memo, limit)
            else:  # A new reply follows, even if the last message is the assistant's.
                text = chat.render(turn.messages)
                context = chat.append(Context([]), text, turn.images, self._memo, limit)
            return chat.append(context, prefill, (), None, limit) if prefill else context

        context, hinted = encode(parent.prompt if parent else None, turn, limit), None
        if self._hint:
            shown = turn if parent else with_hint(turn, self._hint)
            hinted = encode(
                parent.hinted if parent else None, shown, self._config.max_hinted_length
            )
        parser = None if request.tool_choice == "none" else parser
        return EncodedRequest(setup, asked, nodes, parent, context, parser, prefill or "", hinted)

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
        self, attempt: Attempt, sampling: Sampling, constraint: Constraint | None
    ) -> Answer:
        prompt, (ids, visual) = attempt.prompt, attempt.prompt.context
        if constraint:
            try:
                sampling = replace(
                    sampling, grammar=await self._setups.grammar(prompt.setup, constraint)
                )
            except RequestError:
                self.calls -= 1
                raise
        attempt.sampling.set_result(None)
        routes = prompt.parent.completion.routes if prompt.parent else NO_ROUTES
        seeds = [derive_seed(attempt.seed, index) for index in range(attempt.request.n)]
        calls = (
            self._engine.generate(ids, sampling, seed, visual, routes, self, into)
            for seed, into in zip(seeds, attempt.completions, strict=True)
        )
        for completion, seed in zip(await asyncio.gather(*calls), seeds, strict=True):
            attempt.exchanges.append(exchange := self._exchange(attempt, completion, seed))
            self.history.add(exchange)
        return [*map(attempt.reply, attempt.exchanges)]

    def _exchange(self, attempt: Attempt, completion: Completion, seed: int) -> Exchange:
        setup, asked, nodes, parent, context, parser, _, hinted = attempt.prompt
        chat, request = setup.chat, attempt.request
        parsed = read_reply(attempt.text(completion), request.stops, parser, setup.schemas, seed)
        if not request.parallel_tool_calls:
            parsed = parsed._replace(tool_calls=parsed.tool_calls[:1])
        nodes = nodes + self.history.nodes([parsed.message], nodes[-1])
        can_continue = completion.ids[-1] not in chat.stop_ids - chat.eos_ids
        request_parts = setup.text, asked, nodes, parent, context
        return Exchange(*request_parts, completion, parsed, can_continue, attempt.delivered, hinted)

    async def finish(self) -> None:
        """Wait for the replies that the agent has read a part of, so that they are trained."""
        begun = [one for same in self._attempts.values() for one in same if one.delivered]
        for attempt in begun:
            attempt.abandon()
        await asyncio.gather(*(attempt.answer for attempt in begun))

    def close(self) -> None:
        for attempt in (one for same in self._attempts.values() for one in same):
            attempt.answer.cancel()
        self._attempts.clear()
