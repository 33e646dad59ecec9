"""What an env's episode has gathered so far."""

from dataclasses import dataclass, field

import numpy as np

from env_runners.engines.requests import Completion
from env_runners.models.expert_routing import NO_ROUTES, Routes
from env_runners.prompts.chat import Context, Turn
from env_runners.prompts.row_records import Message
from env_runners.records import Ending, Episode, TokenPath


@dataclass(eq=False)
class Trajectory:
    first: Turn
    context: Context
    hinted: Context | None = None  # the teacher's
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    routes: Routes = NO_ROUTES
    cut: bool = False
    invalid_actions: int = 0
    tool_errors: int = 0
    ending: Ending = "failed"

    def add(self, reply: Completion, text: str) -> None:
        ids, visual = self.context
        self.sampled += range(len(ids), len(ids) + len(reply.ids))
        self.context = Context(ids + reply.ids, visual)
        if self.hinted:
            self.hinted = self.hinted._replace(ids=self.hinted.ids + reply.ids)
        self.logprobs += reply.logprobs
        self.versions += reply.versions
        self.messages.append({"role": "assistant", "content": text})
        self.routes = reply.routes
        self.cut |= reply.cut

    def episode(self) -> Episode:
        ids, sampled, versions = map(np.array, (self.context.ids, self.sampled, self.versions))
        logprobs = np.array(self.logprobs, dtype=np.float32)
        path = TokenPath(ids, sampled, logprobs, versions, self.context.visual, self.routes)
        each = [reward or 0.0 for reward in self.rewards]
        reward = sum(each) if set(self.rewards) - {None} else None
        counts = self.invalid_actions, self.tool_errors
        paths = [path.with_hinted(self.hinted)]
        return Episode(paths, self.messages, self.ending, self.cut, reward, *counts, each)
