"""Log-probs and entropy from hidden states, a slice of the vocabulary at a time.

Slicing the vocabulary, not the tokens, writes each row of the head's gradient once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import nll_loss
from torch.utils.checkpoint import checkpoint

from env_runners.models.cpu_matmul import linear, matmul
from env_runners.models.families import LOGIT_CAPS, family
from env_runners.models.token_masks import TokenMasks, exp_excluded_
from learner.core.forward import compiling
from learner.core.objective.top_p_filter import Cutoff, TokenFilter, rows_at_once
from learner.core.samples import Likelihoods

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
        """Reads a model's config. The start-up probe catches a model that does something else."""
        caps = (getattr(config, key, None) for key in LOGIT_CAPS)
        return cls(family(config).logit_scale(config), next(filter(None, caps), None), temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            logits.mul_(self.scale / self.softcap).tanh_()
        factor = (self.softcap or self.scale) / self.temperature
        return logits if factor == 1.0 else logits.mul_(factor)

    def slope(self, transformed: Tensor) -> Tensor:
        """The soft cap's derivative."""
        assert self.softcap is not None
        return 1.0 - (transformed * (self.temperature / self.softcap)).square()


class _Tile(NamedTuple):
    """W rows of the head's matrix."""

    weight: Tensor  # [W, H]
    bias: Tensor | None
    targets: Tensor  # [N, 1] counted from the tile's first row
    masks: TokenMasks | None

    def exp_(self, values: Tensor) -> Tensor:
        return values.exp_() if self.masks is None else exp_excluded_(values)

    def product(self, hidden: Tensor, transform: LogitTransform, first: int = 0) -> Tensor:
        """The logits of `hidden`, which are the states from number `first` on."""
        logits = transform.apply_(linear(hidden, self.weight, self.bias).float())
        if self.masks is None:
            return logits
        return self.masks._replace(rows=self.masks.rows[first : first + len(hidden)]).apply_(logits)

    def logits(
        self, hidden: Tensor, transform: LogitTransform, rows: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns fp32 logits [N, W], each target's column, and whether it is in this tile."""
        column = self.targets.clamp(0, self.weight.shape[0] - 1)
        if rows is None:
            logits = self.product(hidden, transform)
        else:
            parts = enumerate(hidden.split(rows))
            logits = torch.cat([self.product(part, transform, n * rows) for n, part in parts])
        return logits, column, column == self.targets


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, masks: TokenMasks | None
) -> Iterator[tuple[slice, _Tile]]:
    width = TILE_ELEMENTS[hidden.device.type] // max(1, len(hidden))
    width = max(1, width // MIN_TILE_WIDTH) * MIN_TILE_WIDTH
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        # Detached: a compiled kernel would otherwise be specialised on what they are views of.
        part = weight[words].to(hidden.dtype).detach()
        shift = None if bias is None else bias[words].to(hidden.dtype).detach()
        own = masks and masks.columns(start, start + width)
        yield words, _Tile(part, shift, targets[:, None] - start, own)


def _fold(sums: Tensor, hidden: Tensor, tile: _Tile, transform: LogitTransform) -> Tensor:
    """Adds a tile to a running softmax [4, N, 1].

    That is the largest logit, the sums of exp(logit - largest), plain and times the logit, and the
    target's logit.
    """
    previous, total, weighted, chosen = sums.unbind()
    logits, column, hit = tile.logits(hidden, transform)
    top = torch.maximum(previous, logits.amax(1, keepdim=True))
    decay, mass = (previous - top).exp(), tile.exp_(logits - top)
    total = total * decay + mass.sum(1, keepdim=True)
    weighted = weighted * decay + mass.mul_(logits).sum(1, keepdim=True)
    return torch.stack([top, total, weighted, torch.where(hit, logits.gather(1, column), chosen)])


def _filtered(
    hidden: Tensor,
    tiles: list[_Tile],
    targets: Tensor,
    transform: LogitTransform,
    token_filter: TokenFilter,
    rows: int,
) -> list[Tensor]:
    """Returns `Cutoff.scores` and the cutoff, from the whole logits of a few rows at a time.

    The backward pass multiplies the very same blocks. Others could round a logit across the cutoff.
    """
    results = []
    for n, (part, own) in enumerate(zip(hidden.split(rows), targets.split(rows), strict=True)):
        logits = torch.cat([tile.product(part, transform, n * rows) for tile in tiles], 1)
        cutoff = token_filter.cutoff(logits, own)
        results.append((*cutoff.scores(logits, own), *cutoff))
    return [torch.cat(column) for column in zip(*results, strict=True)]


def _logit_gradient(
    upstream: Tensor,
    normaliser: Tensor,
    hidden: Tensor,
    tile: _Tile,
    transform: LogitTransform,
    of_entropy: tuple[Tensor, Tensor] | None = None,  # the gradient from above, and its value
    cutoff: Cutoff | None = None,
    rows: int | None = None,
) -> Tensor:
    logits, column, hit = tile.logits(hidden, transform, rows)
    slope = transform.slope(logits) if transform.softcap else 1.0
    kept = None if cutoff is None else cutoff.kept(logits, column, hit)
    logprobs = logits.sub_(normaliser)
    surplus = None if of_entropy is None else (logprobs + of_entropy[1]) * of_entropy[0]
    odds = tile.exp_(logprobs) if kept is None else tile.exp_(logprobs).mul_(kept)
    bonus = None if surplus is None else surplus.mul_(odds).mul_(slope)
    grad = odds.scatter_add_(1, column, -hit.float()).mul_(-upstream * slope)
    return (grad if bonus is None else grad.sub_(bonus)).to(hidden.dtype)


class _TiledHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        fused: bool,
        token_filter: TokenFilter | None,
        masks: TokenMasks | None,
    ) -> tuple[Tensor, Tensor]:
        tiles = (tile for _, tile in _tiles(hidden, weight, bias, targets, masks))
        if token_filter is None:
            fold = compiling.compiled(_fold) if fused else _fold
            sums = torch.zeros(4, len(hidden), 1, device=hidden.device)
            sums[0].fill_(-torch.inf)
            for tile in tiles:
                sums = fold(sums, hidden.detach(), tile, transform)
            top, total, weighted, chosen = sums[..., 0]
            normaliser = top + total.log()
            logprobs, entropy = chosen - normaliser, normaliser - weighted / total
            ctx.filtering = ()
        else:
            rows = rows_at_once(len(weight), hidden.device)
            normaliser, logprobs, entropy, *cutoff = _filtered(
                hidden.detach(), [*tiles], targets, transform, token_filter, rows
            )
            ctx.filtering = Cutoff(*cutoff), rows
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser[:, None], entropy)
        ctx.transform, ctx.fused, ctx.masks = transform, fused, masks
        ctx.set_materialize_grads(False)  # The entropy's gradient costs only a loss that uses it.
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        transform = ctx.transform
        gradient = compiling.compiled(_logit_gradient) if ctx.fused else _logit_gradient
        factor, (own, bonus) = transform.scale / transform.temperature, gradients
        upstream = torch.zeros_like(normaliser) if own is None else own[:, None] * factor
        of_entropy = None if bonus is None else (bonus[:, None] * factor, entropy.detach()[:, None])
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, tile in _tiles(hidden, weight, bias, targets, ctx.masks):
            grad = gradient(
                upstream, normaliser, hidden.detach(), tile, transform, of_entropy, *ctx.filtering
            )
            hidden_grad += matmul(grad, tile.weight)
            if weight_grad is not None:
                weight_grad[words] = matmul(grad.T, hidden)
            if bias_grad is not None:
                bias_grad[words] = grad.sum(0, dtype=torch.float32)
        return hidden_grad, weight_grad, bias_grad, None, None, None, None, None


def tiled_scores(
    hidden: Tensor,
    head: torch.nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    fused: bool = False,
    token_filter: TokenFilter | None = None,
    masks: TokenMasks | None = None,
) -> Likelihoods:
    """Scores targets [N] from hidden states [N, H], multiplying in the states' dtype."""
    # Lengths 0 and 1 would each be compiled for on their own. A fused kernel rounds in its own way.
    options = transform, fused and len(hidden) > 1 and token_filter is None, token_filter, masks
    return Likelihoods(*_TiledHead.apply(hidden, head.weight, head.bias, targets, *options))


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)  # A model may mask with -inf.


def _plain_filtered(
    logits: Tensor, targets: Tensor, temperature: float, token_filter: TokenFilter
) -> tuple[Tensor, Tensor]:
    logits = logits.float() / temperature
    return token_filter.cutoff(logits.detach(), targets).scores(logits, targets)[1:]


def plain_scores(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    token_filter: TokenFilter | None = None,
    masks: TokenMasks | None = None,
) -> Likelihoods:
    """Scores targets [N] from whole logits [N, V]."""
    if masks is not None:
        logits = masks.apply_(logits.to(torch.float32, copy=True))
    if token_filter is not None:
        rows = rows_at_once(logits.shape[1], logits.device)
        parts = [
            checkpoint(_plain_filtered, *part, temperature, token_filter, use_reentrant=False)
            for part in zip(logits.split(rows), targets.split(rows), strict=True)
        ]
        return Likelihoods(*map(torch.cat, zip(*parts, strict=True)))
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropy = checkpoint(_entropy, logprobs, use_reentrant=False)  # which keeps nothing more
    return Likelihoods(-nll_loss(logprobs, targets, reduction="none"), entropy)
