"""Which tokens min-p, top-k and top-p leave, in that order, as the engines apply them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A filter needs whole rows of logits. This many are filtered at once.
CHUNK_ELEMENTS = {"cpu": 2**22, "cuda": 2**25}
BYTES_PER_ELEMENT = 44  # at the most, which is while a GPU sorts them


def rows_at_once(vocabulary: int, device: torch.device) -> int:
    return max(1, CHUNK_ELEMENTS[device.type] // vocabulary)


class Cutoff(NamedTuple):
    """What is left of each row, besides its sampled token. Both are [N, 1]."""

    floor: Tensor  # the lowest logit
    share: Tensor  # of the tokens that tie at it

    def kept(self, logits: Tensor, column: Tensor, hit: Tensor | None = None) -> Tensor:
        """How much each of logits [N, W] counts. The sampled token is at `column`, where `hit`.

        Which tied tokens an engine kept is unknown, but their mass is the same either way.
        """
        kept = torch.where(logits == self.floor, self.share, logits > self.floor)
        own = torch.ones_like(self.share)
        return kept.scatter_(
            1, column, own if hit is None else own.where(hit, kept.gather(1, column))
        )

    def scores(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The normaliser, the target's log-prob and the entropy, from whole rows [N, V]."""
        top = logits.detach().amax(1, keepdim=True)
        shifted = (logits - top).clamp(min=-1e4)  # A model may mask with -inf.
        mass = shifted.exp() * self.kept(logits.detach(), targets[:, None])
        total = mass.sum(1)
        logprobs = shifted.gather(1, targets[:, None])[:, 0] - total.log()
        return top[:, 0] + total.log(), logprobs, total.log() - (mass * shifted).sum(1) / total


class TokenFilter(NamedTuple):
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    splits_ties: bool = False  # whether top-k keeps exactly k, or also all that tie with the last

    @classmethod
    def of(cls, settings: Any, splits_ties: bool = False) -> "TokenFilter | None":
        """Reads a run's settings. Returns None if they filter nothing."""
        own = cls(settings.top_p, settings.top_k or 0, settings.min_p or 0.0)
        return None if own == cls() else own._replace(splits_ties=splits_ties)

    @torch.no_grad()
    def cutoff(self, logits: Tensor, targets: Tensor) -> Cutoff:
        """Finds each row's cutoff, for logits [N, V] after the temperature.

        The sampled token is ranked first. That changes nothing if it would be kept anyway. If
        rounding or a tie has put it outside, it takes the last one's place: adding it to them
        would bias the ratio below 1.
        """
        own, top = logits.gather(1, targets[:, None]), logits.amax(1, keepdim=True)
        floor = top + (math.log(self.min_p) if self.min_p else -math.inf)
        k = self.top_k if self.top_k < logits.shape[1] else 0
        if k and not self.splits_ties:
            last = logits.topk(k).values[:, -2:]
            floor = floor.maximum(last[:, -1:].where(own >= last[:, -1:], last[:, :1]))
            k = 0
        if not k and self.top_p == 1:
            return Cutoff(floor, torch.ones_like(floor))

        others = logits.scatter(1, targets[:, None], -math.inf)
        rising = others.topk(k).values.flip(1) if k else _sorted(others)
        kept = rising >= floor
        kept[:, 0].zero_()  # the sampled token's own place
        if self.top_p < 1:
            below = (rising - top).exp_().mul_(kept).cumsum_(1)
            kept &= below > (1 - self.top_p) * (below[:, -1:] + (own - top).exp())
        floor = rising.where(kept, math.inf).amin(1, keepdim=True)
        tied = (others == floor).sum(1, keepdim=True).clamp(min=1)
        return Cutoff(floor, (kept & (rising == floor)).sum(1, keepdim=True) / tied)


def _sorted(logits: Tensor) -> Tensor:
    """Sorts each row. torch's sort also works out the indices, and on a CPU isn't vectorised."""
    return torch.from_numpy(np.sort(logits.numpy())) if logits.is_cpu else logits.sort().values
