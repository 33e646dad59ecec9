"""The baseline for the update: a plain PyTorch loop over padded batches, with none of our code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from learner.core.samples import Sample


def padded_update(
    model: Any,
    optimizer: torch.optim.Optimizer,
    samples: Sequence[Sample],
    max_tokens: int,
    dtype: torch.dtype,
    whole_logits: bool = False,
) -> None:
    """Takes one optimizer step. It pads on the right, so that attention needs no mask.

    It projects only completions. With `whole_logits` it projects every position, as TRL does.
    """
    rows, device = max(1, max_tokens // max(len(s.inputs) for s in samples)), model.device
    for start in range(0, len(samples), rows):
        part = samples[start : start + rows]
        ids = pad_sequence([torch.from_numpy(s.ids) for s in part], batch_first=True)
        factors = torch.zeros(ids.shape)
        for row, sample in enumerate(part):
            factors[row, sample.trained] = torch.from_numpy(
                sample.advantages * sample.weights
            ).float()
        row, column = (index.to(device) for index in factors.nonzero(as_tuple=True))
        ids, factors = ids.to(device), factors.to(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            hidden = model.base_model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
            chosen = row, column - 1
            logits = (
                model.lm_head(hidden)[chosen] if whole_logits else model.lm_head(hidden[chosen])
            )
            logprobs = -torch.nn.functional.cross_entropy(
                logits, ids[row, column], reduction="none"
            )
        ratio = (logprobs - logprobs.detach()).exp()
        (-ratio * factors[row, column]).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
