"""Makes an episode of an agent's calls and of what it returned."""

from env_runners.episodes.agents.host import Returned
from env_runners.episodes.agents.session import Session
from env_runners.episodes.rules import Played
from env_runners.prompts.chat import Turn
from env_runners.records import Ending, Episode, Task


def played(session: Session, returned: Returned, task: Task) -> Played:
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
