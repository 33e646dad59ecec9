"""Tasks, and the groups that runners make of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from env_runners.models.expert_routing import NO_ROUTES, Routes
from env_runners.models.token_masks import FORCED, Mask
from env_runners.prompts.chat import Context
from env_runners.prompts.image_inputs import ImageInputs
from env_runners.prompts.messages import text_of
from env_runners.prompts.row_records import MAIN, Message, Row
from rewards.failure_score import with_failure_score
from rewards.records import Scores


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    grammar: Any = None  # compiled, for an agent's call that asks for a format
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place


@dataclass(frozen=True)
class Task:
    """One prompt, to be answered `size` times."""

    number: int
    seed: int  # from the run's seed and `number`, so that any runner gives the same samples
    row: Row
    size: int
    sampling: Sampling
    part: str = MAIN  # names the `EpisodeConfig` that applies, which runners hold
    # How far training has come, for reward functions that ask.
    step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    hint: str = ""  # which only a teacher reads


TaskBatch = dict[int, Task]  # by task id: tasks that go to a runner, and come back, together

# The first two are gymnasium's. See docs/environments.md.
Ending = Literal["terminated", "truncated", "turn_limit", "context", "placeholder", "failed"]


@dataclass(frozen=True)
class TokenPath:
    """The exact ids that the engine read and sampled, in one call or in consecutive calls."""

    ids: np.ndarray  # [L]
    sampled: np.ndarray  # [N] indices into `ids`
    logprobs: np.ndarray  # [N]
    versions: np.ndarray  # [N] of the weights that sampled each token
    visual: ImageInputs | None = None
    routes: Routes = NO_ROUTES  # of all but the last id, for a mixture of experts
    turns: Sequence[int] = ()  # which of an agent's replies each unbroken run of `sampled` is
    hinted: "TokenPath | None" = None  # the same replies, as a teacher with a hint reads them
    masks: Sequence[Mask] = ()  # [N] what a grammar allowed, if any call had one

    @property
    def chosen(self) -> np.ndarray:
        """Which of `sampled` are trained: those that no grammar forced."""
        every = np.arange(len(self.sampled))
        return every[[mask != FORCED for mask in self.masks]] if self.masks else every

    def with_hinted(self, context: Context | None) -> "TokenPath":
        """Add the teacher's context, which differs from this path only before its first reply."""
        if context is None:
            return self
        sampled = self.sampled + len(context.ids) - len(self.ids)
        own = np.array(context.ids), sampled, self.logprobs, self.versions, context.visual
        return replace(self, hinted=TokenPath(*own))


class AgentCall(NamedTuple):
    """One call of an agent's. The first three fields index its episode's prompt plus messages."""

    start: int  # the first message that no earlier call had
    follows: int | None  # the one before that in this call's history
    reply: int
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Episode:
    """One answer to a task. Paths may share any prefix, but only one lists a token as sampled."""

    paths: list[TokenPath]  # none, if it ended before the model's first reply
    messages: list[Message]  # all that followed the prompt, each once
    ending: Ending
    cut: bool = False  # A reply reached `max_completion_length`.
    env_reward: float | None = None
    invalid_actions: int = 0
    tool_errors: int = 0
    turn_rewards: Sequence[float] = ()  # the env's, for each step that it finished
    # An agent writes its own prompt, and may go back to any message.
    prompt: Sequence[Message] = ()
    calls: Sequence[AgentCall] = ()
    unrewarded: bool = False  # A limit ended it before any reward, so `env_reward` is filled in.

    @property
    def turns(self) -> list[Message]:
        """The messages that the model sampled, without any that an agent wrote for it."""
        sampled = [self.messages[call.reply - len(self.prompt)] for call in self.calls]
        return sampled or [message for message in self.messages if message["role"] == "assistant"]

    @property
    def text(self) -> str:
        return "\n".join(filter(None, map(text_of, self.turns)))

    @property
    def versions(self) -> np.ndarray:
        """The weight version of each sampled token."""
        return np.concatenate([np.zeros(0, int), *(path.versions for path in self.paths)])

    @property
    def spans(self) -> list[tuple[int, np.ndarray]]:
        """Each reply's path number, and its indices into that path's `sampled`."""
        spans: list[tuple[int, np.ndarray]] = []
        turns: list[int] = []
        for number, path in enumerate(self.paths):
            breaks = np.flatnonzero(np.diff(path.sampled) > 1) + 1
            spans += [(number, run) for run in np.split(np.arange(len(path.sampled)), breaks)]
            turns += path.turns
        return [spans[index] for index in np.argsort(turns)] if turns else spans

    @property
    def replies(self) -> list[list[int]]:
        """The sampled ids of each reply."""
        paths = self.paths
        return [paths[n].ids[paths[n].sampled[places]].tolist() for n, places in self.spans]


@dataclass(frozen=True)
class Group:
    """A task's episodes and their raw scores. The properties apply the score for failures."""

    task: Task
    prompt: str | list[Message]
    episodes: list[Episode]
    scores: Scores
    token_limit: int  # the most that one of its episodes could have sampled
    env_failure: str = ""  # what went wrong in the first episode that failed

    @property
    def failed(self) -> set[int]:
        """The episodes whose env, agent or reward function failed, or that have no reply."""
        own = (n for n, one in enumerate(self.episodes) if one.ending == "failed" or not one.paths)
        return {*own, *self.scores.failed}

    @property
    def rewards(self) -> list[float | None]:
        """The env's reward plus the functions'. None where neither gave any."""
        totals = (self.scores.failed.get(n, total) for n, total in enumerate(self.scores.totals))
        pairs = zip(totals, self.episodes, strict=True)
        given = [[r for r in (total, e.env_reward) if r is not None] for total, e in pairs]
        return with_failure_score([sum(parts) if parts else None for parts in given], self.failed)

    @property
    def by_function(self) -> dict[str, list[float | None]]:
        failed, weights = self.failed, self.scores.weights
        return {
            name: with_failure_score(scores, failed, weights.get(name, 1.0))
            for name, scores in self.scores.by_function.items()
        }


@dataclass(frozen=True)
class Dropped:
    """A task that got no group, for a reason that only a runner can detect."""

    task: Task
    reason: Literal["too_long"]
    detail: str


def derive_seed(*parts: int) -> int:
    """Return an unrelated 63-bit seed for each distinct tuple."""
    # SeedSequence pads with zeros, so (1,) and (1, 0) would be alike without the length.
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> 1)
