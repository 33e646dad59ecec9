"""Tells a task on which nothing works from one that fails now and then."""

import math

from env_runners.episodes.agents.agent_episodes import NEVER_CALLED
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.group_summary import GroupSummary
from rewards.base.errors import InputError

# A streak is as long as both of these: groups, since a bad row fails as a whole, and completions.
SUSPICIOUS = 4, 32
HOPELESS = 16, 64


class FailureStreak:
    """Counts a part's consecutive groups in which every completion failed.

    Failures stop the run only while the part is in doubt: from the start, and after an iteration
    that ends in a suspicious streak, until one completion works.
    """

    def __init__(self, episode_config: EpisodeConfig) -> None:
        self._kind = "agent" if episode_config.agent else "env"
        self._in_doubt, self._has_worked = True, False
        self._silent_groups = 0
        self._groups = self._completions = 0
        self._notes: dict[str, str] = {}  # by their first line

    def add(self, group: GroupSummary) -> None:
        """Raises InputError if nothing works."""
        self.check_calls(group)
        if not group.all_failed:
            self._in_doubt, self._groups, self._completions, self._notes = False, 0, 0, {}
            return
        self._groups += 1
        self._completions += len(group.rewards)
        if group.env_failure:  # An agent may have swallowed the error that explains it.
            self._notes |= {note.partition("\n")[0]: note for note in group.scores.notes}
        if self._in_doubt and self._reaches(*HOPELESS):
            raise InputError("\n".join([self._message(group), *self._notes.values()]))

    def check_calls(self, group: GroupSummary) -> None:
        """Raises InputError if an agent never calls the endpoint: it may be calling a paid one."""
        self._has_worked |= not group.all_failed
        self._silent_groups += group.env_failure.endswith(NEVER_CALLED)
        if self._silent_groups >= SUSPICIOUS[0] and not self._has_worked:
            raise InputError(group.env_failure)

    def end_iteration(self) -> bool:
        """Returns whether more groups must be tried, to find out if anything works."""
        if not self._in_doubt and self._reaches(*SUSPICIOUS):
            self._in_doubt, self._groups, self._completions = True, 0, 0
            return True
        return self._in_doubt and self._groups > 0

    def to_try(self, group_size: int) -> int:
        """Returns how many groups to try next. It doubles, since the first usually decides."""
        if not self._in_doubt:
            return 0
        groups, completions = HOPELESS
        left = max(groups - self._groups, math.ceil((completions - self._completions) / group_size))
        return min(left, max(2, self._groups))

    def _reaches(self, groups: int, completions: int) -> bool:
        return self._groups >= groups and self._completions >= completions

    def _message(self, latest: GroupSummary) -> str:
        counts = latest.scores.failures
        what = f"The {self._kind}"
        if not latest.env_failure:
            what = f"Reward {max(counts, key=counts.__getitem__)}"
        return (
            f"{what} keeps failing: none of the last {self._completions} completions worked. "
            f"The latest: {latest.env_failure or latest.scores.failure}"
        )
