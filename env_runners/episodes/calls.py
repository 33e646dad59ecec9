"""Reads tool calls out of a reply, in the forms that models write them."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jiter
from pydantic import BaseModel, Field, ValidationError
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from rewards.errors import InputError
from rewards.thoughts import split_thought

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Any]  # of the tools, by name

# A call that the token limit cut short has no closing tag, and must count as malformed.
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_XML = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>)?(?=\{\s*"name"\s*:)')
_CONSTANTS = {"None": "null", "True": "true", "False": "false"}


def as_tool_call(call: Call) -> dict[str, Any]:
    return {"type": "function", "function": {"name": call[0], "arguments": call[1]}}


class _Parameters(BaseModel, extra="allow"):
    properties: dict[str, dict[str, Any]] = {}


class _Schema(BaseModel, strict=True):
    name: str = Field(pattern=r"^[\w.-]+$")
    description: str | None = None
    parameters: _Parameters | None = None


def tool_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """From OpenAI's form or its inner part, with all that templates count on."""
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
    """As the keywords of a chat template."""
    tools = [{"type": "function", "function": schema} for schema in schemas.values()]
    return {"tools": tools} if tools else {}


class CallReader:
    """Takes JSON, in tags or bare, and the XML of Qwen's newer models."""

    def split(self, reply: str) -> tuple[str, list[str]]:
        """A reply's own text, and that of each call. One inside its reasoning is only a thought."""
        thought, rest = split_thought(reply)
        if bare := _BARE.match(rest):
            return thought, [rest[bare.end() :]]
        return thought + _TAGGED.sub("", rest), _TAGGED.findall(rest)

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        """Raises ValueError unless the calls can be stored, sent and shown to a tokenizer."""
        try:
            calls = self._parse(text, schemas)
            # This parser refuses half a surrogate pair, and nesting over 200 deep.
            jiter.from_json(json.dumps(calls, allow_nan=False).encode())
        except (TypeError, RecursionError) as error:
            raise ValueError(error) from None
        return calls

    def _parse(self, text: str, schemas: Schemas) -> list[Call]:
        if xml := _XML.fullmatch(text):
            return [_typed(xml[1], dict(_XML_ARGUMENT.findall(xml[2])), schemas)]
        return [_checked(json.loads(text, parse_constant=str))]


@dataclass(frozen=True)
class DeclaredReader(CallReader):
    """Goes by a response template, in transformers' form."""

    template: dict[str, Any]
    closer: str  # the token that ends a reply with a call, which a reply's text lacks

    def split(self, reply: str) -> tuple[str, list[str]]:
        field = load_response_template(self.template).fields["tool_calls"]
        (own, rest), attempts = split_thought(reply), []
        rest += self.closer
        while (opening := field.open_re.search(rest)) and opening.end():
            closing = field.close_re and field.close_re.search(rest, opening.end())
            end = closing.end() if closing else len(rest)
            attempts.append(rest[opening.start() : end])
            own, rest = own + rest[: opening.start()], rest[end:]
        return own + rest.removesuffix(self.closer), attempts

    def _parse(self, text: str, schemas: Schemas) -> list[Call]:
        field = load_response_template(self.template).fields["tool_calls"]
        if field.close_re and not field.close_re.search(text):
            raise ValueError("it has no end")
        # A form of JSON with quotes of its own may also print constants as Python does.
        for start, end in field.content_args.get("string_delims", ()):
            words = rf"(?s){re.escape(start)}.*?{re.escape(end)}|\w+"
            text = re.sub(words, lambda word: _CONSTANTS.get(word[0], word[0]), text)
        fields = {"tool_calls": self.template["fields"]["tool_calls"]}
        try:
            found = parse_response(text, self.template | {"fields": fields}, prefix="")[
                "tool_calls"
            ]
            written = found if isinstance(found, list) else [found]
            calls = [
                _checked(c["function"]) for x in written for c in (x if type(x) is list else [x])
            ]
        except KeyError as error:
            raise ValueError(f"it lacks {error}") from None
        return calls if field.content == "json" else [_typed(*call, schemas) for call in calls]


def _declared(opening: str, closing: str, content: str, **options: Any) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": opening, "close": closing, "content": content, "transform": call}
    calls = field | {"content_args": options, "repeats": True}
    return {"start_anchor": closing, "fields": {"tool_calls": calls}}


# For tokenizers that were published without one.
RESPONSE_TEMPLATES = {
    # The recipient comes before the channel in its template, and often after it in a reply.
    "gpt-oss": _declared(
        r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?"
        r"to=functions\.(?P<name>\w+).{0,80}?<\|message\|>",
        "<|call|>",
        "json",
    ),
    "Gemma 4": _declared(
        r"<\|tool_call>call:(?P<name>\w+)",
        "<tool_call|>",
        "json",
        unquoted_keys=True,
        string_delims=[['<|"|>'] * 2],
    ),
    "GLM": _declared(
        r"<tool_call>(?P<name>\w+)",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
}


def _checked(call: Any) -> Call:
    arguments = (
        call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
    )
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        raise ValueError('write it as {"name": ..., "arguments": {...}}')
    return call["name"], arguments


def _typed(name: str, arguments: dict[str, Any], schemas: Schemas) -> Call:
    """Where strings have no quotes, only the tool's schema tells `7` from "7"."""
    known = schemas.get(name, {}).get("parameters", {}).get("properties", {})
    return name, {
        key: _value(raw, known.get(key, {})) if isinstance(raw, str) else raw
        for key, raw in arguments.items()
    }


def _value(text: str, schema: dict[str, Any]) -> Any:
    choices = (
        one.get("type", "any" if "$ref" in one else "string")
        for one in schema.get("anyOf", [schema])
    )
    kinds = {kind for one in choices for kind in (one if isinstance(one, list) else [one])}
    if (schema.get("nullable") or "null" in kinds) and text.strip() in ("null", "None"):
        return None
    if kinds <= {"string", "null"}:
        return text
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        try:  # Many templates print a value as Python does: True, None, {'a': 1}.
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            if kinds & {"string", "any"}:
                return text
            raise ValueError(f"{text[:80]!r} is no {' or '.join(sorted(kinds))}") from None
