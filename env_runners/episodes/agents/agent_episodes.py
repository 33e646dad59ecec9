"""Runs an agent once against the endpoint, and makes an episode of what it did."""

import asyncio
import os
import time
from typing import Any

from env_runners.engines.requests import TokenGenerator
from env_runners.episodes.agents import api_keys
from env_runners.episodes.agents.chat_setup import ChatSetups
from env_runners.episodes.agents.fork_client import AgentProcesses, Running
from env_runners.episodes.agents.fork_server import GRACE_S, STOPPED, Job, Returned
from env_runners.episodes.agents.session import Session
from env_runners.episodes.env_thread import group_seed
from env_runners.episodes.episode_config import EpisodeConfig, EpisodeResult, row_with_prompt
from env_runners.prompts.chat import Turn
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Ending, Episode, Task, derive_seed
from rewards.base.timeout_clocks import UncontendedClock, poll_interval

NEVER_CALLED = (
    "returned, and no call has ever reached the endpoint. Build its client with no base_url and no "
    "api_key of its own, or have the function take those two and pass them on."
)


class AgentEpisodes:
    """Runs an agent's episodes. The first one starts the endpoint and the fork server."""

    def __init__(self, config: EpisodeConfig, engine: TokenGenerator) -> None:
        self._config, self._engine = config, engine
        self._setups = ChatSetups(config.chat)
        self._endpoint: Any = None
        self._processes: AgentProcesses | None = None
        self._deadlines: dict[Session, float] = {}

    @property
    def deadline(self) -> float:
        return max(self._deadlines.copy().values(), default=0.0)

    async def run_episode(self, task: Task, index: int, shown: Turn, memo: Memo) -> EpisodeResult:
        # Here, so that a run without an agent needs no web server.
        from env_runners.episodes.agents.endpoint import MODEL, Endpoint

        assert self._config.agent is not None
        endpoint = self._endpoint = self._endpoint or Endpoint()
        if self._processes is None or self._processes.ended:
            given = self._config.agent_takes_address
            variables = dict(os.environ) if given else api_keys.pointed_at(endpoint.base_url)
            self._processes = AgentProcesses(self._config.agent, variables)
        processes, seed = self._processes, derive_seed(task.seed, index)
        await processes.ready.wait()
        session = Session(
            self._config, self._setups, self._engine, task.sampling, seed, memo, task.hint
        )
        with endpoint.serving(session) as key:
            access = {"base_url": endpoint.base_url, "api_key": key, "model": MODEL}
            keywords = {"row": row_with_prompt(task.row, shown), "seed": group_seed(task), **access}
            running = processes.start(Job(task.seed, keywords))
            try:
                returned = await self._wait_for_agent(processes, running, session)
            finally:
                processes.stop(running)
                self._deadlines.pop(session, None)
            await session.finish()
        if not endpoint.was_called and not returned.failure:
            returned = Returned(failure=NEVER_CALLED)
        return _result(session, returned, task)

    async def _wait_for_agent(
        self, processes: AgentProcesses, running: Running, session: Session
    ) -> Returned:
        """Wait for the agent to return, and stop it if it makes no call for `env_timeout_s`."""
        limit = self._config.timeout_s
        assert limit is not None
        tick, calls = poll_interval(limit), 0
        # Time spent waiting for the model, for a core or for this loop doesn't count.
        idle: UncontendedClock | None = None  # since its last call
        while idle is None or idle.seconds <= limit:
            deadline = time.monotonic() + limit - idle.seconds + tick if idle else 0.0
            self._deadlines[session] = deadline
            awaited: list[asyncio.Future] = [running.returned, session.fault]
            await asyncio.wait(awaited, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
            if session.fault.done():
                session.fault.result()
            if running.returned.done():
                return running.returned.result()
            if running.pid is None or session.busy or session.calls > calls:
                idle, calls = None, session.calls
            elif idle is None:
                idle = UncontendedClock(running.pid)
            else:
                idle.advance(tick)
        processes.stop(running)
        self._deadlines[session] = time.monotonic() + 2 * GRACE_S
        if (returned := await asyncio.shield(running.returned)) != STOPPED:
            return returned
        session.limit = None
        return Returned(failure=f"made no call for env_timeout_s ({limit:g} s), and was stopped.")

    def close(self) -> None:
        if self._endpoint and self._processes:
            self._processes.close()
            self._endpoint.close()
        self._setups.close()


def _result(session: Session, returned: Returned, task: Task) -> EpisodeResult:
    """Build the episode from the agent's calls and its return value."""
    # An agent that hits a limit usually raises, which doesn't count as a failure.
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
        invalid_actions=sum(exchange.parsed.malformed for exchange in exchanges),
        prompt=messages[:opening],
        calls=calls,
    )
    failure = f"The agent, on {task.row.origin}, {returned.failure}" if ending == "failed" else ""
    notes = list(session.notes.values())
    return EpisodeResult(episode, Turn(messages[:opening]), {}, failure, notes)
