"""Converts unquoted tool arguments to the types in the tool's JSON Schema: `7` or "7"."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

Kinds = frozenset[str]  # JSON's types, with integers among the numbers

_KIND_OF: dict[type, str] = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    type(None): "null",
    int: "number",
    float: "number",
}
_ANY = frozenset(_KIND_OF.values())
_STRING = frozenset({"string"})
# Schemas that people write often have Python's names.
_NAMES = {kind.__name__: name for kind, name in _KIND_OF.items()} | {name: name for name in _ANY}
_NAMES |= {"integer": "number", "tuple": "array"}
# Without a `type`, these say what is expected, though a string would pass them.
_HINTS = {
    "object": {"properties", "additionalProperties", "patternProperties", "required"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
# With a registry of its own, jsonschema fetches nothing.
_LOCAL_ONLY: Registry[Any] = Registry()


def coerce_types(arguments: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Convert each argument's text to the type that its schema allows.

    Text that could be a string or another value becomes the value, unless only the string is valid.
    Raises ValueError if it can't be parsed and the schema allows no string.
    """
    schema, values, either = _SchemaKinds(parameters), dict(arguments), {}
    for key, text in arguments.items():
        if not isinstance(text, str) or (kinds := schema.kinds(parameters, key)) in (None, _STRING):
            continue
        assert kinds is not None
        try:
            value = _literal(text, exactly="string" in kinds)
        except ValueError:
            if "string" in kinds:
                continue
            raise ValueError(f"{text[:80]!r} is no {' or '.join(sorted(kinds))}") from None
        if "string" not in kinds:
            values[key] = value
        elif _KIND_OF[type(value)] in kinds - _STRING:
            values[key], either[key] = value, text
    if either and (invalid := _invalid_arguments(values, parameters)):
        as_text = _invalid_arguments(values | either, parameters)
        fixed = invalid - as_text
        values |= {k: v for k, v in either.items() if k not in as_text and fixed & {k, None}}
    return _without_padding(values, parameters)


def _without_padding(values: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Strip the strings that are valid only without the space around them, such as an enum's."""
    stripped = {k: v.strip() for k, v in values.items() if isinstance(v, str) and v != v.strip()}
    if not stripped or not (invalid := _invalid_arguments(values, parameters)):
        return values
    fixed = invalid - _invalid_arguments(values | stripped, parameters)
    return values | {key: text for key, text in stripped.items() if key in fixed}


def _literal(text: str, exactly: bool) -> Any:
    """Parse JSON or a Python literal, which many templates write: True, None, {'a': 1}."""
    try:
        try:
            value = json.loads(text, parse_constant=str)
        except ValueError:
            value = ast.literal_eval(text.strip())
            if exactly and "".join(repr(value).split()) != "".join(text.split()):
                raise  # such as `1,2` or `0x10`
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None


def _named(names: Any) -> Kinds:
    listed = names if isinstance(names, list) else [names]
    kinds = [_NAMES.get(str(name).lower() if name else "null") for name in listed]
    return _ANY if None in kinds else frozenset(filter(None, kinds))


class _SchemaKinds:
    """Finds the JSON types that each part of one tool's schema allows."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._resolver = _LOCAL_ONLY.resolver_with_root(DRAFT202012.create_resource(root))
        self._known: dict[tuple[int, str | None], Kinds | None] = {}

    def kinds(self, schema: Any, key: str | None = None) -> Kinds | None:
        """Return the types that `schema` or its property `key` allows, or None if unspecified."""
        if not isinstance(schema, dict):
            return None
        if (place := (id(schema), key)) not in self._known:
            self._known[place] = frozenset()  # A reference back to here adds no kind.
            limits = [kinds for kinds in self._limits(schema, key) if kinds is not None]
            kinds = (_ANY.intersection(*limits) or frozenset().union(*limits)) if limits else None
            if key is None and schema.get("nullable"):
                kinds = (kinds or _STRING) | {"null"}
            self._known[place] = kinds
        return self._known[place]

    def _limits(self, schema: dict[str, Any], key: str | None) -> Iterator[Kinds | None]:
        """Yield the types that each keyword allows. A value has to pass them all."""
        yield from self._own(schema) if key is None else self._of_property(schema, key)
        yield from (self.kinds(part, key) for part in schema.get("allOf", ()))
        if isinstance(reference := schema.get("$ref"), str):
            try:
                yield self.kinds(self._resolver.lookup(reference).contents, key)
            except Unresolvable:
                yield _ANY if key is None else None
        branches = [schema[name] for name in ("then", "else") if name in schema]
        for choices in (schema.get("anyOf", ()), schema.get("oneOf", ()), branches):
            each = [self.kinds(choice, key) for choice in choices]
            if any(each):
                yield frozenset().union(*(_STRING if kinds is None else kinds for kinds in each))

    def _own(self, schema: dict[str, Any]) -> Iterator[Kinds]:
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if listed:
            yield frozenset(_KIND_OF.get(type(value), "string") for value in listed)
        if "type" in schema:
            yield _named(schema["type"])
        elif hinted := {kind for kind, keywords in _HINTS.items() if keywords & schema.keys()}:
            yield _STRING | hinted
        elif schema.get("not") == {"type": "string"}:
            yield _ANY - _STRING

    def _of_property(self, schema: dict[str, Any], key: str) -> Iterator[Kinds | None]:
        patterns = schema.get("patternProperties", {})
        parts = [part for pattern, part in patterns.items() if re.search(pattern, key)]
        if key in schema.get("properties", {}):
            parts.append(schema["properties"][key])
        return map(self.kinds, parts or [schema.get("additionalProperties")])


def _check_type(validator: Any, names: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Validate the `type` keyword, accepting Python's type names and OpenAPI's `nullable`."""
    kinds = _named(names) | ({"null"} if schema.get("nullable") else set())
    fraction = isinstance(value, float) and not value.is_integer()
    only_whole = kinds != _ANY and not re.search("number|float", str(names))
    if _KIND_OF[type(value)] not in kinds or (fraction and only_whole):
        yield ValidationError(f"{value!r:.80} is no {names}")


_Validator = validators.extend(Draft202012Validator, {"type": _check_type})


def _invalid_arguments(values: dict[str, Any], parameters: dict[str, Any]) -> set[str | None]:
    """Return the names of the invalid arguments, with None for the call as a whole."""
    try:
        errors = _Validator(parameters, registry=_LOCAL_ONLY).iter_errors(values)
        return {
            str(error.path[0]) if error.path else None
            for error in errors
            if not (error.instance is None and error.schema.get("nullable"))
        }
    except (Unresolvable, RecursionError, AttributeError, TypeError, re.error):
        return set()  # A schema that is remote, circular or no JSON Schema rules nothing out.
