"""Constrained decoding: follows a request through a compiled grammar, and records each mask."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from env_runners.models.token_masks import FORCED, Mask

_NEVER_UTF8 = re.compile(rb"[\xc0\xc1\xf5-\xff]")
# After these first bytes, the others would spell a surrogate, or a code too long or too large.
_SECOND_BYTES = {
    b"\xe0": bytes(range(0xA0, 0xC0)),
    b"\xed": bytes(range(0x80, 0xA0)),
    b"\xf0": bytes(range(0x90, 0xC0)),
    b"\xf4": bytes(range(0x80, 0x90)),
}


@lru_cache(maxsize=4096)
def _interned(mask: bytes) -> tuple[bytes, bytes]:
    """Return one object for equal masks, which is then sent once, and what to record for it."""
    return mask, FORCED if int.from_bytes(mask).bit_count() == 1 else mask


class WellFormedTokens:
    """Masks that keep a reply valid UTF-8, where xgrammar takes any bytes of the right shape."""

    def __init__(self, tokens: Sequence[bytes], eos_ids: Collection[int]) -> None:
        self._tokens = tokens
        self._usable = self._where(lambda own: not _NEVER_UTF8.search(own))
        self._after = {
            lead: self._usable & self._where(lambda own, second=second: own[:1] in second)  # type: ignore[misc]
            for lead, second in _SECOND_BYTES.items()
        }
        self.only_ends = sum(1 << token for token in eos_ids).to_bytes(
            self._usable.nbytes, "little"
        )

    def _where(self, test: Callable[[bytes], bool]) -> np.ndarray:
        bits = np.pad([*map(test, self._tokens)], (0, -len(self._tokens) % 32))
        return np.packbits(bits, bitorder="little").view(np.int32)

    def after(self, token: int | None) -> np.ndarray:
        return self._after.get(b"" if token is None else self._tokens[token][-1:], self._usable)


class Grammar(NamedTuple):
    compiled: Any  # by xgrammar
    well_formed: WellFormedTokens


class GrammarState:
    """Where one request stands. `masks` has an entry for each token of its completion."""

    def __init__(self, grammar: Grammar, sampled: Sequence[int]) -> None:
        import xgrammar

        self._tokens, self._matcher = grammar.well_formed, xgrammar.GrammarMatcher(grammar.compiled)
        self._last = sampled[-1] if sampled else None
        self._next: tuple[bytes, bytes] | None = None
        self.masks: list[Mask] = [None] * len(sampled)  # From before a pause, they are known.
        self.ended = self.is_stuck = False
        for token in sampled:
            self._matcher.accept_token(token)

    def mask(self) -> bytes:
        """The tokens that may come next. Where the vocabulary has none, the reply must end."""
        if self._next is None:
            usable = self._tokens.after(self._last)
            self._matcher.fill_next_token_bitmask(bits := np.empty_like(usable)[None])
            bits &= usable
            self.is_stuck = not bits.any()
            self._next = _interned(self._tokens.only_ends if self.is_stuck else bits.tobytes())
        return self._next[0]

    def advance(self, token: int) -> None:
        if self._next is None or not (self.is_stuck or self._matcher.accept_token(token)):
            raise RuntimeError(f"The engine sampled token {token}, which the grammar excludes.")
        self.masks.append(self._next[1])
        self._last, self._next = token, None
        self.ended = self.is_stuck or self._matcher.is_terminated()
