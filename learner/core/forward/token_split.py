"""Context parallelism after DeepSpeed-Ulysses: each rank computes one stretch of a tree's tokens.

Wherever tokens meet, the ranks exchange them for heads. Each then has every token for some of the
heads, so the tree's mask and recurrence stay whole.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_map

from learner.core.parallel.context_parallel import exchange, group_of
from learner.core.samples import Likelihoods


def _constant(number: int) -> Any:
    """Has a compiled graph take a number as fixed, where it would be a symbol."""
    return guard_scalar(number)


class TokenSplit(NamedTuple):
    """This rank's place among those that share a tree, whose length `size` divides."""

    rank: int = 0
    size: int = 1

    def own(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's tokens, heads or channels."""
        return (
            whole
            if self.size == 1
            else whole.chunk(_constant(self.size), dim)[_constant(self.rank)]
        )

    def by_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Turns [own tokens, heads, ...] into [all tokens, own heads, ...], in one exchange.

        Key heads that the ranks can't divide are repeated until they can.
        """
        if self.size == 1:
            return tensors
        ranks, tokens, parts = _constant(self.size), len(tensors[0]), []
        for one in tensors:
            copies = ranks // math.gcd(_constant(one.shape[1]), ranks)
            repeated = one[:, :, None].expand(-1, -1, copies, *one.shape[2:])
            parts.append(repeated.reshape(tokens, ranks, -1).transpose(0, 1))
        received = exchange(torch.cat(parts, 2)).flatten(0, 1)
        pieces = received.split([part.shape[2] for part in parts], 1)
        return tuple(
            piece.unflatten(1, (-1, *one.shape[2:])).to(one.dtype).contiguous()
            for piece, one in zip(pieces, tensors, strict=True)
        )

    def by_tokens(self, tensor: Tensor) -> Tensor:
        """Turns [all tokens, own heads, ...] into [own tokens, heads, ...]."""
        if self.size == 1:
            return tensor
        return (
            exchange(tensor.unflatten(0, (_constant(self.size), -1))).transpose(0, 1).flatten(1, 2)
        )

    def forwards(self, model: Any, obs: dict[str, Any]) -> dict[nn.Module, Callable[..., Any]]:
        """Forward passes that narrow a language model's inputs to this rank's tokens.

        A vision tower runs before that, on all the images.
        """
        if self.size == 1:
            return {}
        decoder, positions = model.get_decoder(), obs["position_ids"]
        total, stock = positions.shape[-1], decoder.forward

        def narrow(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.shape[:2] != (1, total):
                return value
            own = self.own(value, 1).clone()
            # With or without images, the backward pass must make the same exchanges.
            needed = own.is_floating_point() and torch.is_grad_enabled()
            return own.requires_grad_() if needed else own

        def forward(*args: Any, **kwargs: Any) -> Any:
            own = {name: narrow(value) for name, value in kwargs.items()}
            own["position_ids"] = self.own(kwargs["position_ids"], -1)
            if levels := kwargs.get("deepstack_visual_embeds"):  # Qwen3-VL's, of image tokens only
                counts = kwargs["visual_pos_masks"].view(self.size, -1).sum(1).tolist()
                own["deepstack_visual_embeds"] = [one.split(counts)[self.rank] for one in levels]
            return stock(*map(narrow, args), **own)

        forwards: dict[nn.Module, Callable[..., Any]] = {decoder: forward}
        rotary = getattr(decoder, "rotary_emb", None)
        if rotary is not None and getattr(rotary, "rope_type", None) in ("dynamic", "longrope"):
            rotate = rotary.forward  # Its frequencies depend on the last position of all.
            forwards[rotary] = lambda hidden, *_, **__: tree_map(
                lambda whole: self.own(whole, 1), rotate(hidden, positions)
            )
        return forwards

    def own_rows(self, rows: Tensor, tokens: int) -> Tensor:
        """Which of `rows` lie in this rank's stretch of a tree of so many tokens."""
        return (rows // (tokens // self.size) == self.rank).nonzero()[:, 0]

    def joined(self, scores: Likelihoods, own_rows: Tensor, total: int) -> Likelihoods:
        """Gives every rank all rows' scores, with gradients for its own.

        So each computes the whole loss, and their gradients add up to that of one.
        """
        whole = scores.logprobs.new_zeros(3, total)
        for row, values in zip(whole, scores[:3], strict=True):
            if values is not None:
                row.index_copy_(0, own_rows, values.detach().to(row.dtype))
        group_of(self.size).sum_(whole)
        logprobs = whole[0].index_copy(0, own_rows, scores.logprobs)
        entropy = whole[1].index_copy(0, own_rows, scores.entropy)
        return Likelihoods(logprobs, entropy, None if scores.rerouted is None else whole[2] > 0)


UNSPLIT = TokenSplit()
