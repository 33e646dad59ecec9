"""Detects from a function's bytecode whether it may tell message lists from strings."""

import dis
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

MESSAGE_FIELDS = ("role", "content", "tool_calls")


def tests_types(codes: Iterable[CodeType]) -> bool:
    """Whether the code tests a type in a way that a `Probe` string can't detect."""
    constants = list(_within(tuple(codes)))
    everything = [one for one in constants if isinstance(one, CodeType)]
    for code in everything:
        if "type" in code.co_names and {"list", "str"} & set(code.co_names):
            return True
        if dis.opmap["MATCH_SEQUENCE"] in code.co_code[::2]:
            return True
    names = {name for code in everything for name in code.co_names}
    reads_messages = any(isinstance(one, str) and one in MESSAGE_FIELDS for one in constants)
    return reads_messages and bool(names & {"isinstance", "hasattr", "is_conversational"})


def _within(constant: Any) -> Iterator[Any]:
    yield constant
    inner = constant.co_consts if isinstance(constant, CodeType) else constant
    for one in inner if isinstance(inner, tuple | frozenset) else ():
        yield from _within(one)
