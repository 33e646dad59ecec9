"""Checks that `teacher_hint` names a column of text that the student doesn't see."""

from collections.abc import Collection

from learner.data.columns import fold
from learner.data.task_stream import TaskSource
from learner.monitoring.logs import logger
from rewards.base.errors import InputError, suggestion

IN_THE_PROMPT = ("prompt", "question", "image", "images", "tools", "chat_template_kwargs")


def hint_column(name: str | None, columns: Collection[str]) -> str | None:
    """Finds the column, whose name a dataset's reader may have put in lower case."""
    return next((own for own in (name, name and fold(name)) if own in columns), None)


def check_hints(name: str, sources: Collection[TaskSource]) -> None:
    if fold(name) in IN_THE_PROMPT:
        raise InputError(f"teacher_hint is {name!r}, which the student sees too. Name another.")
    if not any(source.hint_column for source in sources):
        names = [column for source in sources for column in source.rows.column_names]
        raise InputError(
            f"teacher_hint is {name!r}, but the columns of dataset are "
            f"{', '.join(names) or 'none'}.{suggestion(name, names)}"
        )
    hinted = [bool(one.hint(one.rows[n])) for one in sources for n in range(len(one.rows))]
    if not any(hinted):
        raise InputError(f"teacher_hint: the column {name!r} is empty in every row. Fill it in.")
    if lacking := hinted.count(False):
        logger.info(f"teacher_hint: {lacking:,} of {len(hinted):,} rows have no {name}.")
