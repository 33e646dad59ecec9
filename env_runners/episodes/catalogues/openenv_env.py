"""A session on an OpenEnv server as an env. It speaks the server's WebSocket protocol."""

import json
import re
from contextlib import ExitStack, suppress
from typing import Any
from urllib.request import urlopen

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

from env_runners.episodes.env_info import INVALID
from env_runners.episodes.env_thread import EnvBusy
from rewards.base.errors import InputError
from rewards.reasoning import after_thinking

MAX_MESSAGE_BYTES = 100 << 20
CONNECT_S = 30


def action_schema(url: str) -> dict[str, Any]:
    """Ask a server for the JSON schema of its actions, without the fields that all actions have."""
    if not url.startswith(("http://", "https://")):
        raise InputError(f"{url!r} isn't a server's address, such as http://localhost:8000.")
    try:
        with urlopen(f"{url}/schema", timeout=CONNECT_S) as response:
            schema = json.load(response)["action"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"no OpenEnv server answers at {url}: {error}. Start it first.") from None
    fields = {name: one for name, one in schema.get("properties", {}).items() if name != "metadata"}
    kept = {key: schema[key] for key in ("required", "$defs") if key in schema}
    return {"properties": fields} | kept


class Refused(Exception):
    """The server found that an action doesn't fit its schema."""


class OpenEnvSession:
    """An action of one text field is the reply itself. Any other is a JSON object in the reply."""

    def __init__(
        self, url: str, schema: dict[str, Any], options: dict[str, Any], invalid_reward: float
    ) -> None:
        self._address = f"ws{url.removeprefix('http')}/ws"
        self._schema, self._options, self._invalid_reward = schema, options, invalid_reward
        self._socket: ClientConnection
        self._open = ExitStack()
        fields = schema["properties"]
        needed = schema.get("required") or list(fields)
        is_text = len(needed) == 1 and fields[needed[0]].get("type") == "string"
        is_free = is_text and "enum" not in fields[needed[0]] and "tool_name" not in fields
        self._text_field = needed[0] if is_free else None

    def reset(self, *, seed: int, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # Nothing answers a ping while a server's step blocks; env_timeout_s covers a dead one.
        connecting = connect(self._address, max_size=MAX_MESSAGE_BYTES, ping_interval=None)
        self._socket = self._open.enter_context(connecting)
        result = self._ask("reset", {"seed": seed} | self._options | (options or {}))
        parts = [_text(result["observation"])]
        if (
            "tool_name" in self._schema["properties"]
        ):  # An MCP env's actions are calls of its tools.
            tools = self._ask("step", {"type": "list_tools"})["observation"]["tools"]
            parts.append(f"The tools are: {json.dumps(tools)}")
        if not self._text_field:
            parts.append(f"Reply with a JSON object of this schema: {json.dumps(self._schema)}")
        return "\n\n".join(filter(None, parts)), _metadata(result)

    def step(self, action: str) -> tuple[Any, float | None, bool, bool, dict[str, Any]]:
        reply = after_thinking(action).strip()
        try:
            result = self._ask("step", self._action(reply))
        except Refused as refused:
            feedback = f"That is no action: {refused}"
            return feedback, self._invalid_reward, False, False, {INVALID: True}
        done = bool(result.get("done"))
        return _text(result["observation"]), result.get("reward"), done, False, _metadata(result)

    def _action(self, reply: str) -> dict[str, Any]:
        if self._text_field:
            return {self._text_field: reply}
        found, end = None, 0
        for opening in re.finditer(r'\{\s*["}]', reply):
            with suppress(ValueError, RecursionError):
                if opening.start() >= end:
                    found, end = json.JSONDecoder().raw_decode(reply, opening.start())
        if found is None:
            raise Refused("it holds no JSON object.")
        return ({"type": "call_tool"} if "tool_name" in self._schema["properties"] else {}) | found

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(ConnectionClosed):  # A server that is full says so first, and then closes.
            self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
        answer = json.loads(self._socket.recv())
        if answer["type"] != "error":
            return dict(answer["data"])
        error = answer["data"]
        if error["code"] == "CAPACITY_REACHED":
            self.close()
            raise EnvBusy(
                f"The OpenEnv server has room for {error.get('max_sessions')} sessions, so "
                "episodes wait their turn. Raise its max_concurrent_envs."
            )
        if error["code"] == "VALIDATION_ERROR" and kind == "step":
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error["errors"])
            raise Refused("; ".join(problems))
        raise RuntimeError(f"The OpenEnv server answered {error['code']}: {error['message']}")

    def close(self) -> None:
        self._open.close()


def _metadata(result: dict[str, Any]) -> dict[str, Any]:
    return result.get("metadata") or result["observation"].get("metadata") or {}


def _text(observation: dict[str, Any]) -> str:
    """Show an observation's only field as it is, or several with their names."""
    shown = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in observation.items()
        if name != "metadata" and value not in (None, "", [], {})
    }
    if len(shown) == 1 and isinstance(value := observation[next(iter(shown))], str):
        return value
    return "\n".join(f"{name}: {text}" for name, text in shown.items())
