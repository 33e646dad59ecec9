"""Predicts numbers from the text of a prompt, by ridge regression on its trigrams of bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from env_runners.prompts.chat import Turn
from env_runners.prompts.messages import text_of
from env_runners.prompts.row_records import Row

END_BYTES = 128  # read from each end of a prompt, where its template shows
BUCKETS = 1021  # a prime
PENALTIES = np.array([0.5, 5.0, np.inf])  # The last gives every prompt the mean.
# How many digits a number has says more about a problem than which they are.
SAME_DIGITS = bytes.maketrans(b"123456789", b"000000000")


def _ends(row: Row) -> bytes:
    last = "".join(map(text_of, Turn(row.prompt).messages[-1:]))
    text = ascii(f"{row.columns.get('data_source') or ''} {last[:END_BYTES]}")[:END_BYTES]
    return (text + ascii(last[-END_BYTES:])[-END_BYTES:]).encode().ljust(2 * END_BYTES)


def trigram_counts(rows: Sequence[Row]) -> np.ndarray:
    """Returns [rows, BUCKETS] counts of hashed trigrams."""
    data = np.frombuffer(b"".join(map(_ends, rows)).translate(SAME_DIGITS), np.uint8)
    text = data.reshape(len(rows), 2 * END_BYTES).astype(np.int32)
    buckets = (text[:, :-2] << 16 | text[:, 1:-1] << 8 | text[:, 2:]) % BUCKETS
    buckets += BUCKETS * np.arange(len(rows))[:, None]
    counts = np.bincount(buckets.ravel(), minlength=len(rows) * BUCKETS).astype(np.float32)
    return np.sqrt(counts).reshape(len(rows), BUCKETS)  # so that no one trigram outweighs the rest


class Ridge(NamedTuple):
    slopes: np.ndarray  # [features, targets]
    intercepts: np.ndarray  # [targets]
    errors: np.ndarray  # [targets] mean squared errors, with each row left out of its own fit

    @classmethod
    def fit(
        cls, features: np.ndarray, targets: np.ndarray, weights: np.ndarray, ages: np.ndarray
    ) -> "Ridge":
        """Fits [N, targets], each with the penalty that predicts left-out rows best.

        The targets drift, so a row says less about a time the further it is from it. `ages` are
        in units over which that falls to 1/e, and predictions are for an age of 0.
        """
        shares, roots = weights / weights.sum(), np.sqrt(weights)[:, None]
        centre, means = (shares @ features).astype(np.float32), shares @ targets
        centred, offsets = (features - centre) * roots.astype(np.float32), (targets - means) * roots
        gram = (centred @ centred.T) * np.exp(-np.abs(ages[:, None] - ages))
        scale = gram.trace() / weights.sum() or 1.0
        values, vectors = np.linalg.eigh(gram / scale)
        rotated, inverses = vectors.T @ offsets, 1 / (values + PENALTIES[:, None])
        errors = []
        for kept in values * inverses:
            leverage = (vectors**2 @ kept) * (1 - shares) + shares
            residuals = offsets - vectors @ (kept[:, None] * rotated)
            errors.append(np.sum((residuals / (1 - leverage[:, None])) ** 2, 0) / weights.sum())
        # A few rows can't show that prompts say nothing, and to be wrong about that costs more.
        handicaps = 1 + 4 * np.arange(len(PENALTIES))[:, None] / len(features)
        best = np.argmin(errors * handicaps, 0)
        duals = vectors @ (inverses[best].T * rotated) * np.exp(-ages)[:, None]
        slopes = centred.T @ duals / scale
        return cls(slopes, means - centre @ slopes, np.min(errors, 0))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.slopes + self.intercepts
