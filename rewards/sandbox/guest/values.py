"""Turns values into plain data and back, to pass them between a program and its tests."""

import marshal
import os
from collections.abc import Callable
from typing import Any

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytearray)}
# These are copied too, as the arguments that make them again.
RECIPES: dict[str, Callable[[Any], Any]] = {
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "builtins.slice": lambda value: (value.start, value.stop, value.step),
    "collections.deque": lambda value: (list(value), value.maxlen),
    "collections.Counter": lambda value: (dict(value),),
    "collections.OrderedDict": lambda value: (dict(value),),
    "datetime.date": lambda value: value.timetuple()[:3],
    "datetime.datetime": lambda value: (*value.timetuple()[:6], value.microsecond),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": lambda value: (value.numerator, value.denominator),
    "numpy.ndarray": lambda value: (value.tolist(),),
}
# A subclass's own methods are passed over.
_SUBCLASSED: dict[type, Any] = {int: int.__int__, float: float.__float__, str: str.__str__}


def encode(value: Any, other: Callable[[Any], tuple[str, Any]]) -> Any:
    """Return a scalar, or a tag and its contents. `other` gives those of any other object."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if (name := f"{kind.__module__}.{kind.__name__}") in RECIPES:
        return name, [encode(item, other) for item in RECIPES[name](value)]
    if isinstance(value, dict):
        return "dict", [encode(item, other) for pair in dict.items(value) for item in pair]
    for tag, container in CONTAINERS.items():
        if isinstance(value, container):
            return tag, [encode(item, other) for item in value]
    for scalar, convert in _SUBCLASSED.items():
        if isinstance(value, scalar):
            return convert(value)
    if kind.__module__ == "numpy" and hasattr(value, "item"):
        return encode(value.item(), other)
    return other(value)


def decode(data: Any, other: Callable[[str, Any], Any]) -> Any:
    """Make a value of the real types, whatever the sender had."""
    if type(data) in SCALARS:
        return data
    tag, contents = data
    if tag != "dict" and tag not in CONTAINERS and tag not in RECIPES:
        return other(tag, contents)
    items = [decode(item, other) for item in contents]
    if tag == "dict":
        return {items[index]: items[index + 1] for index in range(0, len(items), 2)}
    if tag in CONTAINERS:
        return CONTAINERS[tag](items)
    module, name = tag.replace("ndarray", "array").split(".")
    return getattr(__import__(module), name)(*items)


class Pipe:
    """Carries plain data between two processes."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")

    def send(self, *message: Any) -> None:
        data = marshal.dumps(message)
        self._outgoing.write(len(data).to_bytes(8, "big") + data)
        self._outgoing.flush()

    def receive(self) -> Any:
        """Raises EOFError once the other process has gone."""
        return marshal.loads(self._incoming.read(int.from_bytes(self._incoming.read(8), "big")))

    def close(self) -> None:
        self._incoming.close()
        self._outgoing.close()
