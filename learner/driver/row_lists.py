"""Lists the training rows that were never solved, and those that always were, for the report."""

from itertools import islice
from typing import Any

import numpy as np

from env_runners.prompts.chat import Turn
from env_runners.prompts.messages import text_of
from learner.data.mixture import Mixture
from learner.data.row_history import RowHistory
from rewards.base.secret_masker import hidden

MAX_ROWS = 500  # in each list
MAX_COLUMNS, MAX_CHARACTERS = 6, 300


def row_lists(training: Mixture, history: RowHistory) -> dict[str, Any]:
    """Counts the rows of each kind, and describes those that were tried most."""
    lists: dict[str, Any] = {
        "tried": sum(int(np.count_nonzero(own["tries"])) for own in history.records.values())
    }
    for kind, solved_share in (("never", 0), ("always", 1)):
        total, best = 0, list[tuple[int, str, int]]()
        for part, own in history.records.items():
            tries = own["tries"].astype(np.int64)
            found = np.flatnonzero((tries > 0) & (own["solved"] == solved_share * tries))
            first = found[np.argsort(-tries[found], kind="stable")[:MAX_ROWS]]
            total += len(found)
            best += [(int(tries[index]), part, int(index)) for index in first]
        best.sort(key=lambda one: -one[0])
        lists[kind] = {"count": total, "rows": [_row(training, *one) for one in best[:MAX_ROWS]]}
    return lists


def _row(training: Mixture, tries: int, part: str, index: int) -> dict[str, Any]:
    row = training.sources[part].rows[index]
    prompt = "".join(map(text_of, Turn(row.prompt).messages[-1:]))
    others = ((k, v) for k, v in row.columns.items() if v is not None and str(v) != prompt)
    return {
        "part": part if training.weights else "",
        "row": hidden(row.origin),
        "prompt": _tail(prompt),
        "columns": {hidden(name): _tail(str(value)) for name, value in islice(others, MAX_COLUMNS)},
        "tries": tries,
    }


def _tail(text: str) -> str:
    """The end of a text, where the question or the answer stands."""
    text = hidden(text)  # before it is cut, since part of a secret wouldn't be recognised
    return text if len(text) <= MAX_CHARACTERS else f"…{text[-MAX_CHARACTERS:]}"
