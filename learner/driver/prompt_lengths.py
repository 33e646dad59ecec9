"""Has the runners tokenise the prompts that may be too long, once for each row."""

import numpy as np

from env_runners.runner import GRPOEnvRunner
from learner.data.task_stream import TaskSource
from learner.driver.runner_group import GRPORunnerGroup

ROWS_A_CALL = 256
MAX_CALLS = 16  # at once
UNSEEN, UNMEASURED = 0, -1


class PromptLengths:
    def __init__(self, runners: GRPORunnerGroup) -> None:
        self._runners = runners
        self._known: dict[str, np.ndarray] = {}  # by part and row

    def __call__(self, source: TaskSource, number: int) -> int:
        """The tokens of a task's prompt. The rows of the next tasks are measured with it."""
        if source.part not in self._known:
            self._known[source.part] = np.full(len(source.rows), UNSEEN, np.int32)
        known, index = self._known[source.part], source.index(number)
        if known[index] == UNSEEN and self._runners.local_env_runner is None:
            self._measure(source, number)
        # A row that the runners' template refused raises its error here, when its turn has come.
        return int(known[index]) if known[index] > 0 else source.prompt_length(source.rows[index])

    def _measure(self, source: TaskSource, first: int) -> None:
        known, slots = self._known[source.part], self._runners.slots[:MAX_CALLS]
        ahead = np.unique(source.indices(first, first + ROWS_A_CALL * len(slots)))
        wanted = ahead[known[ahead] == UNSEEN].tolist()
        rows = {index: row for index in wanted if (row := source.to_measure(index))}
        shares = {slot: [*rows][n :: len(slots)] for n, slot in enumerate(slots)}
        asked = {s: (source.part, [rows[i] for i in own]) for s, own in shares.items() if own}
        known[wanted] = UNMEASURED
        for slot, lengths in self._runners.call(GRPOEnvRunner.prompt_lengths, asked).items():
            known[shares[slot]] = [length or UNMEASURED for length in lengths]
