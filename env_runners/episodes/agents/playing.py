"""Runs an agent once against the endpoint, and makes an episode of what it did."""

import asyncio
import time
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from env_runners.engines.base import Generating
from env_runners.episodes.agents.host import Job, Returned
from env_runners.episodes.agents.processes import AgentProcesses
from env_runners.episodes.agents.session import Session, Setup
from env_runners.episodes.rules import Played, Rules, whole_row
from env_runners.prompts.chat import Turn
from env_runners.prompts.vision import Memo
from env_runners.records import Ending, Episode, Task, derive_seed

SETUPS_KEPT = 256
LIMITS = ("turn_limit", "context")


class AgentEpisodes:
    """Starts its endpoint and its processes with the first episode, on that one's event loop."""

    def __init__(self, rules: Rules, engine: Generating) -> None:
        self._rules, self._engine = rules, engine
        self._setups = lru_cache(SETUPS_KEPT)(partial(Setup, rules.chat))
        self._endpoint: Any = None
        self._processes: AgentProcesses | None = None
        self._dues: dict[Session, float] = {}

    @property
    def due(self) -> float:
        return max(self._dues.copy().values(), default=0.0)

    async def play(self, task: Task, index: int, shown: Turn, memo: Memo) -> Played:
        # Here, so that a run without an agent needs no web server.
        from env_runners.episodes.agents.endpoint import MODEL, Endpoint

        assert self._rules.agent is not None
        endpoint = self._endpoint = self._endpoint or Endpoint()
        if self._processes is None or self._processes.failure:
            self._processes = AgentProcesses(self._rules.agent)
        processes, seed = self._processes, derive_seed(task.seed, index)
        await processes.ready.wait()
        session = Session(self._rules, self._setups, self._engine, task.sampling, seed, memo)
        with endpoint.serving(session) as key:
            access = {"base_url": endpoint.base_url, "api_key": key, "model": MODEL}
            running = processes.start(Job(seed, {"row": whole_row(task.row, shown), **access}))
            try:
                returned = await self._outcome(running, session)
            finally:
                running.cancel()
                self._dues.pop(session, None)
        return _played(session, returned, task)

    async def _outcome(self, running: asyncio.Future[Returned], session: Session) -> Returned:
        """Only the agent's own time counts: not the model's, nor any while the loop was held up."""
        limit = self._rules.timeout_s
        assert limit is not None
        tick, idle, calls = min(1.0, limit / 10), 0.0, 0
        while idle <= limit:
            self._dues[session] = 0.0 if session.busy else time.monotonic() + limit - idle + tick
            awaited: list[asyncio.Future] = [running, session.fault]
            await asyncio.wait(awaited, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
            if session.fault.done():
                session.fault.result()
            if running.done():
                return running.result()
            idle = 0.0 if session.busy or session.calls > calls else idle + tick
            calls = session.calls
        session.limit = None
        return Returned(failure=f"made no call for env_timeout_s ({limit:g} s), and was stopped.")

    def close(self) -> None:
        if self._endpoint and self._processes:
            self._processes.close()
            self._endpoint.close()


def _played(session: Session, returned: Returned, task: Task) -> Played:
    """An agent that is refused for a limit usually raises, which is no fault of its own."""
    ending: Ending = session.limit or ("failed" if returned.failure else "terminated")
    exchanges, (messages, calls) = session.history.delivered, session.history.transcript()
    opening = calls[0].reply if calls else 0
    # A lower limit of the agent's own is part of its design.
    full = task.sampling.max_tokens
    episode = Episode(
        session.history.paths(),
        messages[opening:],
        ending,
        cut=any(one.completion.cut and len(one.completion.ids) == full for one in exchanges),
        env_reward=returned.reward,
        invalid_actions=sum(exchange.said.malformed for exchange in exchanges),
        prompt=messages[:opening],
        calls=calls,
    )
    failure = f"The agent, on {task.row.origin}, {returned.failure}" if ending == "failed" else ""
    notes = list(session.notes.values())
    return Played(episode, Turn(messages[:opening]), {}, failure, notes)


def settled(episodes: list[Episode], has_functions: bool) -> list[Episode]:
    """An agent that a limit kept from returning gets 0, or the group's lowest if that is less."""
    given = [episode.env_reward for episode in episodes if episode.env_reward is not None]
    if has_functions and not given:
        return episodes
    unpaid = (episode.env_reward is None and episode.ending in LIMITS for episode in episodes)
    pairs = zip(episodes, unpaid, strict=True)
    return [replace(one, env_reward=min([0.0, *given])) if owed else one for one, owed in pairs]
