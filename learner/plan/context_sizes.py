"""Which values of `context_parallel_size` can work for a run."""

import math

from learner.plan.memory_estimate import Workload
from rewards.base.errors import InputError


def _obstacle(work: Workload) -> str | None:
    if not work.settings.share_prefixes:
        return "share_prefixes is false"
    for whose, shape in (("model", work.shape), ("teacher", work.teacher)):
        if shape and shape.obstacle:
            return f"the {whose} can't share prefixes ({shape.obstacle})"
    return None


def _divisible(work: Workload) -> int:
    return math.gcd(work.shape.divisible, work.teacher.divisible if work.teacher else 0)


def context_sizes(work: Workload, learners: int) -> list[int]:
    """Returns the sizes that the plan may choose from, in rising order."""
    if (given := work.settings.context_parallel_size) != "auto":
        return [given]
    return _divisors(1 if _obstacle(work) else math.gcd(_divisible(work), max(1, learners)))


def check_context_size(work: Workload) -> None:
    """Refuses a size that was set and can't work."""
    size, learners = work.settings.context_parallel_size, work.settings.num_learners
    if size == "auto" or size == 1:
        return
    if obstacle := _obstacle(work):
        raise InputError(
            f"context_parallel_size is {size}, but only a prefix tree can be split, and "
            f"{obstacle}. Set it to 1."
        )
    divided = {f"the heads of the model{' and the teacher' * bool(work.teacher)}": _divisible(work)}
    if learners != "auto":
        divided[f"num_learners ({learners})"] = max(1, learners)
    if size not in (sizes := _divisors(math.gcd(*divided.values()))):
        raise InputError(
            f"context_parallel_size is {size}, but it must divide {' and '.join(divided)}. "
            f"These sizes can work: {', '.join(map(str, sizes))}."
        )


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
