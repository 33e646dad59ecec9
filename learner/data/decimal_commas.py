"""Refuses a table's gold answers where a comma or a point in a number is ambiguous.

A spreadsheet that writes two and a half as `2,5` writes the list of 2 and 5 in the same way, and
nothing in the file tells them apart. So no cell is converted.
"""

import logging
import re
from collections.abc import Iterable, Iterator

from env_runners.prompts.messages import show
from learner.data.columns import fold
from rewards.base.errors import InputError
from rewards.builtin.answer_extraction import marked

logger = logging.getLogger("cohort")

_NUMBER = re.compile(r"\d+(?:[.,]\d+)+")
_TUPLE = re.compile(r"[(\[{][^()\[\]{};]*[)\]}]")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WITH_COMMA = re.compile(r"\d+,\d+|\d{1,3}(?:\.\d{3})+,\d+|\d{1,3}(?:\.\d{3}){2,}")
_WITH_POINT = re.compile(r"\d+\.\d+|\d{1,3}(?:,\d{3})+(?:,\d{3}|\.\d+)")
_ALONE = re.compile(r"[^\w(\[{]*\d[\d., ]*[^\w)\]}]*")  # with at most a sign or a symbol

Record = tuple[int, dict[str, str]]


def without_decimal_commas(
    records: Iterable[Record], delimiter: str, golds: frozenset[str], place: str
) -> Iterator[Record]:
    """Yields the records unchanged, and refuses a gold answer that may have a decimal comma.

    Semicolons and tabs between cells suggest decimal commas. Between commas, `2,5` is ambiguous
    only as a whole gold, in a column that has no decimal point.
    """
    pending: dict[str, InputError] = {}  # by column, until another cell shows its decimal mark
    with_points: set[str] = set()
    passed: dict[str, str] = {}
    for number, record in records:
        for column, cell in record.items():
            if is_gold := fold(column) in golds:
                cell = marked(cell) or cell
                values = _NUMBER.findall(_TUPLE.sub("", cell))
            else:
                values = [cell] if delimiter == ";" and _NUMBER.fullmatch(cell) else []
            for value in values:
                found = f"{place} {number}: the column {show(column)} has {show(value)}"
                if _EITHER_WAY.fullmatch(value):
                    if is_gold and delimiter == ";":
                        pending.setdefault(column, _thousands_or_decimals(found, value))
                elif _WITH_POINT.fullmatch(value):
                    with_points.add(column)
                elif _WITH_COMMA.fullmatch(value):
                    if is_gold and delimiter != ",":
                        raise _number_or_list(found)
                    if is_gold and _ALONE.fullmatch(cell):
                        pending.setdefault(column, _number_or_list(found))
                    passed.setdefault(column, found)
        yield number, record
    for column, error in pending.items():
        if column not in with_points:
            raise error
    for found in passed.values():
        logger.warning("%s, which is passed on as typed, not as a decimal.", found)


def _number_or_list(found: str) -> InputError:
    return InputError(
        f"{found}, which may be one number with a decimal comma, or a list. Write numbers as "
        "1234.5 and lists as 2, 5. To keep it as typed, save the rows as JSON Lines."
    )


def _thousands_or_decimals(found: str, value: str) -> InputError:
    whole, rest = re.split("[.,]", value)
    return InputError(
        f"{found}, which in a file with semicolons may be {whole}{rest} or {whole}.{rest}0. Write "
        "it as one of those, or save the sheet as .xlsx."
    )
