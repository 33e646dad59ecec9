"""What a learner is built from, and what it reports once it is built."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from env_runners.models.loading import ModelSpec
from env_runners.prompts.chat import Context
from env_runners.prompts.demonstrations import DemonstrationEncoder
from learner.core.objective.losses import Objective
from learner.records import Shapes
from learner.settings.validation import Settings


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
    encoder: DemonstrationEncoder | None = None
    warm_up: int = 0  # iterations
    sends_deltas: bool = False
    context_sizes: Sequence[int] = (1,)  # the planned one, and those that a redo may go on to

    @property
    def has_warmed_reference(self) -> bool:
        return bool(self.warm_up and self.settings.has_reference)


class LearnerInfo(NamedTuple):
    note: str | None  # why the model isn't on the fastest path, if it isn't
    dtype: torch.dtype
    shapes: Shapes
    splits: bool  # whether all its models are on the prefix tree, whose tokens ranks can share
