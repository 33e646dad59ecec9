"""Finds where tool calls begin and end, so that a marker inside an argument is only text."""

import json
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_NAME = r"(?P<name>[^<>\n]+)"
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[\w.+-]+|\s+|[{}\[\],:]', re.DOTALL)
_SPACE = re.compile(r"\s*")
_TAG_OR_END = re.compile(r"\s*+(?:<|\Z)")
_END_TAG = re.compile(r"</[\w:]+>\s*")
_CONSTANTS = {"None": "null", "True": "true", "False": "false"}


class Span(NamedTuple):
    """The offsets at which a call's closing marker begins and ends."""

    body_end: int
    end: int


@dataclass(frozen=True)
class JsonSyntax:
    """A tool-call format whose body is JSON, possibly with `quotes` around unescaped strings."""

    opening: re.Pattern[str]
    closing: re.Pattern[str]
    quotes: tuple[str, str] | None = None

    def calls(self, text: str) -> dict[int, Span]:
        """Find each complete call, by its start offset. Nested calls are included."""
        found, string_ends = {}, self._string_ends(text)
        reached: dict[int, re.Match[str] | None] = {}  # so that no token is read twice
        for opening in self.opening.finditer(text):
            if not text.startswith(("{", "["), _after_space(text, opening.end())):
                continue
            path, closing = [], None
            for start, _ in self._tokens(text, opening.end(), string_ends):
                if start in reached:
                    closing = reached[start]
                    break
                path.append(start)
                if closing := self.closing.match(text, start):
                    break
            reached |= dict.fromkeys(path, closing)
            if closing:
                found[opening.start()] = Span(*closing.span())
        return found

    def to_json(self, body: str) -> str:
        """Convert a body that has `quotes` to JSON. It may have bare keys and Python constants."""
        assert self.quotes
        parts = []
        for start, end in self._tokens(body, 0, self._string_ends(body)):
            token = body[start:end]
            if token.startswith(self.quotes[0]):
                token = json.dumps(token[len(self.quotes[0]) : -len(self.quotes[1])])
            elif body.startswith(":", end) and token[:1].strip('" \n\t\r'):
                token = json.dumps(token)
            parts.append(_CONSTANTS.get(token, token))
        return "".join(parts) + body[end:]

    def _string_ends(self, text: str) -> list[int]:
        """List the ends of closing quotes. One that no punctuation follows is only text."""
        if not self.quotes:
            return []
        ends = re.finditer(rf"{re.escape(self.quotes[1])}(?=\s*[,:}}\]])", text)
        return [match.end() for match in ends]

    def _tokens(self, text: str, start: int, string_ends: list[int]) -> Iterator[tuple[int, int]]:
        """Yield each JSON token's start and end, and an empty token where the JSON stops."""
        while True:
            if self.quotes and text.startswith(self.quotes[0], start):
                index = bisect_left(string_ends, start + len("".join(self.quotes)))
                end = string_ends[index] if index < len(string_ends) else start
            else:
                end = token.end() if (token := _JSON_TOKEN.match(text, start)) else start
            yield start, end
            if end == start:
                return
            start = end


@dataclass(frozen=True)
class TagSyntax:
    """A tool-call format whose values stand unescaped between tags.

    A value may hold a tag, so a tag counts only if the call's structure goes on after it.
    """

    opening: re.Pattern[str]
    closing: re.Pattern[str]
    key: re.Pattern[str]  # all that comes before a value, with a group `key`
    value_end: str
    on_own_lines: bool  # A line break at either end of a value is layout.

    def calls(self, text: str) -> dict[int, Span]:
        """Find each complete call, by its start offset. Nested calls are included."""
        found, openings = {}, []
        for opening in self.opening.finditer(text):
            if self.key.match(text, _after_space(text, opening.end())):
                openings.append(opening)
            elif closing := self._closing_at(text, opening.end()):
                found[opening.start()] = Span(*closing.span())
        if not openings:
            return found
        value_ends = re.finditer(re.escape(self.value_end), text)
        closings = [one for tag in value_ends if (one := self._closing_at(text, tag.end()))]
        starts = [opening.start() for opening in openings] + [len(text) + 1]
        stops = [closing.start() for closing in closings]
        paired = _paired(starts, stops)
        after_a_call = {_after_space(text, one.end()) for one in self.closing.finditer(text)}
        for index, opening in enumerate(openings):
            if (first := paired.get(index, bisect_left(stops, opening.end()))) == len(stops):
                continue
            # A closing that another follows, with no opening between them, is inside a value.
            closing = closings[bisect_left(stops, starts[bisect_left(starts, stops[first])]) - 1]
            # An opening without a closing of its own holds the next one in a value, unless the
            # model left the call unfinished or was cut off.
            if index in paired or (
                starts[index + 1] not in after_a_call and _TAG_OR_END.match(text, closing.end())
            ):
                found[opening.start()] = Span(*closing.span())
        return found

    def arguments(self, body: str, known: Collection[str]) -> dict[str, str]:
        """Split a body into each argument's text. `known` are the names in the tool's schema."""
        first, last = self.key.match(body, _after_space(body, 0)), body.rfind(self.value_end)
        if not first and _END_TAG.sub("", body, count=1).strip() == "":
            return {}
        after = body[last + len(self.value_end) :]
        if not first or last < first.end() or _END_TAG.sub("", after, count=1).strip():
            raise ValueError(f"each argument needs its name's tag, and {self.value_end} after it")
        multiline = self.on_own_lines and body.startswith("\n", first.end())
        # By name: where the value before it ends, where its own begins, and whether it is laid out
        # as the first is. Of several tags with one name, the first that is counts.
        tags = {first["key"]: (0, first.end(), True)}
        for at, key in self._next_keys(body[:last]):
            same_layout = not multiline or body[at - 1] == body[key.end()] == "\n"
            if (name := key["key"]) in tags:
                is_tag = same_layout and not tags[name][2]
            else:
                is_tag = same_layout or name in known or not known
            if is_tag:
                tags[name] = at, key.end(), same_layout
        names = sorted(tags, key=tags.__getitem__)
        ends = [tags[name][0] for name in names[1:]] + [last]
        values = {name: body[tags[name][1] : end] for name, end in zip(names, ends, strict=True)}
        if self.on_own_lines:
            return {name: v.removeprefix("\n").removesuffix("\n") for name, v in values.items()}
        return values

    def _next_keys(self, body: str) -> Iterator[tuple[int, re.Match[str]]]:
        """Yield each value's end with the key after it, skipping calls that a value quotes."""
        quoted, quoted_until = sorted(self.calls(body).items(), reverse=True), 0
        for tag in re.finditer(re.escape(self.value_end), body):
            while quoted and quoted[-1][0] < tag.start():
                quoted_until = max(quoted_until, quoted.pop()[1].end)
            key = self.key.match(body, _after_space(body, tag.end()))
            if key and tag.start() >= quoted_until:
                yield tag.start(), key

    def _closing_at(self, text: str, start: int) -> re.Match[str] | None:
        """Match the call's closing at `start`, or after an inner end tag such as `</function>`."""
        start = _after_space(text, start)
        if (closing := self.closing.match(text, start)) or text.startswith(self.value_end, start):
            return closing
        return self.closing.match(text, tag.end()) if (tag := _END_TAG.match(text, start)) else None


Syntax = JsonSyntax | TagSyntax


def _after_space(text: str, start: int) -> int:
    return space.end() if (space := _SPACE.match(text, start)) else start


def _paired(starts: list[int], stops: list[int]) -> dict[int, int]:
    """Match openings and closings like brackets, and map the index of one to the other's."""
    pairs, waiting, seen = {}, list[int](), 0
    for index, stop in enumerate(stops):
        waiting += range(seen, seen := bisect_left(starts, stop))
        if waiting:
            pairs[waiting.pop()] = index
    return pairs


def _json(opening: str, closing: str, quotes: tuple[str, str] | None = None) -> JsonSyntax:
    return JsonSyntax(re.compile(opening), re.compile(closing), quotes)


TAGGED_JSON = _json("<tool_call>", r"</tool_call>|\Z")
XML = TagSyntax(
    re.compile(rf"<tool_call>\s*<function={_NAME}>"),
    re.compile(r"</function>\s*(?:</tool_call>|\Z)"),
    re.compile(r"<parameter=(?P<key>[^<>\n]+)>"),
    "</parameter>",
    on_own_lines=True,
)
GLM = TagSyntax(
    re.compile(r"<tool_call>(?P<name>[\w.-]+)"),
    re.compile("</tool_call>"),
    re.compile(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>"),
    "</arg_value>",
    on_own_lines=False,
)
COMMON_SYNTAXES: tuple[Syntax, ...] = (
    *(TAGGED_JSON, XML, GLM),
    _json(r'(?=\{\s*"name"\s*:)', r"\Z"),  # Llama
    _json(r"to=functions\.[\w.-]+[^{]{0,80}?<\|message\|>", r"<\|call\|>|\Z"),  # gpt-oss
    _json(r"<\|tool_call>call:[\w.-]+", r"<tool_call\|>|\Z", ('<|"|>', '<|"|>')),  # Gemma 4
    _json(r"\[TOOL_CALLS\][\w.-]+\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z"),  # Mistral
)


def find_calls(text: str, syntaxes: Collection[Syntax] = COMMON_SYNTAXES) -> dict[int, Span]:
    """Find each complete call in any of the syntaxes, by its start offset."""
    return {start: span for syntax in syntaxes for start, span in syntax.calls(text).items()}
