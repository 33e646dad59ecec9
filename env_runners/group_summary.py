"""The summaries that runners send to the driver. None grows with a completion's length."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import sub
from typing import NamedTuple

import numpy as np

from env_runners.models.token_masks import FORCED
from env_runners.records import Dropped, Ending, Group
from env_runners.shared_prefixes import shared_length, tree_size
from rewards.failure_score import with_failure_score
from rewards.records import Scores

ENV = "env"  # stands for the env's or the agent's reward, among the functions' names


class GroupSummary(NamedTuple):
    """A group without its tokens and text. Each sequence has a value for each episode."""

    part: str
    source: str  # verl's `data_source` column, if the row has one
    scores: Scores
    rewards: Sequence[float | None]
    env_rewards: Sequence[float | None]
    endings: Sequence[Ending]
    cut: Sequence[bool]
    lengths: Sequence[int]  # sampled tokens
    turn_lengths: Sequence[Sequence[int]]
    turn_rewards: Sequence[Sequence[float]]
    turns: int
    invalid_actions: int
    tool_errors: int
    env_failure: str
    token_limit: int
    tokens: int  # in all paths, prompts included
    shared_tokens: int  # the tokens that all paths start with
    own_tokens: Sequence[int]  # what each episode adds to those in a prefix tree
    version_sum: int  # over the sampled tokens
    oldest_version: int  # 0, if there are none
    failed: Collection[int] = ()  # episodes' indices
    unrewarded: Collection[int] = ()  # episodes' indices
    forced: Sequence[int] = ()  # sampled tokens that a grammar left no choice of, if any

    @classmethod
    def of(cls, group: Group) -> "GroupSummary":
        episodes, source = group.episodes, group.task.row.columns.get("data_source")
        inputs = [[path.ids[:-1] for path in episode.paths] for episode in episodes]
        every = [ids for own in inputs for ids in own]
        shared_tokens = min((shared_length(every[0], ids) for ids in every), default=0)
        versions = np.concatenate([episode.versions for episode in episodes])
        turn_lengths = tuple(tuple(len(places) for _, places in e.spans) for e in episodes)
        failed = group.failed
        steps = (() if n in failed else tuple(e.turn_rewards) for n, e in enumerate(episodes))
        given = [episode.env_reward for episode in episodes]
        # A function's failure doesn't give a reward to an env that has none, as a dataset's.
        pays = any(e.env_reward is not None or e.ending == "failed" for e in episodes)
        return cls(
            group.task.part,
            source if isinstance(source, str) else "",
            replace(group.scores, by_function=group.by_function, extras={}),
            rewards=tuple(group.rewards),
            env_rewards=tuple(with_failure_score(given, failed) if pays else given),
            endings=tuple(episode.ending for episode in episodes),
            cut=tuple(episode.cut for episode in episodes),
            lengths=tuple(map(sum, turn_lengths)),
            turn_lengths=turn_lengths,
            turn_rewards=tuple(steps),
            turns=sum(len(episode.turns) for episode in episodes),
            invalid_actions=sum(episode.invalid_actions for episode in episodes),
            tool_errors=sum(episode.tool_errors for episode in episodes),
            env_failure=group.env_failure,
            token_limit=group.token_limit,
            tokens=sum(len(ids) + 1 for ids in every),
            shared_tokens=shared_tokens,
            own_tokens=tuple(max(0, tree_size(own) - shared_tokens) for own in inputs),
            version_sum=int(versions.sum()),
            oldest_version=int(versions.min()) if len(versions) else 0,
            failed=tuple(sorted(failed)),
            unrewarded=tuple(index for index, episode in enumerate(episodes) if episode.unrewarded),
            forced=tuple(sum(path.masks.count(FORCED) for path in e.paths) for e in episodes),
        )

    @property
    def trained_lengths(self) -> Sequence[int]:
        return [*map(sub, self.lengths, self.forced)] if self.forced else self.lengths

    @property
    def all_failed(self) -> bool:
        return len(self.failed) == len(self.rewards)

    @property
    def all_scores(self) -> dict[str, Sequence[float | None]]:
        """The scores of each reward function, and of the env or agent."""
        return {ENV: self.env_rewards, **self.scores.by_function}

    def varies(self, name: str | None = None) -> bool:
        """Whether the episodes differ in the score `name`, or by default in their rewards."""
        return len(set(self.all_scores[name] if name else self.rewards) - {None}) > 1


class RunnerReport(NamedTuple):
    """A runner's answer to `sample`: a finished batch of tasks, or only a heartbeat."""

    advanced: bool  # since the last report; or it is waiting for code that has a time limit
    busy_s: float  # for how long it has had any task running, since its last report
    engine_s: float  # how much of that its engine spent computing
    node: str  # whose object store has the groups
    outcomes: dict[int, GroupSummary | Dropped]  # by task id


def summarise(outcome: Group | Dropped) -> GroupSummary | Dropped:
    return GroupSummary.of(outcome) if isinstance(outcome, Group) else outcome
