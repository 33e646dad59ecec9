"""Reads a sheet of an .xlsx file as the strings that its CSV export holds."""

import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from env_runners.prompts.row_records import Shard
from learner.data.columns import HeaderNames
from learner.data.decimal_commas import without_decimal_commas
from learner.data.number_formats import as_shown
from learner.data.table_headers import HEADER_WITHIN_LINES, Line, filled, is_header, table_records
from rewards.base.errors import InputError, error_context

logger = logging.getLogger("cohort")

MAX_BYTES = 256 << 20  # unpacked, and again as the text of one sheet
MAX_CELLS = 10_000_000  # with the empty ones between them
MAX_ROWS = 1 << 20  # the format's own limit
# A sheet packs about tenfold. Below this many bytes, any ratio unpacks quickly.
_MAX_RATIO, _SMALL = 100, 8 << 20


def read_xlsx(
    path: Path, name: str, names: HeaderNames, choose: Callable[[list[str], list[str]], str]
) -> Shard:
    """Reads the sheet that `choose` picks, given all sheets' names and the likely ones'."""
    try:
        _check_size(path, name)
        # openpyxl warns of the styles and extensions that it would lose on saving.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,  # By its name, it would refuse a file in the Hub's cache.
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
        ):
            every = [sheet.title for sheet in values.worksheets]
            tops = {
                s.title: _first_rows(s) for s in values.worksheets if s.sheet_state == "visible"
            }
            used = [title for title, top in tops.items() if any(map(filled, top))]
            tables = [title for title in used if _header_index(tops[title], names) is not None]
            title = choose(every, tables or used or every[:1])
            place = f"{name} {title} row" if len(every) > 1 else f"{name} row"
            rows = list(_rows(values[title], formulas[title], place))
    except InputError:
        raise
    except Exception as error:  # The errors of zip, XML and openpyxl share no base class.
        raise InputError(
            f"{name} can't be read ({error}). Save it again as .xlsx, with no password, or as CSV."
        ) from error
    if unread := [other for other in used if other != title and other not in tables]:
        logger.warning("%s: reading the sheet %r, and not %s", name, title, unread)

    width = max(map(len, rows), default=0)
    if width * len(rows) > MAX_CELLS:
        raise _too_large(place)
    top = rows[:HEADER_WITHIN_LINES]
    if (
        start := _header_index(top, names)
    ) is None:  # The likeliest, so that a refusal lists columns.
        sizes = [min(len(filled(row)), 2) for row in top]
        start = sizes.index(max(sizes)) if sizes else 0
    below = enumerate(rows[start:], start + 1)
    lines = (Line(number, row + [""] * (width - len(row)), number) for number, row in below)
    records = table_records(rows[:start], lines, place, names)
    return Shard(place, without_decimal_commas(records, ",", names.golds, place))


def _check_size(path: Path, name: str) -> None:
    """Refuses a zip bomb by its listed sizes, beyond which `zipfile` unpacks nothing."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > min(MAX_BYTES, max(_SMALL, _MAX_RATIO * path.stat().st_size)):
        raise InputError(f"{name} unpacks to {size >> 20:,} MiB. Save the sheet as CSV.")


def _too_large(place: str) -> InputError:
    return InputError(
        f"{place.removesuffix(' row')} has over {MAX_CELLS:,} cells, {MAX_ROWS:,} rows or "
        f"{MAX_BYTES >> 20} MiB of text. Delete stray cells, or save the sheet as CSV."
    )


def _header_index(top: list[list[str]], names: HeaderNames) -> int | None:
    return next((index for index in range(len(top)) if is_header(top, index, names)), None)


def _first_rows(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # Some writers state a wrong size, to which openpyxl would cut it.
    rows = islice(sheet.values, HEADER_WITHIN_LINES)
    return [["" if value is None else str(value)[:100] for value in row] for row in rows]


def _rows(values: Any, formulas: Any, place: str) -> Iterator[list[str]]:
    """Yields rows as text. `formulas` tells an empty cell from a formula with no value."""
    values.reset_dimensions()
    formulas.reset_dimensions()
    cells = characters = 0
    for number, (row, written) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        with error_context(f"{place} {number}"):
            texts = [_text(*pair) for pair in zip(row, written, strict=True)]
        cells, characters = cells + len(texts), characters + sum(map(len, texts))
        if cells > MAX_CELLS or characters > MAX_BYTES or number > MAX_ROWS:
            raise _too_large(place)
        while texts and not texts[-1]:
            texts.pop()
        yield texts


def _text(cell: Any, written: Any) -> str:
    if cell.value is None:
        if written.data_type == "f" and cell.data_type != "str":
            raise InputError(
                f"the formula in {cell.coordinate} has no stored value. Open the file in a "
                "spreadsheet program and save it."
            )
        return ""
    if isinstance(cell.value, str):
        return re.sub(r"\r\n?", "\n", unescape(cell.value))
    with error_context(cell.coordinate):
        return as_shown(cell.value, cell.number_format)
