"""How much a pass may hold in memory, and how that shrinks when memory runs out."""

from learner.core.forward.policy import Policy


class OomBackoff:
    """Lasts as long as its learner, so that later updates don't run out in the same way."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = self._planned = max_tokens
        self.longest_fitted = 0  # the tokens of the longest sample that was tried on its own

    def shrink(self, policy: Policy, longest: int, total: int) -> bool:
        """After a failure on samples of so many tokens. False if nothing is left to try."""
        if (tried := min(self.max_tokens, total)) > longest:
            # The longest sample goes whole, so micro-batches smaller than it would save nothing.
            self.max_tokens = max(longest, tried // 2)
        elif policy.layers() and not policy.recomputes:
            policy.recomputes, self.max_tokens = True, self._planned
        else:
            return False
        return True
