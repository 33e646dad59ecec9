"""Has the runners tokenise the prompts that may be too long, once for each row."""

from collections import defaultdict

from env_runners.runner import GRPOEnvRunner
from learner.data.task_stream import TaskSource
from learner.driver.runner_group import GRPORunnerGroup

ROWS_A_CALL = 256
MAX_CALLS = 16  # at once


class PromptLengths:
    def __init__(self, runners: GRPORunnerGroup) -> None:
        self._runners = runners
        self._known: dict[str, dict[int, int | None]] = defaultdict(dict)  # by part and row

    def __call__(self, source: TaskSource, number: int) -> int:
        """The tokens of a task's prompt. The rows of the next tasks are measured with it."""
        known, index = self._known[source.part], source.index(number)
        if index not in known and self._runners.local_env_runner is None:
            self._measure(source, number)
        # A row that no runner could measure raises its error here, when its turn has come.
        return known.get(index) or source.prompt_length(source.rows[index])

    def _measure(self, source: TaskSource, first: int) -> None:
        known, slots = self._known[source.part], self._runners.slots[:MAX_CALLS]
        ahead = source.indices(first, first + ROWS_A_CALL * len(slots)).tolist()
        wanted = [index for index in dict.fromkeys(ahead) if index not in known]
        rows = {index: row for index in wanted if (row := source.to_measure(index))}
        shares = {slot: [*rows][n :: len(slots)] for n, slot in enumerate(slots)}
        asked = {s: (source.part, [rows[i] for i in own]) for s, own in shares.items() if own}
        known |= dict.fromkeys(wanted)
        for slot, lengths in self._runners.call(GRPOEnvRunner.prompt_lengths, asked).items():
            known |= zip(shares[slot], lengths, strict=True)
