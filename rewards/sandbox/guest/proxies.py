"""The tests' view of a program that runs in another process."""

import builtins
from collections.abc import Callable
from typing import Any

from rewards.sandbox.guest.program import OPERATORS
from rewards.sandbox.guest.values import Pipe, decode, encode


class ProgramEnded(BaseException):
    """The program's process has gone. It is no Exception, which a test might expect."""


class Connection:
    """Asks the program for things. Only plain data comes back, and numbers for its objects."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._functions: list[Callable[..., Any]] = []  # of the tests', which the program may call
        self._errors: dict[str, type] = {}
        self.ended = False
        self.last_result: list[Any] = []  # of a call, if there has been one

    def ask(self, operation: str, *arguments: Any) -> Any:
        kind, value = self._exchange(operation, arguments)
        while kind == "call":
            number, given, keywords = value
            kind, value = self._exchange("return", self._functions[number](*given, **keywords))
        if kind == "raise":
            raise value
        return value

    def _exchange(self, operation: str, value: Any) -> tuple[str, Any]:
        data = encode(value, self._encoded)
        try:
            self._pipe.send(operation, data)
            kind, data = self._pipe.receive()
            if kind == "raise":
                return kind, self._error(data[0])(str(data[1]).partition(": ")[2])
            return kind, decode(data, self._decoded)
        except Exception:
            self.ended = True
            raise ProgramEnded from None

    def _error(self, names: list[str]) -> Any:
        """Return the built-in exception of the first name, or a stand-in for the program's."""
        known = getattr(builtins, names[0], None)
        if isinstance(known, type) and issubclass(known, Exception):
            return known
        if names[0] not in self._errors:
            self._errors[names[0]] = type(names[0], (self._error(names[1:]),), {})
        return self._errors[names[0]]

    def _encoded(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, Proxy):
            return "object", value._number
        if getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return "builtin", name
        if callable(value):
            self._functions.append(value)
            return "function", len(self._functions) - 1
        if hasattr(value, "__dict__"):
            return "instance", (type(value).__name__, encode(vars(value), self._encoded))
        return "list", [encode(item, self._encoded) for item in value]

    def _decoded(self, tag: str, contents: Any) -> Any:
        return self._error(contents) if tag == "error" else Proxy(self, int(contents))


class Proxy:
    """One of the program's objects. It has no say in a comparison with the tests' own values."""

    _connection: Connection
    _number: int

    def __init__(self, connection: Connection, number: int) -> None:
        vars(self).update(_connection=connection, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, changed = self._connection.ask("call", self, arguments, keywords)
        self._connection.last_result = [result]
        for own, new in zip(arguments, changed, strict=False):
            if type(own) in (list, dict, set) and type(new) is type(own) and new != own:
                own.clear()
                (own.extend if type(own) is list else own.update)(new)
        return result

    def __getattr__(self, name: str) -> Any:
        # Through NumPy's protocols, for one, the program could take part in a comparison.
        if name.startswith("__") and name not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(name)
        return self._connection.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Proxy) and self._connection.ask("equal", self, other) is True

    def __hash__(self) -> int:
        return 0

    def __instancecheck__(self, instance: Any) -> bool:
        return bool(self._connection.ask("isinstance", instance, self))


def _forward(*operation: str, between_proxies: bool = False) -> Callable[..., Any]:
    def method(proxy: Proxy, *arguments: Any) -> Any:
        if between_proxies and not isinstance(arguments[0], Proxy):
            return NotImplemented
        return proxy._connection.ask(*operation, proxy, *arguments)

    return method


for _name in ("setattr", "iter", "next", "len", "bool", "str", "repr", "int", "float"):
    setattr(Proxy, f"__{_name}__", _forward(_name))
for _name in ("getitem", "setitem", "neg"):
    setattr(Proxy, f"__{_name}__", _forward("operator", _name))
for _name in OPERATORS:
    setattr(Proxy, f"__{_name}__", _forward("operator", _name, between_proxies=True))
