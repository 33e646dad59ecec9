"""Draws the next token, the way vLLM does: temperature, then min-p, top-k and top-p."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from env_runners.models.token_masks import exp_excluded_
from env_runners.records import Sampling

SECTION = 256


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return the log-probs [B, V] that tokens are drawn by."""
    scaled = logits.float() / sampling.temperature if sampling.temperature not in (0, 1) else logits
    return _filter(scaled.float(), sampling).log_softmax(-1)


def draw(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Sample tokens [B], with log-probs, from logits [B, V] and uniforms [B] in [0, 1)."""
    logprobs = distribution(logits, sampling)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        # First a section of the vocabulary, then a token in it: no sum runs along the whole row.
        padding = -logprobs.shape[1] % SECTION
        padded = pad(logprobs, (0, padding), value=-torch.inf)
        sections = exp_excluded_(padded).unflatten(1, (-1, SECTION))
        if not (totals := sections.sum(-1)).isfinite().all():
            raise RuntimeError("The model's logits aren't finite. If training diverged, lower lr.")
        section, within = _locate(totals, uniforms[:, None])
        chosen = sections.take_along_dim(section[:, :, None], 1)[:, 0]
        tokens = section * SECTION + _locate(chosen, within)[0]
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _locate(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Invert each row's CDF: return the index that its share falls in, and how far into it."""
    # In fp32 the running sum would round rare tokens away.
    edges = pad(masses.cumsum(-1, dtype=torch.float64), (1, 0))
    point = shares * edges[:, -1:]
    index = torch.searchsorted(edges, point, right=True) - 1
    low, high = edges.gather(1, index), edges.gather(1, index + 1)
    return index, (point - low) / (high - low)


def _filter(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.min_p > 0:
        relative = (logits - logits.amax(-1, keepdim=True)).exp()
        logits = logits.masked_fill(relative < sampling.min_p, -torch.inf)
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(-1, descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
