"""The process that runs a model's program. It is told the inputs, and never a test or an answer."""

import os
import sys
from typing import Any

from rewards.sandbox.guest.channel import contents, described, program_globals, scratch_file
from rewards.sandbox.guest.values import Pipe, decode, encode

OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge")
STDIN = "/tmp/stdin"  # at which /dev/stdin points under bubblewrap, which has no /proc


class Program:
    """Does what the tests ask. An object that isn't plain data stays here, and gets a number."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._objects: list[Any] = []
        self._globals = program_globals("solution")
        self._operations: dict[str, Any] = {
            **{one.__name__: one for one in (getattr, setattr, iter, next, len, bool, str, repr)},
            **{one.__name__: one for one in (int, float, isinstance)},
            **{name: getattr(self, name) for name in ("load", "find", "call", "equal", "run")},
            "operator": lambda name, *operands: getattr(__import__("operator"), name)(*operands),
        }

    def serve(self) -> Any:
        """Answer requests, until the tests return the result of a function of their own."""
        while True:
            name, data = self._pipe.receive()
            if name == "return":
                return decode(data, self._decoded)
            try:
                result = self._operations[name](*decode(data, self._decoded))
                self._pipe.send("return", encode(result, self._encoded))
            except Exception as error:
                self._pipe.send("raise", (_names(type(error)), described(error)))

    def load(self, source: str) -> None:
        exec(compile(source, "program.py", "exec", dont_inherit=True), self._globals)

    def find(self, name: str) -> list[Any]:
        """List the program's object of this name. LeetCode's form has it in a class."""
        solution = self._globals.get("Solution")
        if isinstance(solution, type) and hasattr(solution, name):
            return [getattr(solution(), name)]
        return [self._globals[name]] if name in self._globals else []

    def call(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Return a call's result, and its arguments, which it may have changed in place."""
        result = function(*arguments, **keywords)
        return result, [one if type(one) in (list, dict, set) else None for one in arguments]

    def equal(self, first: Any, second: Any) -> bool:
        """Compare two of the program's objects. One that equals everything equals nothing."""
        try:
            if first == object() or second == object():
                return False
        except AttributeError:  # It expects its own kind.
            pass
        return bool(first == second)

    def run(self, source: str, text: str) -> tuple[str, str]:
        """Run a script on an input, in a new process. Return its output, and what went wrong."""
        named = os.path.realpath("/dev/stdin") == STDIN
        streams = scratch_file(STDIN if named else ""), scratch_file(), scratch_file()
        with open(streams[0], "wb", closefd=False) as file:
            file.write(text.encode(errors="replace"))
        os.lseek(streams[0], 0, os.SEEK_SET)
        if not (child := os.fork()):
            try:
                self._pipe.close()
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                os._exit(_run_script(source))
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output, errors = map(contents, streams[1:])
        for stream in streams:
            os.close(stream)
        return output, f"exit status {status}. {errors[-400:]}".strip() if status else ""

    def _encoded(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, type) and issubclass(value, Exception):
            return "error", _names(value)
        self._objects.append(value)
        return "object", len(self._objects) - 1

    def _decoded(self, tag: str, data: Any) -> Any:
        if tag == "object":
            return self._objects[data]
        if tag == "builtin":
            return getattr(sys.modules["builtins"], data)
        if tag == "function":
            return lambda *arguments, **keywords: self._call_back(data, arguments, keywords)
        name, fields = data
        instance: Any = object.__new__(self._globals.get(name) or type(name, (), {}))
        for key, value in decode(fields, self._decoded).items():
            setattr(instance, key, value)
        return instance

    def _call_back(self, *call: Any) -> Any:
        self._pipe.send("call", encode(call, self._encoded))
        return self.serve()


def _names(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__]


def _run_script(source: str) -> int:
    """Run a script as Python would, threads and exit handlers included. Return its exit status."""
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]
    sys.stdout = sys.__stdout__ = out = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]
    status = 0
    try:
        exec(compile(source, "program.py", "exec", dont_inherit=True), program_globals("__main__"))
    except SystemExit as error:
        status = int(error.code not in (None, 0))
    except BaseException as error:
        os.write(2, described(error).encode(errors="replace"))
        return 1
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    __import__("atexit")._run_exitfuncs()
    for stream in (sys.stdout, out):
        if not getattr(stream, "closed", False):
            stream.flush()
    return status
