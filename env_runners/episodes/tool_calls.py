"""Parses the tool calls in a reply, in the formats that models write."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jiter
from pydantic import BaseModel, Field, ValidationError
from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import load_response_template

from env_runners.episodes.tool_argument_types import coerce_types
from rewards.base.errors import InputError
from rewards.reasoning import find_thought
from rewards.tool_call_syntax import (
    GLM,
    TAGGED_JSON,
    XML,
    JsonSyntax,
    Span,
    Syntax,
    TagSyntax,
    find_calls,
)

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Any]  # of the tools, by name

_OPENING, _CLOSING = re.compile("<tool_call>"), re.compile("</tool_call>")
_END = re.compile(r"\Z")
_XML = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>)?(?=\{\s*"name"\s*:)')
# The usual form of a response template's `tag_pattern`.
_LAYOUT = r"\\s\*|\\n\??"
_TAG_PATTERN = re.compile(
    rf"(?P<key>.*?)(?P<layout>{_LAYOUT})?\(\?P<value>\.\*\?\)(?:{_LAYOUT})?(?P<end></[\w:]+>)"
)


class _Parameters(BaseModel, extra="allow"):
    properties: dict[str, dict[str, Any]] = {}


class _Schema(BaseModel, strict=True):
    name: str = Field(pattern=r"^[\w.-]+$")
    description: str | None = None
    parameters: _Parameters | None = None


def tool_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Validate a tool in OpenAI's form or its inner part, and fill in what templates need."""
    given = tool.get("function", tool)
    try:
        schema = _Schema.model_validate(given)
    except ValidationError:
        schema = None
    if schema is None or tool.get("type", "function") != "function":
        raise InputError(
            f"{tool!r:.200} isn't a function's schema. Write it as "
            '{"name": ..., "description": ..., "parameters": {"properties": {...}}}.'
        )
    if others := given.keys() - {*_Schema.model_fields, "type", "strict", "return"}:
        raise InputError(
            f"{schema.name} has the key {min(others)!r}. Arguments go under parameters."
        )
    parameters = given.get("parameters") or {"type": "object"}
    parameters = parameters | {"properties": parameters.get("properties", {})}
    return {"name": schema.name, "description": schema.description or "", "parameters": parameters}


def described(schemas: Schemas) -> dict[str, Any]:
    """Return the chat template's keyword arguments for these tools."""
    tools = [{"type": "function", "function": schema} for schema in schemas.values()]
    return {"tools": tools} if tools else {}


class ToolCallParser:
    """Parses JSON calls, bare or in tags, and the XML of Qwen's newer models."""

    def split(self, reply: str) -> tuple[str, list[str]]:
        """Split a reply into its own text and each call's text. Calls in a thought don't count."""
        start, unclosed = find_thought(reply, find_calls(reply))
        if bare := _BARE.match(reply, start):
            return reply[:start], [reply[bare.end() :]]
        calls = find_calls(reply, (TAGGED_JSON, XML))
        own, attempts = _extract_calls(reply, start, unclosed, calls, _OPENING, _CLOSING)
        return own, [a.removeprefix("<tool_call>").removesuffix("</tool_call>") for a in attempts]

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        """Parse a call's text. Raises ValueError unless it can be stored, sent and tokenised."""
        try:
            calls = self._parse(text, schemas)
            # This parser refuses half a surrogate pair, and nesting over 200 deep.
            jiter.from_json(json.dumps(calls, allow_nan=False).encode())
        except (TypeError, RecursionError) as error:
            raise ValueError(error) from None
        return calls

    def _parse(self, text: str, schemas: Schemas) -> list[Call]:
        if xml := _XML.fullmatch(text):
            parameters = _parameters(xml[1], schemas)
            arguments = XML.arguments(xml[2], parameters.get("properties", ()))
            return [(xml[1], coerce_types(arguments, parameters))]
        return [_as_call(json.loads(text, parse_constant=str))]


@dataclass(frozen=True)
class ResponseTemplateParser(ToolCallParser):
    """Parses calls as a transformers response template describes them."""

    template: dict[str, Any]
    closer: str  # the token that ends a reply with a call, which a reply's text lacks

    def split(self, reply: str) -> tuple[str, list[str]]:
        syntax, text = _syntax(self._field()), reply + self.closer
        calls = syntax.calls(text)
        start, unclosed = find_thought(text, find_calls(reply) | calls)
        own, attempts = _extract_calls(text, start, unclosed, calls, syntax.opening, syntax.closing)
        return own.removesuffix(self.closer), attempts

    def _parse(self, text: str, schemas: Schemas) -> list[Call]:
        syntax = _syntax(field := self._field())
        opening, span = syntax.opening.search(text), syntax.calls(text).get(0)
        closing = opening and syntax.closing.search(text, span.body_end if span else opening.end())
        if not opening or not closing:
            raise ValueError("it has no end")
        if span is None and isinstance(syntax, TagSyntax):
            raise ValueError(f"each argument needs its name's tag, and {syntax.value_end} after it")
        body, captures = text[opening.end() : closing.start()], opening.groupdict()
        as_json = replace(field, content="json", content_args={})
        try:
            if isinstance(syntax, TagSyntax):
                names = _parameters(captures.get("name", ""), schemas).get("properties", ())
                body, parser = json.dumps(syntax.arguments(body, names)), as_json
            else:
                body, parser = (syntax.to_json(body), as_json) if syntax.quotes else (body, field)
            found = process_field(body, parser, captures | closing.groupdict())
            calls = [_as_call(c["function"]) for c in (found if type(found) is list else [found])]
        except KeyError as error:
            raise ValueError(f"it lacks {error}") from None
        if field.content == "json":
            return calls
        return [(name, coerce_types(given, _parameters(name, schemas))) for name, given in calls]

    def _field(self) -> Any:
        return load_response_template(self.template).fields["tool_calls"]


def _syntax(field: Any) -> Syntax:
    """Convert a response template's `tool_calls` field to a `Syntax`."""
    opening, closing, options = field.open_re, field.close_re or _END, field.content_args
    if tags := _TAG_PATTERN.fullmatch(options.get("tag_pattern", "")):
        key = re.compile(tags["key"], re.DOTALL)
        return TagSyntax(opening, closing, key, tags["end"], on_own_lines=bool(tags["layout"]))
    quotes = options.get("string_delims", ())
    return JsonSyntax(opening, closing, (quotes[0][0], quotes[0][1]) if len(quotes) == 1 else None)


def _extract_calls(
    text: str,
    start: int,
    unclosed: int | None,
    calls: Mapping[int, Span],
    opening: re.Pattern[str],
    closing: re.Pattern[str],
) -> tuple[str, list[str]]:
    """Cut the calls after `start`, complete or malformed, out of a text, and return both.

    `calls` are the complete ones. A thought that begins at `unclosed` leaves none, unless its
    opener is inside a malformed call.
    """
    own, attempts = [text[:start]], []
    while (begun := opening.search(text, start)) and begun.end() > start:
        if call := calls.get(begun.start()):
            end = call.end
        elif closed := closing.search(text, begun.end()):
            inner = opening.search(text, begun.end(), closed.start())
            end = len(text) if inner else closed.end()  # What it quotes must not be run.
        else:
            end = len(text)
        if unclosed is not None and begun.start() <= unclosed < end:
            end, unclosed = len(text), None
        own.append(text[start : begun.start()])
        attempts.append(text[begun.start() : end])
        start = end
    return ("".join(own) + text[start:], attempts) if unclosed is None else (text, [])


def _response_template(opening: str, closing: str, content: str, **options: Any) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": opening, "close": closing, "content": content, "transform": call}
    calls = field | {"content_args": options, "repeats": True}
    return {"start_anchor": closing, "fields": {"tool_calls": calls}}


# For tokenizers that were published without one.
RESPONSE_TEMPLATES = {
    # The recipient comes before the channel in its template, and often after it in a reply.
    "gpt-oss": _response_template(
        r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?"
        r"to=functions\.(?P<name>[\w.-]++).{0,80}?<\|message\|>",
        "<|call|>",
        "json",
    ),
    "Gemma 4": _response_template(
        r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "<tool_call|>",
        "json",
        unquoted_keys=True,
        string_delims=[['<|"|>'] * 2],
    ),
    "GLM": _response_template(
        GLM.opening.pattern,
        GLM.closing.pattern,
        "xml-inline",
        tag_pattern=f"{GLM.key.pattern}(?P<value>.*?){GLM.value_end}",
    ),
}


def _as_call(call: Any) -> Call:
    arguments = isinstance(call, dict) and call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        raise ValueError('write it as {"name": ..., "arguments": {...}}')
    return call["name"], arguments


def _parameters(name: str, schemas: Schemas) -> dict[str, Any]:
    return schemas.get(name, {}).get("parameters", {})
