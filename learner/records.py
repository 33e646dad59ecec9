"""The records that pass between the driver and the learners in one iteration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from env_runners.group_summary import GroupSummary
from env_runners.prompts.row_records import Row
from env_runners.records import Task

Shapes = dict[str, list[int]]  # of the trained parameters, by name
StoredRecords = dict[str, np.ndarray]  # of the rows that have been seen, by part
# An episode's; or each of its turns'; or each of its tokens', reply after reply.
Advantage = float | tuple[float, ...] | np.ndarray


class PartCursor(TypedDict):
    cursor: int  # among its own tasks
    credit: float  # towards its next one


PartCursors = dict[str, PartCursor]


class PendingTask(NamedTuple):
    number: int
    part: str
    position: int  # among its part's tasks


class Progress(NamedTuple):
    """Where a run stands. Seeds and the learning rate follow from this and the settings."""

    iteration: int = 0  # how many are finished, which is also the weights' version
    cursor: int = 0  # after the latest task that has been trained on
    num_tokens: int = 0
    parts: PartCursors | None = None  # of a mixture
    pending: Sequence[PendingTask] | None = None  # before the cursor, and yet to be trained on

    def as_stored(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}


@dataclass(frozen=True, eq=False)
class GroupRefs:
    """A finished task batch, by task id. From an actor, these are object store references."""

    groups: Any
    rollouts: Any
    node: str


class SampledGroup(NamedTuple):
    """A group's summary, with a reference to its tokens."""

    task: Task
    summary: GroupSummary
    refs: GroupRefs
    task_id: int


class AssignedEpisodes(NamedTuple):
    """Some of a group's episodes, for a learner to train on."""

    groups: Any  # from its GroupRefs
    task_id: int
    group: int  # its place in the optimizer step
    episodes: Sequence[int]
    advantages: Sequence[Advantage]  # of all the group's episodes, as are the weights
    weights: Sequence[float]
    share: float  # of each token in a mean over the step's


class AssignedDemonstration(NamedTuple):
    row: Row
    weight: float  # of each of its trained tokens


class LearnerAssignment(NamedTuple):
    """The episodes that one learner is to fetch and train on, by optimizer step."""

    minibatches: Sequence[Sequence[AssignedEpisodes]]
    learning_rates: Sequence[float] = ()
    version: int = 0
    demonstrations: Sequence[Sequence[AssignedDemonstration]] = ()


class RowResult(NamedTuple):
    """How one task on a row went. It has no rewards if its prompt was too long."""

    part: str
    row: int  # its index
    epoch: int
    iteration: int
    rewards: Sequence[float] = ()
    tries: int = 0
    solved: int = 0
    length: float = 0.0


class TrainBatch(NamedTuple):
    """An iteration's groups with their advantages, and what was left out on the way."""

    groups: list[SampledGroup]
    advantages: list[list[Advantage]]  # for each group's episodes
    after: Progress  # once it has been trained on
    too_long: int  # rows passed over
    replaced: list[GroupSummary]  # by dynamic sampling
    skipped: int  # rows that `prompt_selection` didn't choose
    screens: list[GroupSummary]  # of rows that later batches may have
    results: list[RowResult]  # for the rows' records

    @classmethod
    def of_warm_up(cls, before: Progress) -> "TrainBatch":
        """Makes a batch with no groups. Its demonstrations follow from its iteration."""
        return cls([], [], before._replace(iteration=before.iteration + 1), 0, [], 0, [], [])

    @property
    def summaries(self) -> list[GroupSummary]:
        """Lists every group that was sampled for it, trained or replaced."""
        return [group.summary for group in self.groups] + self.replaced
