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
        ("variance", "f4"),  # within a group, so that what the model has learned since isn't in it
        ("length", "f4"),  # the mean of its latest completions, in tokens
        ("epoch", "u4"),  # the pass that last saw it, from 1
        ("iteration", "u4"),  # and the iteration that did
    ]
)
STORED = np.dtype([("index", "u4"), *RECORD.descr])
# The model moves on, so a row's earlier rewards count as this many groups at most.
KEPT_GROUPS, KEPT_GROUPS_AFTER_A_CHANGE = 3, 0.5
LARGEST = 1e18  # of rewards, so that their variance fits in fp32
SAME_VARIANCE = 4  # the ratio within which two groups' variances show no change


class RowHistory:
    """A record of 32 bytes for each row, by part. Parts without a dataset have none."""

    def __init__(self, sizes: Mapping[str, int], group_size: int) -> None:
        self.records = {part: np.zeros(size, RECORD) for part, size in sizes.items()}
        self._group_size = group_size

    def add(self, results: Iterable[RowResult]) -> None:
        for result in results:
            records = self.records[result.part]
            tries, solved, samples, mean, variance, length, epoch, _ = records.item(result.row)
            rewards = [max(-LARGEST, min(reward, LARGEST)) for reward in result.rewards]
            if len(rewards) > 1:
                own_mean = fmean(rewards)
                own = sum((reward - own_mean) ** 2 for reward in rewards) / (len(rewards) - 1)
                agrees = max(own, variance) <= SAME_VARIANCE * min(own, variance)
                kept = self._group_size * (KEPT_GROUPS if agrees else KEPT_GROUPS_AFTER_A_CHANGE)
                samples = min(samples, kept) + len(rewards)
                mean += (own_mean - mean) * len(rewards) / samples
                variance += (own - variance) * len(rewards) / samples
            counts = tries + result.tries, solved + result.solved
            latest = result.length or length, max(epoch, result.epoch), result.iteration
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
