"""The update's records: samples, micro-batches and their log-probs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
from torch import Tensor

from env_runners.models.expert_routing import NO_ROUTES, Routes
from env_runners.models.token_masks import Mask, TokenMasks
from env_runners.prompts.image_inputs import ImageInputs


@dataclass(frozen=True)
class Sample:
    """One token path, with all that depends on the rest of the batch already worked out."""

    ids: np.ndarray  # [L]
    trained: np.ndarray  # [N] indices into `ids`, each at least 1
    sampler_logprobs: np.ndarray  # [N]
    fresh: np.ndarray  # [N] whether the weights being trained sampled the token
    advantages: np.ndarray  # [N]
    weights: np.ndarray  # [N] what each token's loss is multiplied by: one over its divisor
    group: int = 0
    reward: float = 0.0
    visual: ImageInputs | None = None
    routes: Routes = NO_ROUTES  # of its inputs, where the engine gave them
    share: float = 0.0  # of each of its tokens in a mean over the optimizer step's
    hinted: "Sample | None" = None  # the same trained tokens, as a teacher with a hint reads them
    masks: Sequence[Mask] = ()  # [N] what a grammar allowed, if there was any

    @classmethod
    def untrained(cls, ids: np.ndarray, first: int, visual: ImageInputs | None = None) -> "Sample":
        """Makes a sample that adds no loss, to score the tokens from index `first` on."""
        trained = np.arange(first, len(ids))
        zeros = np.zeros(len(trained))
        return cls(ids, trained, zeros, zeros.astype(bool), zeros, zeros, visual=visual)

    @classmethod
    def demonstrated(
        cls, ids: np.ndarray, trained: np.ndarray, weight: float, visual: ImageInputs | None = None
    ) -> "Sample":
        """Makes a sample that nobody sampled, whose tokens have an advantage of 1."""
        zeros, ones = np.zeros(len(trained)), np.ones(len(trained))
        return cls(ids, trained, zeros, zeros.astype(bool), ones, weight * ones, visual=visual)

    @property
    def inputs(self) -> np.ndarray:
        """The ids that the model reads. The last one is only ever a target."""
        return self.ids[:-1]

    @cached_property
    def keys(self) -> np.ndarray:
        """What prefixes are matched on: each token's content, and its route if it has one."""
        if not self.routes:
            return self.contents
        choices = np.concatenate(self.routes).reshape(len(self.inputs), -1)
        factors = np.random.default_rng(0).integers(1 << 62, size=choices.shape[1])
        return self.contents + choices @ factors  # a hash, which wraps around

    @property
    def contents(self) -> np.ndarray:
        """The input ids, with each image's hash in place of its first token."""
        if self.visual is None:
            return self.inputs
        keys = self.inputs.copy()
        keys[list(self.visual.starts)] = [-1 - picture.key for picture in self.visual.pictures]
        return keys


class MicroBatch(TypedDict):
    """S samples with N trained tokens in all."""

    rewards: Tensor  # [S]
    obs: dict[str, Any]  # the model's keyword arguments
    rows: Tensor  # [N] which of the model's flattened outputs predicts each token
    targets: Tensor  # [N]
    sample: Tensor  # [N] which sample each token is from
    advantages: Tensor  # [N]
    weights: Tensor  # [N]
    sampler_logprobs: Tensor  # [N]
    fresh: Tensor  # [N]
    shares: Tensor  # [S]
    routes: NotRequired[Tensor]  # [the model's flattened inputs, layers with experts, K]
    masks: NotRequired[TokenMasks]  # of the N tokens
    own_rows: NotRequired[Tensor]  # which rows this rank scores, where ranks share the tokens
    old_logprobs: NotRequired[Tensor]  # [N] absent while the weights haven't moved
    reference_logprobs: NotRequired[Tensor]  # [N]
    teacher_logprobs: NotRequired[Tensor]  # [N]
    demonstrated: NotRequired[bool]  # whether its samples are demonstrations
    stops: NotRequired[Tensor]  # [M] which trained tokens end a reply, where there is a teacher
    stop_ids: NotRequired[Tensor]  # [K] the tokens that count as stopping


def without_routes(batch: MicroBatch) -> MicroBatch:
    """Drops the routes, for another model than the sampler's, which chooses its own experts."""
    return cast(MicroBatch, {name: column for name, column in batch.items() if name != "routes"})


class Likelihoods(NamedTuple):
    logprobs: Tensor  # [N]
    entropy: Tensor  # [N]
    rerouted: Tensor | None = None  # [N] whether the model itself would have chosen other experts
    stopping: Tensor | None = None  # [M] the log-prob of any of `stop_ids`, at each of `stops`
