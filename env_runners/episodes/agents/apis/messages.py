"""Reads a request of Anthropic's Messages API as a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from env_runners.episodes.agents.requests import (
    ChatRequest,
    Count,
    RequestError,
    refuse_hosted,
    validated,
    without,
)
from env_runners.episodes.agents.session import Session

UNUSED = frozenset(
    {"metadata", "service_tier", "speed", "cache_control", "inference_geo", "diagnostics"}
    | {"user_profile_id", "workspace_id"}
)
NEUTRAL: dict[str, Any] = {"mcp_servers": []}
ERRORS = {401: "authentication_error", 404: "not_found_error", 500: "api_error"}
CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class _ImageSource(BaseModel):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class _ImageBlock(BaseModel):
    type: Literal["image"]
    source: _ImageSource


class _ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: list[Annotated[_TextBlock | _ImageBlock, Field(discriminator="type")]] | str = ""


_Block = _TextBlock | _ImageBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock


class _BlockMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: list[Annotated[_Block, Field(discriminator="type")]] | str


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(BaseModel):
    format: dict[str, Any] | None = None
    effort: str | None = None


class _Thread(BaseModel):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _MessagesRequest(BaseModel, extra="forbid"):
    model: str = ""
    messages: list[_BlockMessage]
    system: list[_TextBlock] | str = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] = []
    tools: list[dict[str, Any]] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: dict[str, Any] = {}
    output_config: _OutputConfig = _OutputConfig()
    output_format: dict[str, Any] | None = None  # where clients had the format before
    thread: _Thread | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's


def read(given: dict[str, Any], session: Session) -> ChatRequest:
    own = validated(_MessagesRequest, without(given, UNUSED, NEUTRAL))
    if own.thread and own.thread.type == "continue":
        if (name := own.thread.previous_message_id) not in session.stored:
            missing = f"This episode has no thread that ends with {name!r:.100}."
            raise RequestError(missing, param="thread", status=404)
        own.system, own.tools, *earlier = session.stored[name]
        own.messages = [*earlier, *own.messages]
    refuse_hosted(own.tools, "custom")
    system = [{"role": "system", "content": _parts(own.system)}] if own.system else []
    choice, form = own.tool_choice, own.output_config.format or own.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    thinks = {"enable_thinking": own.thinking.get("type") != "disabled"} if own.thinking else {}
    chat = {
        **own.model_dump(include={"model", "max_tokens", "stream"}),
        "messages": [*system, *(one for message in own.messages for one in _messages(message))],
        "tools": [
            {key: tool[key] for key in tool.keys() & {"name", "description", "strict"}}
            | {"parameters": tool.get("input_schema")}
            for tool in own.tools
        ],
        "tool_choice": CHOICES.get(choice.type, named),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": form and {"type": form.get("type"), "json_schema": form},
        "stop": own.stop_sequences,
        "reasoning_effort": own.output_config.effort,
        "chat_template_kwargs": thinks | own.chat_template_kwargs,
        "continue_final_message": True,
    }
    request = validated(ChatRequest, chat)
    request._source = own
    return request


def store(session: Session, request: ChatRequest, message: dict[str, Any]) -> None:
    """Keep a thread, whose next request brings only the new messages."""
    if (own := request._source).thread:
        reply = validated(_BlockMessage, message)
        session.stored[message["id"]] = [own.system, own.tools, *own.messages, reply]


def error_body(error: RequestError) -> dict[str, Any]:
    # Clients know a full context by these words, as there are no codes.
    known = "prompt is too long. " * (error.code == "context_length_exceeded")
    kind = ERRORS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{known}{error}"}}


def _messages(message: _BlockMessage) -> Iterator[dict[str, Any]]:
    """Yield a message's tool results, which are messages of their own in a chat, and the rest."""
    if isinstance(blocks := message.content, str):
        yield {"role": message.role, "content": blocks}
        return
    results = [block for block in blocks if isinstance(block, _ToolResultBlock)]
    for one in results:
        yield {"role": "tool", "tool_call_id": one.tool_use_id, "content": _parts(one.content)}
    if len(results) < len(blocks) or not results:
        calls = (block for block in blocks if isinstance(block, _ToolUseBlock))
        thoughts = (block.thinking for block in blocks if isinstance(block, _ThinkingBlock))
        yield {
            "role": message.role,
            "content": _parts([one for one in blocks if isinstance(one, _TextBlock | _ImageBlock)]),
            "reasoning_content": "".join(thoughts),
            "tool_calls": [
                {"id": c.id, "function": {"name": c.name, "arguments": c.input}} for c in calls
            ],
        }


def _parts(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _TextBlock)
        else {"type": "image_url", "image_url": _address(part.source)}
        for part in content
    ]


def _address(source: _ImageSource) -> str:
    return source.url or f"data:{source.media_type};base64,{source.data}"
