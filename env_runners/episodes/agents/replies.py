"""Parses sampled text, and formats it as an OpenAI chat completion or as a stream of chunks."""

import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from env_runners.episodes.tool_calls import Schemas, ToolCallParser
from env_runners.prompts.row_records import Message
from env_runners.prompts.turn_delimiters import as_tool_call
from env_runners.records import derive_seed
from rewards.reasoning import after_thinking, split_thought, without_markers


class Streaming(NamedTuple):
    enabled: bool
    with_usage: bool


class ParsedReply(NamedTuple):
    """A reply, parsed into its thought, content and tool calls."""

    thought: str  # with its markers
    content: str
    tool_calls: list[dict[str, Any]]
    malformed: bool = False
    stopped: bool = False  # at one of the request's stop strings

    @property
    def message(self) -> Message:
        """The assistant message that the agent will send back."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content, **calls}


def read_reply(
    text: str, stops: tuple[str, ...], parser: ToolCallParser | None, schemas: Schemas, seed: int
) -> ParsedReply:
    end = min((text.index(stop) for stop in stops if stop in text), default=None)
    text, stopped = text[:end], end is not None
    own, attempts = parser.split(text) if parser else (text, [])
    try:
        calls = [call for one in attempts for call in parser.parse(one, schemas)] if parser else []
    except ValueError:  # It stays in the content, where the agent can see it.
        own, calls = text, []
    thought, content = split_thought(own)[0], after_thinking(own)
    # Mistral's templates take only ids of nine letters and digits.
    ids = (f"{derive_seed(seed, index):016x}"[-9:] for index in range(len(calls)))
    written = [{"id": key} | as_tool_call(*call) for key, call in zip(ids, calls, strict=True)]
    content = content.strip() if thought or calls else content
    return ParsedReply(thought, content, written, bool(attempts) and not calls, stopped)


def choice(index: int, parsed: ParsedReply, cut: bool) -> dict[str, Any]:
    message: Message = {"role": "assistant", "content": parsed.content, "refusal": None}
    if parsed.tool_calls:
        message["content"] = parsed.content or None
        message["tool_calls"] = [
            call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
            for call in parsed.tool_calls
            for function in [call["function"]]
        ]
    if thought := without_markers(parsed.thought):
        message |= dict.fromkeys(("reasoning_content", "reasoning"), thought)  # Clients differ.
    reason = (
        "length" if cut and not parsed.stopped else "tool_calls" if parsed.tool_calls else "stop"
    )
    return {"index": index, "message": message, "finish_reason": reason, "logprobs": None}


def completion(
    name: str, model: str, choices: list[dict[str, Any]], read: int, sampled: int
) -> dict[str, Any]:
    usage = {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
    head = {"id": f"chatcmpl-{name}", "object": "chat.completion", "created": int(time.time())}
    return head | {"model": model, "choices": choices, "usage": usage}


def as_event_stream(whole: dict[str, Any], with_usage: bool) -> bytes:
    """Format a finished reply as server-sent events. Tool calls can't be parsed any earlier."""
    head = whole | {"object": "chat.completion.chunk", "usage": None}
    chunks = [head | {"choices": [part]} for one in whole["choices"] for part in _deltas(one)]
    chunks += [head | {"choices": [], "usage": whole["usage"]}] * with_usage
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()


def _deltas(whole: dict[str, Any]) -> Iterator[dict[str, Any]]:
    message, head = whole["message"], {"index": whole["index"], "finish_reason": None}
    thought = {key: value for key, value in message.items() if key.startswith("reasoning")}
    yield head | {"delta": {"role": "assistant", **thought}}
    if message["content"] is not None:
        yield head | {"delta": {"content": message["content"]}}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield head | {"delta": {"tool_calls": [{"index": index, **call}]}}
    yield head | {"delta": {}, "finish_reason": whole["finish_reason"]}
