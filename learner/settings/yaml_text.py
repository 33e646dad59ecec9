"""Reads and writes YAML 1.2, where 2e-5 is a number, `no` is a word and a repeated key is an error.

No one library does it. PyYAML knows only 1.1. ruamel.yaml's Python parser takes half a minute for a
megabyte, and its C parser rejects `[file.py:name]`. Neither limits what aliases expand to. So
PyYAML's libyaml parses, `_Composer` enforces the limits, and ruamel makes the values.
"""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml as libyaml
from ruamel.yaml import YAML, YAMLError, nodes

MAX_VALUES = 100_000
MAX_CHARACTERS = 16 << 20
MAX_DEPTH = 100


class _Sized(NamedTuple):
    node: Any
    values: int  # with aliases written out
    characters: int


class _Composer:
    """Builds ruamel's nodes from libyaml's events, counting each alias as what it expands to."""

    def __init__(self, events: Iterator[Any], resolver: Any) -> None:
        self._events, self._resolver = events, resolver
        self._anchors: dict[str, _Sized] = {}
        self._values = self._characters = 0

    def _count(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise ValueError(
                f"a config may hold {MAX_VALUES:,} values and {MAX_CHARACTERS >> 20} MiB at most, "
                "with its aliases written out"
            )

    def node(self, event: Any, depth: int = 0, is_key: bool = False) -> Any:
        line = event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise ValueError(f"line {line} is nested too deeply")
        if isinstance(event, libyaml.AliasEvent):
            if (known := self._anchors.get(str(event.anchor))) is None:
                raise ValueError(f"line {line}: undefined alias")
            self._count(known.values, known.characters)
            return known.node
        values, characters = self._values, self._characters
        content: Any
        if isinstance(event, libyaml.ScalarEvent):
            self._count(not is_key, len(event.value) + 1)
            kind, content = nodes.ScalarNode, event.value
        else:
            self._count(1, 0)
            if event.anchor:  # A collection that contains itself expands without end.
                self._anchors[event.anchor] = _Sized(None, MAX_VALUES, 0)
            kind, content = self._collection(event, depth + 1)
        tag = event.tag
        if tag in (None, "!"):
            tag = self._resolver.resolve(kind, content, event.implicit)
        node = kind(tag, content, event.start_mark, event.end_mark)
        if event.anchor:
            sizes = self._values - values, self._characters - characters
            self._anchors[event.anchor] = _Sized(node, *sizes)
        return node

    def _collection(self, start: Any, depth: int) -> tuple[Any, list[Any]]:
        items, pairs = [], isinstance(start, libyaml.MappingStartEvent)
        while not isinstance(event := next(self._events), libyaml.CollectionEndEvent):
            first = self.node(event, depth, is_key=pairs)
            items.append((first, self.node(next(self._events), depth)) if pairs else first)
        return nodes.MappingNode if pairs else nodes.SequenceNode, items


def load(text: str) -> Any:
    """Parses one document. Raises ValueError for any mistake."""
    yaml, events = YAML(typ="safe", pure=True), libyaml.parse(text, libyaml.CSafeLoader)
    composer = _Composer(events, yaml.resolver)
    try:
        roots = [composer.node(event) for event in events if isinstance(event, libyaml.NodeEvent)]
        if len(roots) > 1:
            raise ValueError(f"line {roots[1].start_mark.line + 1} starts a second document")
        return yaml.constructor.construct_document(roots[0]) if roots else None
    except (libyaml.MarkedYAMLError, YAMLError) as error:
        raise ValueError(_message(error)) from None
    except (libyaml.YAMLError, TypeError, KeyError) as error:  # a control character, an odd tag
        raise ValueError(str(error)) from None


def _message(error: Any) -> str:
    """An error's message, without the values that ruamel quotes, which may be secrets."""
    parts = (error.context, error.context_mark), (error.problem, error.problem_mark)
    return ": ".join(
        text.partition(" with value ")[0] + (f" (line {mark.line + 1})" if mark else "")
        for text, mark in parts
        if text
    )


def dump(values: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(values, text)
    return text.getvalue()
