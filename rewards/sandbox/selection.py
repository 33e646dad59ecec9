"""`Sandbox`: the one that the key `sandbox` names."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from rewards.base.errors import InputError, error_context
from rewards.base.user_code.loading import is_reference, load
from rewards.base.user_code.pickling import SerializedCallable, name_of
from rewards.sandbox.bubblewrap import BubblewrapSession
from rewards.sandbox.hosted import HostedSession
from rewards.sandbox.session import START_S, SandboxError, SandboxLimits, SandboxSession, Stopped

BUBBLEWRAP = "bubblewrap"
MAX_SLOWDOWN = 50  # of a program under bubblewrap, whose waits for a core aren't charged to it
REMEDY = (
    "Install bubblewrap 0.7 or later on every Linux node, with `apt-get install bubblewrap` or "
    "from conda-forge. It needs user namespaces: start a container with `--security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined`, as deploy/rayjob.yaml does on "
    "Kubernetes. Where neither is possible, set sandbox to file.py:function for a hosted one."
)


@dataclass(frozen=True)
class Sandbox:
    function: Callable[..., str] | None = None  # of a hosted one

    @classmethod
    def of(cls, setting: Any) -> Self:
        if setting == BUBBLEWRAP:
            return cls()
        if isinstance(setting, str) and not is_reference(setting):
            raise InputError(
                f"sandbox is {setting!r}, but must be {BUBBLEWRAP} or file.py:function. What a "
                "model writes never runs outside a sandbox."
            )
        with error_context("sandbox"):
            function = load(setting) if isinstance(setting, str) else setting
            try:
                inspect.signature(function).bind(code="", stdin="", timeout_s=0.0)
                if inspect.iscoroutinefunction(function):
                    raise TypeError("it is async")
            except TypeError as error:
                raise InputError(
                    f"{name_of(function)} must be a plain function of code, stdin and timeout_s, "
                    f"but: {error}."
                ) from None
        return cls(SerializedCallable(function, "sandbox"))

    def start(
        self,
        script: str,
        limits: SandboxLimits,
        keeps_state: bool = False,
        package: str | None = None,
    ) -> SandboxSession:
        """Start one of the scripts in `guest`. It can import `package`, and what that needs."""
        if self.function:
            return HostedSession(self.function, script, limits, keeps_state)
        return BubblewrapSession(script, limits, package)

    def patience_s(self, limits: SandboxLimits, replies: int) -> float:
        """How long a session may take before the sandbox itself is taken to hang."""
        return (START_S + limits.timeout_s * replies) * (1 if self.function else MAX_SLOWDOWN)

    def check(self) -> None:
        """Run a line of code, and refuse with the remedy if that fails."""
        try:
            with self.start("interpreter", SandboxLimits(START_S)) as session:
                session.send("print(6 * 7)")
                if (printed := session.receive().text) != "42\n":
                    raise SandboxError(f"`print(6 * 7)` gave {printed!r}.")
        except (SandboxError, Stopped, OSError) as error:
            kind = "the hosted one" if self.function else BUBBLEWRAP
            raise InputError(
                f"What the model writes must run in a sandbox, and {kind} doesn't work here: "
                f"{error}\n{'' if self.function else REMEDY}".strip()
            ) from None
