"""Tells a built-in which completions were cut off, also when a user's function calls it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rewards.records import ScoredCompletion

_group: list[ScoredCompletion] = []  # A worker scores one group at a time.


@contextmanager
def scoring(group: Sequence[ScoredCompletion]) -> Iterator[None]:
    _group[:] = group
    try:
        yield
    finally:
        _group.clear()


def cut_off(texts: Sequence[str]) -> list[bool]:
    """Tell which texts were cut off: the whole group in order, or any of its suffixes."""
    ends = [(one.text.rstrip(), _ends_cut(one)) for one in _group]
    texts = [text.rstrip() for text in texts]
    if len(texts) == len(ends) and all(map(str.endswith, (end for end, _ in ends), texts)):
        return [cut for _, cut in ends]
    whole = {end for end, cut in ends if not cut}
    return [
        text not in whole and any(cut and end.endswith(text) for end, cut in ends) for text in texts
    ]


def _ends_cut(answer: ScoredCompletion) -> bool:
    """Whether the last reply is the cut one. A cut reply is at the limit, so is the longest."""
    lengths = [len(reply) for reply in answer.replies] or [0]
    return answer.cut and lengths[-1] == max(lengths)
