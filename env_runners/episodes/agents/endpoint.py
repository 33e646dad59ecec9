"""The HTTP server that a runner's agents call: OpenAI's chat completions, on loopback."""

import asyncio
import resource
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from env_runners.episodes.agents.replies import as_event_stream
from env_runners.episodes.agents.requests import RequestError
from env_runners.episodes.agents.session import Session
from env_runners.prompts.row_records import MAX_ROW_BYTES

MODEL = "policy"
MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "cohort"}
BACKLOG = 4096  # Connections wait here through a decoding step.


class Endpoint:
    """Serves on the engine's event loop. The API key identifies a request's episode."""

    def __init__(self) -> None:
        # Each episode takes a connection, and the usual soft limit is 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._sessions: dict[str, Session] = {}
        self._prefix = f"sk-{secrets.token_hex(4)}"  # shared by all keys of this endpoint
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        self.base_url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        app = web.Application(middlewares=[self._authenticate], client_max_size=MAX_ROW_BYTES)
        app.router.add_get("/v1/models", _list_models)
        app.router.add_get(f"/v1/models/{MODEL}", _get_model)
        app.router.add_post("/v1/chat/completions", self._chat_completion)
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
        """Check the key and the path, and send any error in OpenAI's form."""
        session = self._sessions.get(key := _api_key(request))
        try:
            if session is None:
                wanted = "Use the api_key of a running episode, as a bearer token."
                raise RequestError(wanted, "invalid_api_key", status=401, topic="api_key")
            if request.match_info.http_exception is not None:
                wanted = "Set the client to use POST /v1/chat/completions."
                missing = f"There is no {request.method} {request.path}. {wanted}"
                raise RequestError(missing, status=404, topic="path")
            return await handler(request)
        except RequestError as refusal:
            if session:
                session.note_refusal(refusal)
            elif not key.startswith(self._prefix):  # Any episode may have sent it.
                for running in self._sessions.values():
                    running.note_refusal(refusal)
            return web.json_response(refusal.body, status=refusal.status)

    async def _chat_completion(self, request: web.Request) -> web.Response:
        session = self._sessions[_api_key(request)]
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            session.limit = "context"
            too_large = f"The request is over {MAX_ROW_BYTES >> 20} MiB."
            raise RequestError(too_large, "context_length_exceeded", topic="length") from None
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's clients
        try:
            streaming, answer = await session.ask(body, is_retry)
        except RequestError:
            raise
        except Exception as error:  # It ends the episode's task, and isn't held against the agent.
            if not session.fault.done():
                session.fault.set_exception(error)
            raise RequestError(f"The runner failed: {error}", status=500, topic="runner") from None
        if not streaming.enabled:
            return web.json_response(answer)
        events = as_event_stream(answer, streaming.with_usage)
        return web.Response(body=events, content_type="text/event-stream")

    def close(self) -> None:
        if self._listening.done():
            self._listening.result().close()
        else:
            self._listening.cancel()
            self._socket.close()
        for connection in self._runner.server.connections if self._runner.server else ():
            connection.force_close()


def _api_key(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


async def _list_models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [MODEL_CARD]})


async def _get_model(request: web.Request) -> web.Response:
    return web.json_response(MODEL_CARD)
