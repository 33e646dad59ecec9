"""`ChatRequest`, into which every API's request is read, and its conversion for chat templates."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import jiter
from pydantic import BaseModel, Field, ValidationError

from env_runners.episodes.tool_calls import tool_schema
from env_runners.prompts.row_records import Message
from env_runners.prompts.turn_delimiters import as_tool_call
from rewards.base.errors import InputError

# The run's own settings decide these, or the learner's log-probs would be of another policy.
OVERRIDDEN = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
MAX_TOP_LOGPROBS = 20

Model = TypeVar("Model", bound=BaseModel)
Count = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class RequestError(Exception):
    """An HTTP error for the agent. It doesn't stop the run."""

    def __init__(
        self,
        message: str,
        code: str | None = None,
        param: str | None = None,
        status: int = 400,
        topic: str = "",
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status
        self.topic = topic or (param or "body").partition(".")[0]  # what it is refused for


class Constraint(NamedTuple):
    """The replies that a request allows. It can be a cache key."""

    schema: str  # the JSON of an answer's, which is null for any text
    is_strict: bool
    tools: tuple[str, ...]  # that it may call
    strict_tools: frozenset[str]
    may_answer: bool  # without a call
    several: bool  # calls


class _Called(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    function: _Called


class _NamedChoice(BaseModel):
    type: Literal["function"]
    function: _Called


class _ImageAddress(BaseModel):
    url: str


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _ImageAddress | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


_Part = Annotated[_TextPart | _ImagePart, Field(discriminator="type")]


class _Message(BaseModel):
    """A chat message. Unknown fields are ignored, since clients send whole replies back."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _JsonSchema(BaseModel):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool | None = None


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema = _JsonSchema.model_construct()


class ChatRequest(BaseModel, extra="forbid"):
    """A chat completion request."""

    model: str = ""  # Any name gets the model in training.
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    stop: Annotated[list[Stop], Field(max_length=64)] | Stop = []
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[Count, Field(le=128)] = 1
    stream: bool = False
    stream_options: dict[str, Any] = {}
    reasoning_effort: str | None = None
    response_format: _ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's, as is the next
    continue_final_message: bool = False
    _source: Any = None  # what another API needs of its own request, to answer it

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def setup(self) -> str:
        """The tools by name and the template's keywords, as JSON that can be a cache key."""
        try:
            schemas = {schema["name"]: schema for schema in map(tool_schema, self.tools)}
        except InputError as error:
            raise RequestError(str(error), param="tools") from None
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return json.dumps([schemas, effort | self.chat_template_kwargs])

    def constraint(self, known: list[str]) -> Constraint | None:
        """Return what a grammar must enforce, if anything. `known` are the tools' names."""
        choice, form = self.tool_choice, self.response_format
        names = [choice.function.name] if isinstance(choice, _NamedChoice) else known
        must_call = choice not in ("auto", "none")
        if must_call and (not names or names[0] not in known):
            raise RequestError(
                "tool_choice asks for a tool that isn't in tools.", param="tool_choice"
            )
        functions = (tool.get("function", tool) for tool in self.tools)
        strict = frozenset(one["name"] for one in functions if one.get("strict"))
        tools = () if choice == "none" else tuple(names)
        own = form.json_schema if form and form.type != "text" and not must_call else None
        if not (own or must_call or strict & {*tools}):
            return None
        several = self.parallel_tool_calls and not isinstance(choice, _NamedChoice)
        schema, is_strict = json.dumps(own and own.schema_), bool(own and own.strict is not False)
        return Constraint(schema, is_strict, tools, strict, not must_call, several)

    def history(self) -> list[Message]:
        """Convert the messages for a chat template. An image part keeps its URL."""
        names: dict[str | None, str] = {}  # Templates want a result's tool by name.
        history = []
        for given in self.messages:
            role = "system" if given.role == "developer" else given.role
            message: Message = {"role": role, "content": _content(given.content)}
            if given.tool_calls:
                message["tool_calls"] = [_as_template_call(call) for call in given.tool_calls]
                names |= {call.id: call.function.name for call in given.tool_calls}
            if name := given.name or names.get(given.tool_call_id):
                message["name"] = name
            if given.tool_call_id:
                message["tool_call_id"] = given.tool_call_id
            if thought := given.reasoning_content or given.reasoning:
                message["reasoning_content"] = thought
            history.append(message)
        return history


def read_body(body: bytes) -> tuple[dict[str, Any], list[str]]:
    """Parse a request's body, and take out the sampling options that the run overrides."""
    try:
        given = jiter.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request isn't JSON: {error}.") from None
    if not isinstance(given, dict):
        raise RequestError("The request must be a JSON object.")
    given = {key: value for key, value in given.items() if value is not None}
    return without(given, OVERRIDDEN, {}), sorted(OVERRIDDEN & given.keys())


def without(
    given: dict[str, Any], unused: Collection[str], neutral: Mapping[str, Any]
) -> dict[str, Any]:
    """Take out the `unused` parameters, and those whose value in `neutral` asks for nothing."""
    return {k: v for k, v in given.items() if k not in unused and neutral.get(k) != v}


def refuse_hosted(tools: list[dict[str, Any]], kind: str) -> None:
    """Refuse any tool that isn't of an API's kind for the agent's own functions."""
    for other in (tool["type"] for tool in tools if tool.get("type") not in (None, kind)):
        raise RequestError(
            f"The tool {other!r:.100} isn't supported in training, where the endpoint runs no tool "
            "itself. Give the agent a function that does the same.",
            "unsupported_parameter",
            "tools",
        )


def validated(model: type[Model], given: dict[str, Any]) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        # pydantic also lists the members of a union that it tried.
        steps = (str(step) for step in problem["loc"])
        where = ".".join(step for step in steps if "[" not in step and not step.startswith("_"))
        if problem["type"] == "extra_forbidden":
            raise _unsupported(where) from None
        raise RequestError(f"{where}: {problem['msg']}.", "invalid_value", where) from None


def _unsupported(key: str) -> RequestError:
    return RequestError(
        f"{key} isn't supported in training. Leave it out.", "unsupported_parameter", key
    )


def _content(content: list[_Part] | str | None) -> str | list[dict[str, str]]:
    if not isinstance(content, list):
        return content or ""
    texts = [part.text for part in content if isinstance(part, _TextPart)]
    if len(texts) == len(content):
        return "\n".join(texts)  # as vLLM joins them, which is likely to serve the trained model
    return [
        {"type": "image", "url": part.url} if isinstance(part, _ImagePart) else part.model_dump()
        for part in content
    ]


def _as_template_call(call: _ToolCall) -> dict[str, Any]:
    given = call.function.arguments or "{}"
    arguments = _arguments(given if isinstance(given, str) else json.dumps(given))
    return {"id": call.id} | as_tool_call(call.function.name, arguments)


@lru_cache(maxsize=4096)  # Every request brings all the earlier calls again.
def _arguments(text: str) -> Any:
    try:
        json.dumps(arguments := jiter.from_json(text.encode()), allow_nan=False)
    except ValueError as error:
        raise RequestError(
            f"A tool call's arguments aren't JSON: {error}.", param="messages"
        ) from None
    return arguments
