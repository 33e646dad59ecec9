"""An agent's calls as a tree: which earlier reply a request goes on from, and the paths to train.

Replies are recognised by their text and their calls, and then stand for the ids that were sampled.
So nothing is tokenised twice, and a thought that the agent doesn't send back stays in the context.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from env_runners.engines.base import Completion
from env_runners.episodes.agents.replies import Said
from env_runners.prompts.chat import Context
from env_runners.prompts.row import Message
from env_runners.records import AgentCall, TokenPath

ROOT = -1


@dataclass(eq=False)
class Exchange:
    """One sampled reply, and all that it was sampled from."""

    setup: str
    asked: list[Message]
    nodes: list[int]  # of those messages, and last of the reply
    parent: "Exchange | None"  # whose `onward` ids the prompt starts with
    prompt: Context
    completion: Completion
    said: Said
    readable: bool = True  # A model can't read back an image's placeholder, with which it may end.
    delivered: bool = False

    @property
    def onward(self) -> Context:
        ids = self.completion.ids if self.readable else self.completion.ids[:-1]
        return Context(self.prompt.ids + ids, self.prompt.visual)


class History:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, Hashable], int] = {}  # by the node before, and the message
        self._by_reply: dict[tuple[str, int], list[Exchange]] = {}
        self.exchanges: list[Exchange] = []

    def nodes(self, messages: list[Message], after: int = ROOT) -> list[int]:
        """A number for each message, which two histories share for as far as they agree."""
        nodes = [after]
        for message in messages:
            nodes.append(self._nodes.setdefault((nodes[-1], _key(message)), len(self._nodes)))
        return nodes[1:]

    def add(self, exchange: Exchange) -> None:
        self.exchanges.append(exchange)
        self._by_reply.setdefault((exchange.setup, exchange.nodes[-1]), []).append(exchange)

    def latest(self, setup: str, messages: list[Message], nodes: list[int]) -> Exchange | None:
        """The last of the messages that is a reply to exactly those before it."""
        for message, node in zip(reversed(messages), reversed(nodes), strict=True):
            if alike := self._by_reply.get((setup, node)):
                return max(
                    reversed(alike), key=lambda one: (one.delivered, _likeness(one, message))
                )
        return None

    @property
    def delivered(self) -> list[Exchange]:
        """A reply that the agent never got had no part in its reward."""
        return [exchange for exchange in self.exchanges if exchange.delivered]

    def paths(self) -> list[TokenPath]:
        """A reply joins the path of the one that it goes on from, unless another already has."""
        chains: dict[Exchange | None, list[Exchange]] = {}  # by their last
        for exchange in self.delivered:
            parent = exchange.parent
            earlier = chains.pop(parent, []) if parent and parent.readable else []
            chains[exchange] = [*earlier, exchange]
        turns = {exchange: turn for turn, exchange in enumerate(self.delivered)}
        return [_path(chain, [turns[one] for one in chain]) for chain in chains.values()]

    def transcript(self) -> tuple[list[Message], list[AgentCall]]:
        """Each message once, in the order of the calls."""
        messages: list[Message] = []
        places: dict[int | None, int] = {}  # by node
        calls = []
        for exchange in self.delivered:
            start, nodes, said = len(messages), exchange.nodes, exchange.said
            known = sum(node in places for node in nodes[:-1])
            follows = places[nodes[known - 1]] if known else None
            reply = said.message | {"content": said.thought + said.content}
            messages += [*exchange.asked[known:], reply]
            places |= zip(nodes[known:], range(start, len(messages)), strict=True)
            lengths = len(exchange.prompt.ids), len(exchange.completion.ids)
            calls.append(AgentCall(start, follows, len(messages) - 1, *lengths))
        return messages, calls


def _key(message: Message) -> Hashable:
    """Clients trim a reply, number its calls anew and write their arguments in their own way."""
    role, content = message["role"], message["content"]
    if not isinstance(content, str):
        content = tuple((part["type"], part.get("text", part.get("url"))) for part in content)
    elif role == "assistant":
        content = content.strip()
    if role != "assistant":
        return role, content, message.get("name")
    return role, content, *(_frozen(call["function"]) for call in message.get("tool_calls", ()))


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset([(key, _frozen(item)) for key, item in value.items()])
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _likeness(exchange: Exchange, message: Message) -> int:
    """Tells apart replies that read the same, and were sampled as other ids."""
    ids = {call["id"] for call in message.get("tool_calls", ())}
    thought = message.get("reasoning_content")
    same_calls = any(call["id"] in ids for call in exchange.said.tool_calls)
    same_text = message["content"] == exchange.said.content
    return same_calls + same_text + bool(thought and thought in exchange.said.thought)


def _path(chain: list[Exchange], turns: list[int]) -> TokenPath:
    def joined(parts: Iterator[Iterable[float]], dtype: type) -> np.ndarray:
        return np.array([value for part in parts for value in part], dtype)

    last = chain[-1]
    spans = ((len(one.prompt.ids), len(one.completion.ids)) for one in chain)
    return TokenPath(
        ids=np.array(last.prompt.ids + last.completion.ids),
        sampled=joined((range(start, start + length) for start, length in spans), int),
        logprobs=joined((one.completion.logprobs for one in chain), np.float32),
        versions=joined((one.completion.versions for one in chain), int),
        visual=last.prompt.visual,
        routes=last.completion.routes,
        turns=turns,
    )
