"""The records that pass between the driver and the learners in one iteration."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch

from env_runners.group_summary import GroupSummary
from env_runners.models.experts import on_experts
from env_runners.models.loading import ModelSpec
from env_runners.prompts.chat import Context
from env_runners.records import Task
from env_runners.weight_sync.chunks import Chunk
from learner.core.objective.losses import Objective
from learner.settings.validation import Settings
from rewards.base.errors import InputError

Shapes = dict[str, list[int]]  # of the trained parameters, by name
# An episode's; or each of its turns'; or each of its tokens', reply after reply.
Advantage = float | tuple[float, ...] | np.ndarray


class PartCursor(TypedDict):
    cursor: int  # among its own tasks
    credit: float  # towards its next one


PartCursors = dict[str, PartCursor]


class Progress(NamedTuple):
    """Where a run stands. Seeds and the learning rate follow from this and the settings."""

    iteration: int = 0  # how many are finished, which is also the weights' version
    cursor: int = 0  # the first task that hasn't been trained on
    num_tokens: int = 0
    parts: PartCursors | None = None  # of a mixture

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


class LearnerAssignment(NamedTuple):
    """The episodes that one learner is to fetch and train on, by optimizer step."""

    minibatches: Sequence[Sequence[AssignedEpisodes]]
    learning_rates: Sequence[float] = ()
    version: int = 0


class TrainBatch(NamedTuple):
    """An iteration's groups with their advantages, and what was left out on the way."""
    groups: list[SampledGroup]
    advantages: list[list[Advantage]]  # for each group's episodes
    after: Progress  # once it has been trained on
    too_long: int  # rows passed over
    replaced: list[GroupSummary]  # by dynamic sampling

    @property
    def summaries(self) -> list[GroupSummary]:
        """Lists every group that was sampled for it, trained or replaced."""
        return [group.summary for group in self.groups] + self.replaced


@dataclass(frozen=True)
class Snapshot:
    """A whole state that learners can be brought to: weights, Adam's state and progress."""

    origin: str
    progress: Progress
    shapes: Shapes
    chunks: Callable[[], Iterable[Chunk]]

    def check_shapes(self, ours: Shapes) -> None:
        theirs = self.shapes
        if not any(map(on_experts, theirs)):  # Those then start afresh, and change nothing yet.
            ours = {name: shape for name, shape in ours.items() if not on_experts(name)}
        if odd := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise InputError(
                f"The state in {self.origin} is of another model: {odd[0]} is "
                f"{theirs.get(odd[0], 'absent')} there and {ours.get(odd[0], 'absent')} here. Use "
                "its model_id and its LoRA keys."
            )


class LearnerSpec(NamedTuple):
    """The keys, and what the plan has worked out from them."""

    settings: Settings  # without the user's objects
    model: ModelSpec
    objective: Objective
    pictured: Sequence[Context]  # prompts for the start-up probe, if the run has images
    sharded: bool
    max_tokens: int
    recomputes: bool
    offloads: bool  # Adam's state, between updates
    offloads_frozen: bool  # the frozen weights, likewise
    shares_gpu: bool
    threads: int
    teacher: ModelSpec | None = None


class LearnerInfo(NamedTuple):
    note: str | None  # why the model isn't on the fastest path, if it isn't
    dtype: torch.dtype
    shapes: Shapes
