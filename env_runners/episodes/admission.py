"""Has episodes wait for an env that has no room for them yet, outside `env_timeout_s`."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from env_runners.episodes.env_thread import EnvBusy, EnvFailure, EnvThread

T = TypeVar("T")

MAX_WAIT_S = 300.0  # in which none of a runner's episodes gets in
POLL_S = 0.02, 1.0  # at first, and at most

_warn_once = cache(logging.getLogger("cohort").warning)


class Admission:
    """Only the episode that has waited longest asks again."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._full_since: float | None = None
        self.deadline = 0.0

    async def admit(self, env: EnvThread, reset: Callable[[Any], T]) -> T:
        if not self._queue.locked():
            try:
                return await self._try(env, reset)
            except EnvBusy as busy:
                _warn_once(str(busy))
        async with self._queue:
            self._full_since, pause = self._full_since or time.monotonic(), POLL_S[0]
            self.deadline = self._full_since + MAX_WAIT_S
            while True:
                try:
                    return await self._try(env, reset)
                except EnvBusy as busy:
                    if time.monotonic() > self.deadline:
                        raise EnvFailure(f"found no room in {MAX_WAIT_S:g} s. {busy}") from None
                await asyncio.sleep(pause := min(1.2 * pause, POLL_S[1]))

    async def _try(self, env: EnvThread, reset: Callable[[Any], T]) -> T:
        result = await env.run(reset)
        self._full_since = None
        return result
