"""Writes an answer as a response of OpenAI's Responses API, with its SDK's own types."""

import json
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from openai.types import responses as sdk

from env_runners.episodes.agents.apis import responses
from env_runners.episodes.agents.apis.writer import Event, ReplyWriter
from env_runners.episodes.agents.attempt import Attempt
from env_runners.episodes.agents.replies import Answer, Delta
from env_runners.episodes.agents.session import Session

EVENTS: dict[str, Any] = {
    "created": sdk.ResponseCreatedEvent,
    "in_progress": sdk.ResponseInProgressEvent,
    "completed": sdk.ResponseCompletedEvent,
    "incomplete": sdk.ResponseIncompleteEvent,
    "output_item.added": sdk.ResponseOutputItemAddedEvent,
    "output_item.done": sdk.ResponseOutputItemDoneEvent,
    "content_part.added": sdk.ResponseContentPartAddedEvent,
    "content_part.done": sdk.ResponseContentPartDoneEvent,
    "output_text.delta": sdk.ResponseTextDeltaEvent,
    "output_text.done": sdk.ResponseTextDoneEvent,
    "reasoning_text.delta": sdk.ResponseReasoningTextDeltaEvent,
    "reasoning_text.done": sdk.ResponseReasoningTextDoneEvent,
    "function_call_arguments.delta": sdk.ResponseFunctionCallArgumentsDeltaEvent,
    "function_call_arguments.done": sdk.ResponseFunctionCallArgumentsDoneEvent,
}


class ResponsesWriter(ReplyWriter):
    """A thought, a text and each call are items, of which one is open at a time."""

    def __init__(self, session: Session, attempt: Attempt) -> None:
        super().__init__(session, attempt)
        self._numbers, self._created = count(), int(time.time())
        self._items: list[dict[str, Any]] = []
        self._part: dict[str, Any] | None = None  # of the last item, while that is open
        self._logprobs: list[Any] = []

    def _event(self, kind: str, **fields: Any) -> Iterator[Event]:
        if self.request.stream:
            event = EVENTS[kind](
                type=f"response.{kind}", sequence_number=next(self._numbers), **fields
            )
            yield event.to_dict(mode="json")

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        asked = self.request._source[0]
        echoed = {"model", "instructions", "previous_response_id", "max_output_tokens"}
        response = sdk.Response(
            id=f"resp_{self.attempt.name}",
            object="response",
            created_at=self._created,
            status=status,  # type: ignore[arg-type]
            output=self._items,  # type: ignore[arg-type]
            tools=[],
            **asked.model_dump(include={*echoed, "parallel_tool_calls", "tool_choice"}),
            **fields,
        )
        return response.to_dict(mode="json") | {"tools": asked.tools}

    def begin(self) -> Iterator[Event]:
        for kind in ("created", "in_progress") if self.request.stream else ():
            yield from self._event(kind, response=self._response("in_progress"))

    def add(self, delta: Delta) -> Iterator[Event]:
        self._logprobs += delta.logprobs
        kind = "reasoning_text" if delta.kind == "thought" else "output_text"
        if delta.call:
            yield from self._close()
            yield from self._call(delta.call)
        elif delta.text:
            if not self._part or self._part["type"] != kind:
                yield from self._close()
                yield from self._open(kind)
            assert self._part
            self._part["text"] += delta.text
            own = {"logprobs": delta.logprobs} if kind == "output_text" else {}
            yield from self._event(f"{kind}.delta", **self._place, delta=delta.text, **own)

    @property
    def _place(self) -> dict[str, Any]:
        index, name = len(self._items) - 1, self._items[-1]["id"]
        return {"output_index": index, "item_id": name} | (
            {"content_index": 0} if self._part else {}
        )

    def _add_item(self, prefix: str, **item: Any) -> Iterator[Event]:
        index = len(self._items)
        self._items.append(
            {"id": f"{prefix}_{self.attempt.name}{index}", "status": "in_progress", **item}
        )
        yield from self._event("output_item.added", output_index=index, item=self._items[-1])

    def _finish_item(self, **fields: Any) -> Iterator[Event]:
        self._items[-1] |= {"status": "completed", **fields}
        yield from self._event(
            "output_item.done", output_index=len(self._items) - 1, item=self._items[-1]
        )

    def _open(self, kind: str) -> Iterator[Event]:
        if kind == "output_text":
            yield from self._add_item("msg", type="message", role="assistant", content=[])
            self._part = {"type": kind, "text": "", "annotations": []}
        else:
            yield from self._add_item("rs", type="reasoning", summary=[], content=[])
            self._part = {"type": kind, "text": ""}
        yield from self._event("content_part.added", **self._place, part=self._part)

    def _close(self) -> Iterator[Event]:
        if part := self._part:
            own = {"logprobs": self._logprobs} if part["type"] == "output_text" else {}
            yield from self._event(f"{part['type']}.done", **self._place, text=part["text"], **own)
            yield from self._event("content_part.done", **self._place, part=part | own)
            self._part = None
            yield from self._finish_item(content=[part | own])

    def _call(self, call: dict[str, Any]) -> Iterator[Event]:
        name, text = call["function"]["name"], json.dumps(call["function"]["arguments"])
        yield from self._add_item(
            "fc", type="function_call", call_id=call["id"], name=name, arguments=""
        )
        yield from self._event("function_call_arguments.delta", **self._place, delta=text)
        yield from self._event(
            "function_call_arguments.done", **self._place, name=name, arguments=text
        )
        yield from self._finish_item(arguments=text)

    def end(self, answer: Answer) -> Iterator[Event]:
        (reply,), read = answer, self.attempt.prompt_tokens
        if not self._items:
            yield from self._open("output_text")
        yield from self._close()
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.thought_tokens},
            "total_tokens": read + reply.tokens,
        }
        status = "incomplete" if reply.cut else "completed"
        details = {"reason": "max_output_tokens"} if reply.cut else None
        self.body = self._response(status, usage=usage, incomplete_details=details)
        responses.store(self.session, self.request, self.body)
        yield from self._event(status, response=self.body | {"tools": []})
