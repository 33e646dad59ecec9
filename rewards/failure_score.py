"""What a failed completion scores, whether a reward function, an env or an agent failed on it."""

from collections.abc import Collection, Sequence


def with_failure_score(
    scores: Sequence[float | None], failed: Collection[int], weight: float = 1.0
) -> list[float | None]:
    """Set the scores at the indices `failed` to 0, or to the lowest score if that is negative.

    What a failed completion had earned counts towards the lowest, so failing never escapes a
    penalty. Under a negative `weight` the worst score is the highest.
    """
    worst = (max if weight < 0 else min)([0.0, *(score for score in scores if score is not None)])
    return [worst if index in failed else score for index, score in enumerate(scores)]
