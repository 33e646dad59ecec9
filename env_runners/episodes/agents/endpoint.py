"""The HTTP server that a runner's agents call, on loopback."""

import asyncio
import json
import resource
import secrets
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from env_runners.episodes.agents.apis import chat_completions, messages, responses
from env_runners.episodes.agents.apis.writer import Event, ReplyWriter
from env_runners.episodes.agents.attempt import Attempt
from env_runners.episodes.agents.requests import RequestError
from env_runners.episodes.agents.session import Session
from env_runners.episodes.agents.streaming import DeltaTracker
from env_runners.prompts.row_records import MAX_ROW_BYTES

MODEL = "policy"
# With the fields that OpenAI's and Anthropic's clients each expect.
MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "cohort", "type": "model"}
MODEL_CARD |= {"display_name": MODEL, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
BACKLOG = 4096  # Connections wait here through a decoding step.
MIN_PAUSE_S = 0.01  # between two looks at a reply that is being streamed
STREAMING_SHARE = 0.1  # of the engine's loop, that all streams together may take


class Api(NamedTuple):
    reader: ModuleType
    writer: str  # Imported on first use, as an SDK's types take a second.
    counting: str = ""  # the path, below its own, that counts a prompt's tokens


APIS = {
    "/v1/chat/completions": Api(chat_completions, "chat_completions.ChatWriter"),
    "/v1/responses": Api(responses, "responses_writer.ResponsesWriter", "input_tokens"),
    "/v1/messages": Api(messages, "messages_writer.MessagesWriter", "count_tokens"),
}


class Endpoint:
    """Serves on the engine's event loop. The API key identifies a request's episode."""

    def __init__(self) -> None:
        # Each episode takes a connection, and the usual soft limit is 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._sessions: dict[str, Session] = {}
        self._streams = 0
        self.was_called = False
        self._prefix = f"sk-{secrets.token_hex(4)}"  # shared by all keys of this endpoint
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        self.base_url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        app = web.Application(middlewares=[self._authenticate], client_max_size=MAX_ROW_BYTES)
        for root in ("", "/v1"):  # Anthropic's client adds a /v1 of its own to `base_url`.
            app.router.add_get(f"{root}/v1/models", _list_models)
            app.router.add_get(f"{root}/v1/models/{{name}}", _get_model)
            for path, api in APIS.items():
                app.router.add_post(root + path, partial(self._reply, api))
                if api.counting:
                    app.router.add_post(f"{root}{path}/{api.counting}", partial(self._count, api))
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        self._listening = asyncio.create_task(self._listen())

    async def _listen(self) -> asyncio.Server:
        await self._runner.setup()
        assert self._runner.server is not None
        loop = asyncio.get_running_loop()
        return await loop.create_server(self._runner.server, sock=self._socket, backlog=BACKLOG)

    @contextmanager
    def serving(self, session: Session) -> Iterator[str]:
        """Serve a session until the block ends, and yield its API key."""
        self._sessions[key := self._prefix + secrets.token_hex(16)] = session
        try:
            yield key
        finally:
            self._sessions.pop(key).close()

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key and the path, and send any error in the form that the client expects."""
        session, self.was_called = self._sessions.get(key := _api_key(request)), True
        try:
            if session is None:
                wanted = "Use the api_key of a running episode."
                raise RequestError(wanted, "invalid_api_key", status=401, topic="api_key")
            if request.match_info.http_exception is not None:
                missing = f"There is no {request.method} {request.path}. POST to {', '.join(APIS)}."
                raise RequestError(missing, status=404, topic="path")
            with session.blaming_the_runner():
                return await handler(request)
        except RequestError as refusal:
            if session:
                session.note_refusal(refusal)
            elif not key.startswith(self._prefix):  # Any episode may have sent it.
                for running in self._sessions.values():
                    running.note_refusal(refusal)
            is_anthropic = "/messages" in request.path or "anthropic-version" in request.headers
            body = (messages if is_anthropic else chat_completions).error_body(refusal)
            return web.json_response(body, status=refusal.status)

    async def _read(self, request: web.Request) -> tuple[Session, bytes]:
        session = self._sessions[_api_key(request)]
        try:
            return session, await request.read()
        except web.HTTPRequestEntityTooLarge:
            session.limit = "context"
            too_large = f"The request is over {MAX_ROW_BYTES >> 20} MiB."
            raise RequestError(too_large, "context_length_exceeded", topic="length") from None

    async def _count(self, api: Api, request: web.Request) -> web.Response:
        session, body = await self._read(request)
        kind = {"object": "response.input_tokens"} if api.reader is responses else {}
        return web.json_response({"input_tokens": session.count(body, api.reader.read), **kind})

    async def _reply(self, api: Api, request: web.Request) -> web.StreamResponse:
        session, body = await self._read(request)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # from both SDKs
        module, name = api.writer.split(".")
        make_writer = getattr(import_module(f"{__package__}.apis.{module}"), name)
        with session.asking(body, api.reader.read, is_retry) as attempt:
            await attempt.until_sampling()
            writer: ReplyWriter = make_writer(session, attempt)
            trackers = [DeltaTracker(choice) for choice in range(attempt.request.n)]
            if attempt.request.stream:
                return await self._stream(request, attempt, writer, trackers)
            await attempt.until_answered()
            for _ in _last_events(attempt, writer, trackers):
                pass
            return web.json_response(writer.body)

    async def _stream(
        self,
        request: web.Request,
        attempt: Attempt,
        writer: ReplyWriter,
        trackers: list[DeltaTracker],
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(events: Iterable[Event], closing: str = "") -> None:
            lines = (f"{writer.line(event)}{json.dumps(event)}\n\n" for event in events)
            if text := "".join(lines) + closing:
                await response.write(text.encode())

        self._streams += 1
        try:
            await response.prepare(request)
            await send(writer.begin())
            pause = MIN_PAUSE_S
            while not (await asyncio.wait([attempt.answer], timeout=pause))[0]:
                start = time.perf_counter()
                deltas = [one for own in trackers for one in attempt.new_deltas(own)]
                events = [event for delta in deltas for event in writer.add(delta)]
                spent = time.perf_counter() - start
                pause = max(MIN_PAUSE_S, spent * self._streams / STREAMING_SHARE)
                await send(events)
            await attempt.until_answered()
            await send(_last_events(attempt, writer, trackers), writer.closing)
        except ConnectionError:  # The agent has read enough.
            pass
        finally:
            self._streams -= 1
        return response

    def close(self) -> None:
        if self._listening.done():
            self._listening.result().close()
        else:
            self._listening.cancel()
            self._socket.close()
        for connection in self._runner.server.connections if self._runner.server else ():
            connection.force_close()


def _last_events(
    attempt: Attempt, writer: ReplyWriter, trackers: list[DeltaTracker]
) -> Iterator[Event]:
    answer = attempt.answer.result()
    for tracker, reply in zip(trackers, answer, strict=True):
        for delta in tracker.finish(reply):
            yield from writer.add(delta)
    yield from writer.end(answer)


def _api_key(request: web.Request) -> str:
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    return request.headers.get("x-api-key", bearer)


async def _list_models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [MODEL_CARD], "has_more": False})


async def _get_model(request: web.Request) -> web.Response:
    return web.json_response(MODEL_CARD)
