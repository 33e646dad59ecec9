"""Parses sampled text into its thought, content and calls, and holds an answer in no API's form."""

from typing import Any, Literal, NamedTuple

from env_runners.episodes.tool_calls import Schemas, ToolCallParser
from env_runners.prompts.row_records import Message
from env_runners.prompts.turn_delimiters import as_tool_call
from env_runners.records import derive_seed
from rewards.reasoning import after_thinking, split_thought

Logprob = dict[str, Any]  # of one token, as both of OpenAI's APIs give it


class ParsedReply(NamedTuple):
    """A reply, parsed into its thought, content and tool calls."""

    thought: str  # with its markers
    content: str
    tool_calls: list[dict[str, Any]]
    malformed: bool = False
    stop: str | None = None  # the request's stop string that ended it

    @property
    def message(self) -> Message:
        """The assistant message that the agent will send back."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content, **calls}


class SampledReply(NamedTuple):
    """A reply as the agent gets it: without a thought's markers, or its own prefill."""

    thought: str
    content: str
    calls: list[dict[str, Any]]
    cut: bool
    stop: str | None
    tokens: int
    thought_tokens: int
    logprobs: list[Logprob]


Answer = list[SampledReply]


class Delta(NamedTuple):
    """A further piece of one of an answer's replies."""

    choice: int
    kind: Literal["thought", "content", "call"]
    text: str
    logprobs: list[Logprob]  # of the tokens since the last piece
    call: dict[str, Any] | None = None


def read_reply(
    text: str, stops: tuple[str, ...], parser: ToolCallParser | None, schemas: Schemas, seed: int
) -> ParsedReply:
    end, stop = min(((text.index(one), one) for one in stops if one in text), default=(None, None))
    text = text[:end]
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
    return ParsedReply(thought, content, written, bool(attempts) and not calls, stop)
