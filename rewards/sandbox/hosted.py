"""A session in the user's own sandbox, which runs a script once and returns what it printed."""

from collections import deque
from collections.abc import Callable
from typing import Any

from rewards.base.user_code.loading import user_traceback
from rewards.sandbox.scripts import script
from rewards.sandbox.session import (
    START_S,
    GuestReply,
    SandboxError,
    SandboxLimits,
    SandboxSession,
    Stopped,
    parse_reply,
    request_line,
    timed_out,
)


class HostedSession(SandboxSession):
    """Calls the function for each request. To keep state, it sends the earlier requests again."""

    def __init__(
        self, function: Callable[..., str], name: str, limits: SandboxLimits, keeps_state: bool
    ) -> None:
        self._function, self._limits, self._keeps_state = function, limits, keeps_state
        self._code = script("watchdog", f"watch({limits.timeout_s})", name)
        self._earlier: list[str] = []
        self._replies: deque[GuestReply] = deque()

    def send(self, request: Any, replies: int = 1) -> None:
        lines = [*self._earlier, request_line(request)]
        timeout_s = START_S + self._limits.timeout_s * (len(self._earlier) + replies)
        try:
            printed = self._function(code=self._code, stdin="".join(lines), timeout_s=timeout_s)
        except Exception as error:
            raise SandboxError(f"The sandbox's function raised:\n{user_traceback(error)}") from None
        found = [*filter(None, map(parse_reply, str(printed).splitlines()))]
        if not isinstance(printed, str) or not found:
            raise SandboxError(
                f"The sandbox's function returned {printed!r:.500}. It must run `code` with Python "
                "3.10 or later on Linux, give it `stdin`, and return what it printed, as a string."
            )
        timeouts = [reply for reply in found[: len(lines)] if reply.kind == "timeout"]
        self._replies = deque(timeouts or found[len(lines) :])  # The first only says `ready`.
        self._earlier = lines if self._keeps_state else []

    def receive(self) -> GuestReply:
        if not self._replies:
            raise Stopped("its process ended")
        if (reply := self._replies.popleft()).kind == "timeout":
            raise timed_out(self._limits)
        return reply
