"""Hands tasks to whichever runner is free, and takes their groups back as they finish."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count

from env_runners.records import Dropped, Group, Report, Task
from env_runners.runner import GRPOEnvRunner
from learner.driver.runner_group import GRPORunnerGroup
from learner.monitoring.logs import activity

POLL_S = 0.1


class Sampler:
    """`attend` is called between polls. It must replace lost runners, and may raise to stop."""

    def __init__(
        self,
        runners: GRPORunnerGroup,
        attend: Callable[[], object],
        groups_per_runner: int,
        stall_timeout_s: float,
    ) -> None:
        self._runners, self._attend = runners, attend
        self._capacity, self._stall_timeout_s = groups_per_runner, stall_timeout_s
        self._tickets = count()
        self.busy_s = self.engine_s = 0.0  # summed over the runners
        self._unsent: dict[int, Task] = {}
        self._sent: dict[int, dict[int, Task]] = defaultdict(dict)  # by slot
        self._finished: dict[int, Group | Dropped] = {}

    def submit(self, tasks: Iterable[Task]) -> list[int]:
        """Returns a ticket for each. Nothing is sent before the next `collect`."""
        new = {next(self._tickets): task for task in tasks}
        self._unsent |= new
        return list(new)

    def collect(self, tickets: list[int]) -> list[Group | Dropped]:
        since: dict[int, float] = {}  # when each busy runner last advanced
        waiting = True
        while waiting:
            self._attend()
            finished = sum(ticket in self._finished for ticket in tickets)
            activity.info(f"sampling: {finished} of {len(tickets)} groups")
            waiting = finished < len(tickets)
            # Polls even if there is nothing to wait for, to send the runners their next tasks.
            reports, now = self._poll(POLL_S if waiting else 0), time.monotonic()
            since = {s: now if r.advanced else since.get(s, now) for s, r in reports.items()}
            for slot in [s for s, at in since.items() if now - at > self._stall_timeout_s]:
                self._runners.lose(slot, f"made no progress for {self._stall_timeout_s:g} s")
                del since[slot]
        return [self._finished.pop(ticket) for ticket in tickets]

    def _poll(self, wait_s: float) -> dict[int, Report]:
        slots = self._runners.slots
        new: dict[int, dict[int, Task]] = {slot: {} for slot in slots}
        for ticket in sorted(self._unsent) if slots else ():
            freest = min(slots, key=lambda slot: len(self._sent[slot]))
            if len(self._sent[freest]) >= self._capacity:
                break
            new[freest][ticket] = self._sent[freest][ticket] = self._unsent.pop(ticket)
        busy = {slot: (new[slot], wait_s) for slot in slots if self._sent[slot]}
        reports = self._runners.call(GRPOEnvRunner.sample, busy)
        for slot, report in reports.items():
            self._finished |= report.groups
            self.busy_s += report.busy_s
            self.engine_s += report.engine_s
            for ticket in report.groups:
                del self._sent[slot][ticket]
        return reports

    def take_back(self, slots: Iterable[int]) -> None:
        """So that what lost runners were sampling is sampled again."""
        for slot in slots:
            self._unsent |= self._sent.pop(slot, {})

    def clear(self) -> None:
        self._runners.call(GRPOEnvRunner.cancel, dict.fromkeys(self._runners.slots, ()))
        for store in (self._unsent, self._sent, self._finished):
            store.clear()
