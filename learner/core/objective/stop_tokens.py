"""Compares a student and a teacher on whether they stop, whichever token each stops with."""

from typing import NamedTuple

import torch
from torch import Tensor

from env_runners.models.token_masks import TokenMasks
from learner.core.samples import Likelihoods, MicroBatch


class StopTokens(NamedTuple):
    """The ids that end each model's reply."""

    student: frozenset[int]
    teacher: frozenset[int]

    def mark(self, batch: MicroBatch, for_teacher: bool, vocabulary: int) -> None:
        """Adds the columns that make a model score stopping, wherever the student stopped."""
        ids = self.student | self.teacher if for_teacher else self.student
        own = torch.tensor(sorted(self.student), dtype=torch.int64)
        batch["stops"] = torch.isin(batch["targets"], own).nonzero()[:, 0]
        batch["stop_ids"] = own.new_tensor(sorted(token for token in ids if token < vocabulary))

    def for_teacher(self, logprobs: Tensor, scores: Likelihoods, batch: MicroBatch) -> Tensor:
        """Pools the teacher's stop tokens, and forbids the student to write one and go on."""
        logprobs = pooled(logprobs, scores, batch)
        for token in self.teacher - self.student:
            logprobs = logprobs.masked_fill(batch["targets"] == token, -torch.inf)
        return logprobs


def with_stop_rows(batch: MicroBatch) -> tuple[Tensor, Tensor, TokenMasks | None]:
    """The batch's rows, targets and masks, followed by each stop's with every stop token."""
    if "stops" not in batch:
        return batch["rows"], batch["targets"], batch.get("masks")
    stops, ids, masks = batch["stops"], batch["stop_ids"], batch.get("masks")

    def extended(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows[stops, None].expand(-1, len(ids)).flatten()])

    targets = torch.cat([batch["targets"], ids.repeat(len(stops))])
    return extended(batch["rows"]), targets, masks and masks._replace(rows=extended(masks.rows))


def split_off_stops(scores: Likelihoods, batch: MicroBatch) -> Likelihoods:
    """Separates the scores of `with_stop_rows` into the tokens' own and those of stopping."""
    if "stops" not in batch:
        return scores
    count, shape = len(batch["targets"]), (len(batch["stops"]), len(batch["stop_ids"]))
    # A filter keeps whichever token is scored, so together they may come to more than 1.
    stopping = scores.logprobs[count:].detach().view(shape).logsumexp(1).clamp(max=0.0)
    rerouted = None if scores.rerouted is None else scores.rerouted[:count]
    return Likelihoods(scores.logprobs[:count], scores.entropy[:count], rerouted, stopping)


def pooled(logprobs: Tensor, scores: Likelihoods, batch: MicroBatch) -> Tensor:
    """Replaces each stop token's log-prob with that of stopping by any token."""
    if scores.stopping is None:
        return logprobs
    return logprobs.index_put((batch["stops"],), scores.stopping)
