"""Reads a request of OpenAI's Responses API as a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from env_runners.episodes.agents.apis import chat_completions
from env_runners.episodes.agents.requests import (
    ChatRequest,
    Count,
    RequestError,
    refuse_hosted,
    validated,
    without,
)
from env_runners.episodes.agents.session import Session

UNUSED = chat_completions.UNUSED | {"stream_options", "max_tool_calls", "storage_routing"}
NEUTRAL = {"background": False, "context_management": []}
LOGPROBS = "message.output_text.logprobs"


class _ItemText(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _ItemImage(BaseModel):
    type: Literal["input_image"]
    image_url: str


_Content = list[Annotated[_ItemText | _ItemImage, Field(discriminator="type")]] | str


class _MessageItem(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _ReasoningItem(BaseModel):
    content: list[_ItemText] | None = None


class _CallItem(BaseModel):
    call_id: str
    name: str
    arguments: str


class _ResultItem(BaseModel):
    call_id: str
    output: _Content


class _ItemReference(BaseModel):
    id: str


def _kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    return item.get("type") or ("message" if "role" in item else "item_reference")


_Item = Annotated[
    Annotated[_MessageItem, Tag("message")]
    | Annotated[_ReasoningItem, Tag("reasoning")]
    | Annotated[_CallItem, Tag("function_call")]
    | Annotated[_ResultItem, Tag("function_call_output")]
    | Annotated[_ItemReference, Tag("item_reference")],
    Discriminator(_kind),
]


class _TextOptions(BaseModel):
    format: dict[str, Any] | None = None


class _ResponsesRequest(BaseModel, extra="forbid"):
    model: str = ""
    input: list[_Item] | str = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: dict[str, Any] | str = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    text: _TextOptions = _TextOptions()
    reasoning: dict[str, Any] = {}
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"  # A history is never cut, either way.
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's


def read(given: dict[str, Any], session: Session) -> ChatRequest:
    own = validated(_ResponsesRequest, without(given, UNUSED, NEUTRAL))
    refuse_hosted(own.tools, "function")
    items = (
        [_MessageItem(role="user", content=own.input)] if isinstance(own.input, str) else own.input
    )
    if own.previous_response_id:
        items = [*_stored(session, own.previous_response_id, "previous_response_id"), *items]
    items = [
        found
        for item in items
        for found in (
            _stored(session, item.id, "input") if isinstance(item, _ItemReference) else [item]
        )
    ]
    system = [{"role": "system", "content": own.instructions}] if own.instructions else []
    choice, form = own.tool_choice, own.text.format
    chat = {
        **own.model_dump(include={"model", "parallel_tool_calls", "stream", "top_logprobs"}),
        "messages": [*system, *_messages(items)],
        "tools": own.tools,
        "tool_choice": {"type": choice.get("type"), "function": choice}
        if isinstance(choice, dict)
        else choice,
        "response_format": form and {"type": form.get("type"), "json_schema": form},
        "max_tokens": own.max_output_tokens,
        "logprobs": LOGPROBS in own.include or bool(own.top_logprobs),
        "reasoning_effort": own.reasoning.get("effort"),
        "chat_template_kwargs": own.chat_template_kwargs,
    }
    request = validated(ChatRequest, chat)
    request._source = own, items
    return request


def store(session: Session, request: ChatRequest, response: dict[str, Any]) -> None:
    """Keep a response and its items for later requests of the episode to name."""
    items = validated(_ResponsesRequest, {"input": response["output"]}).input
    session.stored[response["id"]] = [*request._source[1], *items]
    session.stored |= {own["id"]: [one] for own, one in zip(response["output"], items, strict=True)}


def _stored(session: Session, name: str, param: str) -> list[Any]:
    if name not in session.stored:
        code = "previous_response_not_found" if param != "input" else None
        raise RequestError(f"This episode has no response or item {name!r:.100}.", code, param)
    return list(session.stored[name])


def _messages(items: list[Any]) -> Iterator[dict[str, Any]]:
    """Join a reply's thought, text and calls, which are items of their own, into one message."""
    reply: dict[str, Any] = {}
    for item in items:
        is_text = isinstance(item, _MessageItem) and item.role == "assistant"
        is_thought = isinstance(item, _ReasoningItem)
        goes_on = isinstance(item, _CallItem) or (is_text and "content" not in reply)
        if reply and not goes_on:
            yield {"role": "assistant", **reply}
            reply = {}
        if is_thought:
            reply["reasoning_content"] = "".join(part.text for part in item.content or ())
        elif is_text:
            reply["content"] = _parts(item.content)
        elif isinstance(item, _CallItem):
            call = {
                "id": item.call_id,
                "function": {"name": item.name, "arguments": item.arguments},
            }
            reply.setdefault("tool_calls", []).append(call)
        elif isinstance(item, _ResultItem):
            yield {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)}
        else:
            yield {"role": item.role, "content": _parts(item.content)}
    if reply:
        yield {"role": "assistant", **reply}


def _parts(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _ItemText)
        else {"type": "image_url", "image_url": part.image_url}
        for part in content
    ]
