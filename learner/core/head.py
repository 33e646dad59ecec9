"""Log-probs and entropy from hidden states, a slice of the vocabulary at a time.

Slicing the vocabulary, not the tokens, writes each row of the head's gradient once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from learner.core.samples import Scores

# Logits held at once: within a CPU's cache, and enough to fill a GPU.
TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
MIN_TILE_WIDTH = 256


class LogitTransform(NamedTuple):
    """What happens between the head's matrix and the softmax, in this order."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, config: Any, temperature: float) -> "LogitTransform":
        """Reads the usual config keys. The start-up probe catches models that use others."""
        scale = getattr(config, "logit_scale", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None), temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            logits.mul_(self.scale / self.softcap).tanh_()
        factor = (self.softcap or self.scale) / self.temperature
        return logits if factor == 1.0 else logits.mul_(factor)

    def slope(self, transformed: Tensor) -> Tensor:
        """The cap's derivative, where there is one."""
        assert self.softcap is not None
        return 1.0 - (transformed * (self.temperature / self.softcap)).square()


class _Tile(NamedTuple):
    columns: slice
    weight: Tensor  # [W, H]
    logits: Tensor  # [N, W] fp32
    column: Tensor  # [N, 1] of the target, where `hit`
    hit: Tensor  # [N, 1]


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Iterator[_Tile]:
    width = TILE_ELEMENTS[hidden.device.type] // max(1, len(hidden))
    width = max(1, width // MIN_TILE_WIDTH) * MIN_TILE_WIDTH
    for start in range(0, len(weight), width):
        columns = slice(start, start + width)
        part = weight[columns].to(hidden.dtype)
        logits = linear(hidden, part, None if bias is None else bias[columns].to(hidden.dtype))
        offsets = targets[:, None] - start
        index = offsets.clamp(0, len(part) - 1)
        yield _Tile(columns, part, transform.apply_(logits.float()), index, index == offsets)


class _TiledHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
    ) -> tuple[Tensor, Tensor]:
        # A running softmax: the largest logit, and sums of exp(logit - top), plain and weighted.
        top = torch.full((len(hidden), 1), -torch.inf, device=hidden.device)
        total, weighted, chosen = torch.zeros(3, len(hidden), 1, device=hidden.device)
        for tile in _tiles(hidden, weight, bias, targets, transform):
            chosen = torch.where(tile.hit, tile.logits.gather(1, tile.column), chosen)
            previous, top = top, torch.maximum(top, tile.logits.amax(1, keepdim=True))
            decay, mass = (previous - top).exp(), (tile.logits - top).exp_()
            total = total * decay + mass.sum(1, keepdim=True)
            weighted = weighted * decay + mass.mul_(tile.logits).sum(1, keepdim=True)
        normaliser = top + total.log()
        entropy = (normaliser - weighted / total)[:, 0]
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser)
        ctx.transform = transform
        ctx.mark_non_differentiable(entropy)
        return (chosen - normaliser)[:, 0], entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser = ctx.saved_tensors
        transform = ctx.transform
        upstream = gradients[0][:, None] * (transform.scale / transform.temperature)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for tile in _tiles(hidden, weight, bias, targets, transform):
            factor = upstream * transform.slope(tile.logits) if transform.softcap else upstream
            grad = tile.logits.sub_(normaliser).exp_()
            grad = grad.scatter_add_(1, tile.column, -tile.hit.float()).mul_(-factor)
            if bias_grad is not None:
                bias_grad[tile.columns] = grad.sum(0)
            grad = grad.to(hidden.dtype)
            hidden_grad += grad @ tile.weight
            if weight_grad is not None:
                weight_grad[tile.columns] = grad.T @ hidden
        return hidden_grad, weight_grad, bias_grad, None, None


def tiled_scores(
    hidden: Tensor, head: torch.nn.Linear, targets: Tensor, transform: LogitTransform
) -> Scores:
    """Scores targets [N] from hidden states [N, H], multiplying in the states' dtype."""
    return Scores(*_TiledHead.apply(hidden, head.weight, head.bias, targets, transform))


def plain_scores(logits: Tensor, targets: Tensor, temperature: float) -> Scores:
    """The same from whole logits [N, V]."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
    return Scores(logprobs.gather(1, targets[:, None])[:, 0], entropy)
