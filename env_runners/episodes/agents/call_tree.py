"""Tracks an agent's calls as a tree, and turns them into the token paths to train on.

Replies are recognised by their text and their calls, and then stand for the ids that were sampled.
So nothing is tokenised twice, and a thought that the agent doesn't send back stays in the context.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from env_runners.engines.requests import Completion
from env_runners.episodes.agents.replies import ParsedReply
from env_runners.prompts.chat import Context
from env_runners.prompts.row_records import Message
from env_runners.records import AgentCall, TokenPath

ROOT = -1


@dataclass(eq=False)
class Exchange:
    """One sampled reply, with the request and prompt that it was sampled from."""

    setup: str
    asked: list[Message]
    nodes: list[int]  # one for each of those messages, and one for the reply
    parent: "Exchange | None"  # whose prompt and reply the prompt starts with
    prompt: Context
    completion: Completion
    parsed: ParsedReply
    can_continue: bool = True  # False if the reply ends in an image placeholder
    delivered: bool = False
    hinted: Context | None = None  # the prompt, as a teacher with a hint reads it

    def continued(self, prompt: Context) -> Context:
        """The context that a later request goes on from: one of the two prompts, and the reply."""
        ids = self.completion.ids if self.can_continue else self.completion.ids[:-1]
        return Context(prompt.ids + ids, prompt.visual)


class History:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, Hashable], int] = {}  # by the node before, and the message
        self._by_reply: dict[tuple[str, int], list[Exchange]] = {}
        self.exchanges: list[Exchange] = []

    def nodes(self, messages: list[Message], after: int = ROOT) -> list[int]:
        """Number each message, so that two chats get the same numbers for their common prefix."""
        nodes = [after]
        for message in messages:
            nodes.append(self._nodes.setdefault((nodes[-1], _key(message)), len(self._nodes)))
        return nodes[1:]

    def add(self, exchange: Exchange) -> None:
        self.exchanges.append(exchange)
        self._by_reply.setdefault((exchange.setup, exchange.nodes[-1]), []).append(exchange)

    def find_parent(self, setup: str, messages: list[Message], nodes: list[int]) -> Exchange | None:
        """Find the last message that was sampled here as a reply to exactly those before it."""
        for message, node in zip(reversed(messages), reversed(nodes), strict=True):
            if alike := self._by_reply.get((setup, node)):
                return max(
                    reversed(alike), key=lambda one: (one.delivered, _similarity(one, message))
                )
        return None

    @property
    def delivered(self) -> list[Exchange]:
        """The replies that reached the agent. The others had no part in its reward."""
        return [exchange for exchange in self.exchanges if exchange.delivered]

    def paths(self) -> list[TokenPath]:
        """Chain the replies into token paths. A parent's second child starts a new path."""
        chains: dict[Exchange | None, list[Exchange]] = {}  # by their last exchange
        for exchange in self.delivered:
            parent = exchange.parent
            earlier = chains.pop(parent, []) if parent and parent.can_continue else []
            chains[exchange] = [*earlier, exchange]
        turns = {exchange: turn for turn, exchange in enumerate(self.delivered)}
        return [_path(chain, [turns[one] for one in chain]) for chain in chains.values()]

    def transcript(self) -> tuple[list[Message], list[AgentCall]]:
        """List each message once, in the order of the calls, and where each call lies in that."""
        messages: list[Message] = []
        places: dict[int | None, int] = {}  # by node
        calls = []
        for exchange in self.delivered:
            start, nodes, parsed = len(messages), exchange.nodes, exchange.parsed
            known = sum(node in places for node in nodes[:-1])
            follows = places[nodes[known - 1]] if known else None
            reply = parsed.message | {"content": parsed.thought + parsed.content}
            messages += [*exchange.asked[known:], reply]
            places |= zip(nodes[known:], range(start, len(messages)), strict=True)
            lengths = len(exchange.prompt.ids), len(exchange.completion.ids)
            calls.append(AgentCall(start, follows, len(messages) - 1, *lengths))
        return messages, calls


def _key(message: Message) -> Hashable:
    """Make a message's key, ignoring what clients change: outer spaces, call IDs, JSON layout."""
    role, content = message["role"], message["content"]
    if not isinstance(content, str):
        content = tuple((part["type"], part.get("text", part.get("url"))) for part in content)
    elif role == "assistant":
        content = content.strip()
    if role != "assistant":
        return role, content, message.get("name")
    return role, content, *(_hashable(call["function"]) for call in message.get("tool_calls", ()))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset([(key, _hashable(item)) for key, item in value.items()])
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _similarity(exchange: Exchange, message: Message) -> int:
    """Score how closely a reply matches a message, to choose among replies with the same key."""
    ids = {call["id"] for call in message.get("tool_calls", ())}
    thought = message.get("reasoning_content")
    same_calls = any(call["id"] in ids for call in exchange.parsed.tool_calls)
    same_text = message["content"] == exchange.parsed.content
    return same_calls + same_text + bool(thought and thought in exchange.parsed.thought)


def _path(chain: list[Exchange], turns: list[int]) -> TokenPath:
    last, replies = chain[-1], [one.completion for one in chain]
    sampled = [len(one.prompt.ids) + np.arange(len(one.completion.ids)) for one in chain]
    hinted = last.hinted and last.hinted._replace(ids=last.hinted.ids + last.completion.ids)
    masks = [mask for reply in replies for mask in reply.masks or [None] * len(reply.ids)]
    return TokenPath(
        ids=np.array(last.prompt.ids + last.completion.ids),
        sampled=np.concatenate(sampled),
        logprobs=np.concatenate([reply.logprobs for reply in replies], dtype=np.float32),
        versions=np.concatenate([reply.versions for reply in replies]),
        visual=last.prompt.visual,
        routes=last.completion.routes,
        turns=turns,
        masks=masks if any(reply.masks for reply in replies) else (),
    ).with_hinted(hinted)
