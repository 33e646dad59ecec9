"""A run's demonstrations: which of them are usable, and which make up each batch."""

import hashlib
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from env_runners.prompts.chat import Chat, TooLong
from env_runners.prompts.demonstrations import (
    DemonstrationEncoder,
    EncodedDemonstration,
    first_prompt,
)
from env_runners.prompts.image_loading import read_image
from env_runners.prompts.row_records import Row
from learner.data.rows import Rows
from learner.data.task_stream import permutation
from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context

KEY = "demonstrations"


def prompts_of(rows: Rows, chat: Chat) -> Iterator[Row]:
    """Yields each first prompt as a dataset would have it, without the run's system prompt."""
    system = {"role": "system", "content": chat.system_prompt}
    for row in (first_prompt(rows[index]) for index in range(len(rows))):
        yield replace(row, prompt=row.prompt[1:]) if row.prompt[0] == system else row


class Demonstrations:
    """Encodes every row once, to check and measure it. Learners encode their own batches again.

    Batch `n` is of an endless series of shuffled epochs, so a run resumes from its iteration alone.
    """

    def __init__(
        self, rows: Rows, chat: Chat, settings: Settings, limit: int, held_out: Collection[int]
    ) -> None:
        self.rows, self.limit, self.encoder = rows, limit, DemonstrationEncoder(chat)
        self._batch_size = settings.demonstration_batch_size
        self.held_out = len(held_out)
        self.too_long: list[int] = []
        # In tokens, and 0 for a row that is passed over.
        self.lengths, self.trained, self.longest_replies = np.zeros((3, len(rows)), np.int64)
        for index in (index for index in range(len(rows)) if index not in held_out):
            self._measure(index)
        self.usable = np.flatnonzero(self.lengths)
        if not len(self.usable):
            raise InputError(
                f"{KEY}: none fits in {limit:,} tokens, and none is ever cut. The limit is "
                "max_prompt_length plus max_completion_length, or by default the model's context."
            )
        self._epoch_length = -(-len(self.usable) // self._batch_size)
        self.warm_up = math.ceil(round(settings.demonstration_epochs * self._epoch_length, 6))
        self._order = lru_cache(maxsize=1)(partial(permutation, settings.seed, len(self.usable)))

    def _measure(self, index: int) -> None:
        try:
            context, replies = self.encoded(index)
        except TooLong:
            self.too_long.append(index)
            return
        self.lengths[index], self.trained[index] = len(context.ids), sum(map(len, replies))
        self.longest_replies[index] = max(map(len, replies))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.rows.fingerprint.encode() + self.usable.data).hexdigest()[:32]

    def row(self, index: int) -> Row:
        """A row with its images read, since a learner may not reach their files."""
        row = self.rows[index]
        with error_context(f"{KEY}: {row.origin}"):
            return replace(row, images=tuple(map(read_image, row.images)))

    def encoded(self, index: int) -> EncodedDemonstration:
        row = self.row(index)
        with error_context(f"{KEY}: {row.origin}"):
            return self.encoder.encode(row, self.limit)

    def batch(self, number: int) -> list[int]:
        """The indices of a batch's rows. An epoch's last batch may be short."""
        epoch, place = divmod(number, self._epoch_length)
        chosen = self._order(epoch)[place * self._batch_size :][: self._batch_size]
        return list(self.usable[chosen].tolist())
