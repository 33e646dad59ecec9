"""Writes an answer as a message of Anthropic's Messages API, with its SDK's own types."""

import json
from collections.abc import Iterator
from typing import Any

from anthropic import types as sdk

from env_runners.episodes.agents.apis.messages import store
from env_runners.episodes.agents.apis.writer import Event, ReplyWriter
from env_runners.episodes.agents.attempt import Attempt
from env_runners.episodes.agents.replies import Answer, Delta
from env_runners.episodes.agents.session import Session

EVENTS: dict[str, Any] = {
    "message_start": sdk.RawMessageStartEvent,
    "content_block_start": sdk.RawContentBlockStartEvent,
    "content_block_delta": sdk.RawContentBlockDeltaEvent,
    "content_block_stop": sdk.RawContentBlockStopEvent,
    "message_delta": sdk.RawMessageDeltaEvent,
    "message_stop": sdk.RawMessageStopEvent,
}
SIGNATURE = "cohort"  # Clients drop a thought that has none.


class MessagesWriter(ReplyWriter):
    """A thought, a text and each call are blocks, of which one is open at a time."""

    def __init__(self, session: Session, attempt: Attempt) -> None:
        super().__init__(session, attempt)
        self._blocks: list[dict[str, Any]] = []

    def _event(self, kind: str, **fields: Any) -> Iterator[Event]:
        if self.request.stream:
            yield EVENTS[kind](type=kind, **fields).to_dict(mode="json")

    def _message(self, sampled: int, **ending: Any) -> dict[str, Any]:
        usage = {"input_tokens": self.attempt.prompt_tokens, "output_tokens": sampled}
        head = {"id": f"msg_{self.attempt.name}", "type": "message", "model": self.request.model}
        fields = head | {"role": "assistant", "content": self._blocks, "usage": usage} | ending
        return sdk.Message.model_validate(fields).to_dict(mode="json")

    def begin(self) -> Iterator[Event]:
        message = self._message(0, stop_reason=None, stop_sequence=None)
        yield from self._event("message_start", message=message)

    def add(self, delta: Delta) -> Iterator[Event]:
        if delta.call:
            name, arguments = delta.call["function"]["name"], delta.call["function"]["arguments"]
            yield from self._open(type="tool_use", id=delta.call["id"], name=name, input={})
            self._blocks[-1]["input"] = arguments
            yield from self._delta(type="input_json_delta", partial_json=json.dumps(arguments))
        elif delta.text:
            kind = "thinking" if delta.kind == "thought" else "text"
            if not self._blocks or self._blocks[-1]["type"] != kind:
                yield from self._open(
                    type=kind, **{kind: ""}, **{"signature": ""} if kind != "text" else {}
                )
            self._blocks[-1][kind] += delta.text
            yield from self._delta(type=f"{kind}_delta", **{kind: delta.text})

    def _delta(self, **delta: str) -> Iterator[Event]:
        return self._event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _open(self, **block: Any) -> Iterator[Event]:
        yield from self._close()
        self._blocks.append(block)
        yield from self._event(
            "content_block_start", index=len(self._blocks) - 1, content_block=block
        )

    def _close(self) -> Iterator[Event]:
        if self._blocks and self._blocks[-1]["type"] == "thinking":
            self._blocks[-1]["signature"] = SIGNATURE
            yield from self._delta(type="signature_delta", signature=SIGNATURE)
        if self._blocks:
            yield from self._event("content_block_stop", index=len(self._blocks) - 1)

    def end(self, answer: Answer) -> Iterator[Event]:
        (reply,) = answer
        if not self._blocks:  # Agents read `content[0].text`.
            yield from self._open(type="text", text="")
        yield from self._close()
        reason = "tool_use" if reply.calls else "stop_sequence" if reply.stop else "end_turn"
        ending = {"stop_reason": "max_tokens" if reply.cut else reason, "stop_sequence": reply.stop}
        self.body = self._message(reply.tokens, **ending)
        store(self.session, self.request, self.body)
        yield from self._event("message_delta", delta=ending, usage={"output_tokens": reply.tokens})
        yield from self._event("message_stop")
