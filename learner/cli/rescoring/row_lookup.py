"""Finds the dataset row of a stored group. Rollouts don't repeat its columns, which may be huge."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from env_runners.episodes.postprocessing import user_text
from env_runners.prompts.chat import Turn
from env_runners.prompts.messages import IMAGE_MARK
from env_runners.prompts.row_records import Row
from learner.data.rows import Rows


class RowLookup:
    """Goes by the prompt, so a row may have moved, and its other columns may have been mended.

    An env or an agent makes its own prompt, so there the whole row must be as it was.
    """

    def __init__(self, rows: Rows, by_prompt: bool) -> None:
        self._rows, self._by_prompt = rows, by_prompt
        self._indices: dict[Hashable, list[int]] = defaultdict(list)
        for index in range(len(rows)):
            row = rows[index]
            for key in [_asked(row.prompt)] if by_prompt else [rows.digest(index), row.origin]:
                self._indices[key].append(index)

    def find(self, group: dict[str, Any]) -> Row | None:
        origin = str(group.get("row"))
        key = _asked(group["prompt"]) if self._by_prompt else group.get("row_digest", origin)
        indices = self._indices.get(key, [])
        rows = [self._rows[index] for index in indices]
        if len({*map(self._rows.digest, indices)}) == 1:
            return rows[0]
        # Rows with one prompt may differ in their answers or images.
        same = [row for row in rows if row.origin == origin]
        same = same or [row for row in rows if row.origin.split()[-1] == origin.split()[-1]]
        return same[0] if len(same) == 1 else None


def _asked(prompt: Any) -> int:
    return hash("".join(user_text(Turn(prompt).messages).replace(IMAGE_MARK, "").split()))
