"""The built-in tool `python`."""

from rewards.sandbox.selection import Sandbox
from rewards.sandbox.session import SandboxLimits, SandboxSession, Stopped

NAME = "python"
CELL_TIMEOUT_S = 10.0
SCHEMA = {
    "name": NAME,
    "description": "Runs Python code and returns what it prints. Variables last between calls.",
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The code to run."}},
        "required": ["code"],
    },
}


class CodeError(Exception):
    """The model's code failed. The message is the whole result that the model is shown."""


class PythonTool:
    """One episode's interpreter, which starts with its first call."""

    def __init__(self, sandbox: Sandbox, timeout_s: float) -> None:
        self._sandbox, self._limits = sandbox, SandboxLimits(timeout_s)
        self._session: SandboxSession | None = None

    def __call__(self, code: str) -> str:
        if not isinstance(code, str):
            raise TypeError("code must be a string")
        if self._session is None:
            self._session = self._sandbox.start("interpreter", self._limits, keeps_state=True)
        self._session.send(code)
        try:
            kind, printed = self._session.receive()
        except Stopped as stopped:
            self.close()
            raise CodeError(f"Error: {stopped}. All variables and files are gone.") from None
        self._session.pause()
        if kind == "error":
            raise CodeError(printed)
        return printed

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
