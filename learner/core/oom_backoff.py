"""How much a pass may hold in memory, and how that shrinks when memory runs out."""

from learner.core.forward.policy import Policy


class OomBackoff:
    """A learner's token budget. It outlasts an update, so that later ones don't run out too."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = self._planned = max_tokens
        self.longest_fitted = 0  # the tokens of the longest sample that was tried on its own

    def shrink(self, policy: Policy, longest: int, total: int) -> bool:
        """Halves the budget, or else turns on recomputation. False if neither can help.

        All three count one learner's share of the tokens.
        """
        if (tried := min(self.max_tokens, total)) > longest:
            # The longest sample goes whole, so micro-batches smaller than it would save nothing.
            self.max_tokens = max(longest, tried // 2)
        elif policy.layers() and not policy.recomputes:
            policy.recomputes, self.max_tokens = True, self._planned
        else:
            return False
        return True
