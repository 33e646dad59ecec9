"""Clocks for `env_timeout_s`, which leave out waits for a CPU core or for the GIL."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rewards.base.process_tree import GONE, descendants, thread_folder, threads

IDLE_S = 3.0  # for which `GilClock` runs on after it was last read


def poll_interval(limit_s: float) -> float:
    return min(1.0, limit_s / 20)


class _Usage(NamedTuple):
    ran_s: float = 0.0
    queued_s: float = 0.0  # for a core


class UncontendedClock:
    """Measures the time that a process or thread would have taken with the machine to itself.

    It is sampled. While all its threads and descendants sleep, it is charged the time that passes.
    While any is ready to run, it is charged only for the part of that in which they had a core.
    """

    def __init__(self, pid: int, thread_id: int | None = None) -> None:
        self._pid, self._thread_id = pid, thread_id
        self._usage, self._sampled = self._sample()[1], time.monotonic()
        self.seconds = 0.0
        self.computed = False  # whether it has been seen to use a core

    def advance(self, passed_s: float) -> None:
        before, then = self._usage, self._sampled
        (ready, self._usage), self._sampled = self._sample(), time.monotonic()
        pairs = [(now, before.get(thread, _Usage())) for thread, now in self._usage.items()]
        ran = sum(now.ran_s - earlier.ran_s for now, earlier in pairs)
        queued = sum(now.queued_s - earlier.queued_s for now, earlier in pairs)
        # The share also stands for processes that came and went between two samples.
        share = ran / max(ran + queued, 1e-9) if ready else 1.0
        self.seconds += max(min(ran, self._sampled - then), share * passed_s)
        self.computed |= ran > 0

    def _sample(self) -> tuple[bool, dict[Path, _Usage]]:
        """Return whether any thread is ready to run, and each thread's usage so far."""
        ready, usage = False, {}
        own = [thread_folder(self._thread_id)] if self._thread_id else threads(self._pid)
        for thread in own + [one for pid in descendants(own) for one in threads(pid)]:
            with suppress(*GONE):
                ran_ns, queued_ns, _ = map(int, (thread / "schedstat").read_bytes().split())
                usage[thread] = _Usage(ran_ns / 1e9, queued_ns / 1e9)
                ready |= (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"
        return ready, usage


class GilClock:
    """Counts the seconds for which a thread of this process could have held the GIL.

    To the kernel, a thread that waits for the GIL is asleep, like one that hangs. So a clock thread
    queues for the GIL with the others, and counts at most one switch interval each time it gets it.
    """

    def __init__(self) -> None:
        self._seconds, self._read = 0.0, 0.0
        self._lock, self._running = threading.Lock(), False

    def now(self) -> float:
        with self._lock:
            self._read = self._seconds
            if not self._running:
                self._running = True
                threading.Thread(target=self._count, name="clock", daemon=True).start()
            return self._seconds

    def _count(self) -> None:
        turn, last = sys.getswitchinterval(), time.monotonic()
        while True:
            time.sleep(0.8 * turn)  # so that waking a little late loses nothing
            before, last = last, time.monotonic()
            with self._lock:
                self._seconds += min(last - before, turn)
                if self._seconds > self._read + IDLE_S:
                    self._running = False
                    return


gil_clock = GilClock()
