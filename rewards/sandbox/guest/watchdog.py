"""Runs first in a hosted sandbox: limits each reply's time, and hides the script's memory."""

import ctypes
import os
import signal
import sys
from typing import Any

from rewards.sandbox.guest.channel import Channel

PR_SET_PDEATHSIG, PR_SET_DUMPABLE = 1, 4


def watch(timeout_s: float) -> None:
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        os.register_at_fork(after_in_child=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
    send = Channel.send

    def send_and_rearm(channel: Channel, kind: str, text: str = "") -> None:
        def time_out(*_: Any) -> None:
            send(channel, "timeout")
            os._exit(0)

        send(channel, kind, text)
        signal.signal(signal.SIGALRM, time_out)
        signal.setitimer(signal.ITIMER_REAL, timeout_s)

    Channel.send = send_and_rearm  # type: ignore[assignment]
