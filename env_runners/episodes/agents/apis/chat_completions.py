"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator
from typing import Any

from env_runners.episodes.agents.apis.writer import Event, ReplyWriter
from env_runners.episodes.agents.attempt import Attempt
from env_runners.episodes.agents.replies import Answer, Delta, Logprob, SampledReply
from env_runners.episodes.agents.requests import ChatRequest, RequestError, validated, without
from env_runners.episodes.agents.session import Session

# These change nothing that is trained.
UNUSED = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "moderation"}
)
NEUTRAL = {"modalities": ["text"], "logit_bias": {}}


def read(given: dict[str, Any], session: Session) -> ChatRequest:
    return validated(ChatRequest, without(given, UNUSED, NEUTRAL))


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class ChatWriter(ReplyWriter):
    closing = "data: [DONE]\n\n"

    def __init__(self, session: Session, attempt: Attempt) -> None:
        super().__init__(session, attempt)
        name, now = f"chatcmpl-{attempt.name}", int(time.time())
        self._head = {"id": name, "created": now, "model": self.request.model}
        self._calls = [0] * self.request.n

    def line(self, event: Event) -> str:
        return "data: "

    def _chunk(self, index: int, delta: dict[str, Any], **more: Any) -> Event:
        choice = {"index": index, "delta": delta, "finish_reason": None} | more
        return self._head | {"object": "chat.completion.chunk", "choices": [choice], "usage": None}

    def begin(self) -> Iterator[Event]:
        return (self._chunk(index, {"role": "assistant"}) for index in range(self.request.n))

    def add(self, delta: Delta) -> Iterator[Event]:
        own: dict[str, Any] = {"content": delta.text}
        if delta.kind == "thought":
            own = _thought(delta.text)
        elif delta.call:
            own = {"tool_calls": [{"index": self._calls[delta.choice], **_call(delta.call)}]}
            self._calls[delta.choice] += 1
        yield self._chunk(delta.choice, own, logprobs=self._logprobs(delta.logprobs))

    def end(self, answer: Answer) -> Iterator[Event]:
        read, sampled = self.attempt.prompt_tokens, sum(reply.tokens for reply in answer)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": sampled,
            "total_tokens": read + sampled,
        }
        choices = [self._choice(index, reply) for index, reply in enumerate(answer)]
        self.body = self._head | {"object": "chat.completion", "choices": choices, "usage": usage}
        for choice in choices:
            yield self._chunk(choice["index"], {}, finish_reason=choice["finish_reason"])
        if self.request.stream_options.get("include_usage"):
            yield self._chunk(0, {}) | {"choices": [], "usage": usage}

    def _choice(self, index: int, reply: SampledReply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.calls:
            message |= {"content": reply.content or None, "tool_calls": [*map(_call, reply.calls)]}
        reason = "length" if reply.cut else "tool_calls" if reply.calls else "stop"
        own = {"finish_reason": reason, "logprobs": self._logprobs(reply.logprobs)}
        return {"index": index, "message": message | _thought(reply.thought), **own}

    def _logprobs(self, tokens: list[Logprob]) -> dict[str, Any] | None:
        return {"content": tokens, "refusal": None} if self.request.logprobs else None


def _thought(text: str) -> dict[str, str]:
    return dict.fromkeys(
        ("reasoning_content", "reasoning") if text else (), text
    )  # Clients differ.


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
