"""What a run has seen of each training row: its rewards, passes and lengths."""

from collections.abc import Iterable, Mapping
from statistics import fmean

import numpy as np

from learner.records import RowResult, StoredRecords

RECORD = np.dtype(
    [
        ("tries", "u4"),  # completions that were graded, in the whole run
        ("solved", "u4"),  # how many of them passed
        ("samples", "f4"),  # how many recent rewards the next two stand for
        ("mean", "f4"),
        ("variance", "f4"),
        ("length", "f4"),  # the mean of its latest completions, in tokens
        ("epoch", "u4"),  # the pass that last saw it, from 1
    ]
)
STORED = np.dtype([("index", "u4"), *RECORD.descr])


class RowHistory:
    """A record of 28 bytes for each row, by part. Parts without a dataset have none."""

    def __init__(self, sizes: Mapping[str, int], group_size: int) -> None:
        self.records = {part: np.zeros(size, RECORD) for part, size in sizes.items()}
        self._group_size = group_size

    def add(self, results: Iterable[RowResult]) -> None:
        for result in results:
            records = self.records[result.part]
            tries, solved, samples, mean, variance, length, epoch = records.item(result.row)
            if rewards := result.rewards:
                # Earlier rewards count as one group at most, since the model has moved on.
                earlier = min(samples, self._group_size)
                samples, before = earlier + len(rewards), mean
                mean += (fmean(rewards) - mean) * len(rewards) / samples
                squares = sum((reward - mean) ** 2 for reward in rewards)
                variance = (earlier * (variance + (before - mean) ** 2) + squares) / samples
            counts = tries + result.tries, solved + result.solved
            latest = result.length or length, max(epoch, result.epoch)
            records[result.row] = *counts, samples, mean, variance, *latest

    def as_stored(self) -> StoredRecords:
        """Copies the records of the rows that have been seen, each with its index."""
        stored = {}
        for part, records in self.records.items():
            seen = np.flatnonzero(records["epoch"])
            stored[part] = own = np.empty(len(seen), STORED)
            own["index"] = seen
            for name in RECORD.names or ():
                own[name] = records[name][seen]
        return stored

    def load(self, stored: StoredRecords) -> None:
        """Replaces all records with stored ones of the same rows."""
        self.records = {part: np.zeros(len(own), RECORD) for part, own in self.records.items()}
        for part, own in stored.items():
            self.records[part][own["index"]] = own[list(RECORD.names or ())]
