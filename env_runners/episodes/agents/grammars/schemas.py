"""Rewrites a JSON schema so that all that xgrammar allows for it is valid, or refuses it.

xgrammar passes over the keywords that it can't enforce, and some that stand beside others.
"""

import re
from typing import Any

from jsonschema import Draft202012Validator, SchemaError

from rewards.base.errors import InputError

ALTERNATIVES = ("$ref", "anyOf", "oneOf", "allOf")
UNENFORCED = {
    *("not", "if", "multipleOf", "uniqueItems", "contains", "patternProperties", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "dependencies", "$dynamicRef"),
    *("unevaluatedProperties", "unevaluatedItems"),
}
TYPES = {  # with the keywords that xgrammar enforces for each
    "object": ("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
ENFORCED = {keyword for keywords in TYPES.values() for keyword in keywords}
OF_SCALARS = {"type", *TYPES["string"], *TYPES["number"]}
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")


def enforceable(schema: Any, strict: bool) -> Any:
    """Return the schema for xgrammar. Unless `strict`, what it can't enforce is left out."""
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        where = "/".join(map(str, error.path))
        raise InputError(
            f"it isn't a JSON schema{where and f', at {where}'}: {error.message}."
        ) from None
    return _rewritten(schema, strict, "#")


def _rewritten(schema: Any, strict: bool, place: str) -> Any:
    if not isinstance(schema, dict):
        return schema
    for key in _unenforced(schema):
        if strict:
            raise InputError(f"{key}, at {place}, can't be enforced while sampling. Leave it out.")
        schema = {name: value for name, value in schema.items() if name != key}
    own = dict(schema)
    if "enum" in own or "const" in own:
        rest = Draft202012Validator({key: own[key] for key in own.keys() & OF_SCALARS})
        values = [own.pop("const")] if "const" in own else own["enum"]
        return {"enum": [value for value in values if rest.is_valid(value)]}
    if missing := [
        name for name in own.get("required", ()) if name not in own.get("properties", ())
    ]:
        extra = own.get("additionalProperties", True)
        own["properties"] = own.get("properties", {}) | dict.fromkeys(missing, extra)
    if own.keys() & {"minLength", "maxLength"}:  # Its own would allow raw control characters.
        own["pattern"] = f"^.{{{own.pop('minLength', 0)},{own.pop('maxLength', '')}}}$"
    if "pattern" in own:  # It would enforce a format in place of the pattern.
        own.pop("format", None)
    if "type" not in own and (kinds := [kind for kind in TYPES if own.keys() & TYPES[kind]]):
        own["type"] = kinds[0]
    for key in own.keys() & {"items", "additionalProperties"}:
        own[key] = _rewritten(own[key], strict, f"{place}/{key}")
    for key in own.keys() & {"prefixItems", *ALTERNATIVES[1:]}:
        own[key] = [_rewritten(one, strict, f"{place}/{key}/{n}") for n, one in enumerate(own[key])]
    for key in own.keys() & {"properties", "$defs", "definitions"}:
        own[key] = {n: _rewritten(one, strict, f"{place}/{key}/{n}") for n, one in own[key].items()}
    return own


def _unenforced(schema: dict[str, Any]) -> list[str]:
    found = [key for key in schema if key in UNENFORCED and schema[key] is not False]
    if alternatives := [key for key in ALTERNATIVES if key in schema]:
        found += alternatives[1:] + [key for key in schema if key in ENFORCED]
    if len(schema.get("allOf", ())) > 1:
        found.append("allOf")
    if len(schema.get("oneOf", ())) > 1 and "discriminator" not in schema:  # They may overlap.
        found.append("oneOf")
    if "pattern" in schema:
        found += ["pattern"] if _NOT_REGULAR.search(schema["pattern"]) else []
        found += [key for key in ("minLength", "maxLength") if key in schema]
    if not str(schema.get("$ref", "#")).startswith("#"):
        found.append("$ref")
    return found
