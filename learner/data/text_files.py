"""Reads JSON, JSON Lines, CSV and TSV with every value as it was typed.

`datasets` gives each column one type, which turns "007" into 7, 1 beside 0.5 into 1.0 and
"2024-01-01" into a datetime. So these formats go through plain parsers.
"""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import jiter

from env_runners.prompts.messages import show
from env_runners.prompts.row_records import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Shard
from learner.data.columns import HeaderNames
from learner.data.decimal_commas import without_decimal_commas
from learner.data.table_headers import (
    HEADER_WITHIN_LINES,
    Line,
    filled,
    is_header,
    is_title,
    table_records,
)
from rewards.base.errors import InputError

_BOM = "\ufeff"


def read_json(path: Path, name: str) -> Shard:
    """Reads JSON or JSON Lines, by content: `Dataset.to_json` writes JSON Lines to `.json`."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        start = file.read(4096).lstrip()
    if not re.match(r"\[|\{ *\n", start):
        return Shard(f"{name} line", _json_lines(path, name))
    # A whole document may well be one line, so the limit on lines doesn't apply.
    rows = _parse("".join(_lines(path, name, limit=path.stat().st_size)), name)
    return Shard(f"{name} row", enumerate(rows if isinstance(rows, list) else [rows], 1))


def read_csv(path: Path, name: str, names: HeaderNames) -> Shard:
    return Shard(f"{name} line", _csv_records(path, name, names))


def _lines(path: Path, name: str, limit: int = MAX_ROW_BYTES) -> Iterator[str]:
    # Bad bytes are escaped, then refused below, because a decoding error doesn't know its line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        number = 0
        while line := file.readline(limit + 1):
            number += 1
            if len(line) > limit:
                raise InputError(f"{name} line {number}: {TOO_LARGE}")
            try:
                if not line.isascii():
                    line.encode()
            except UnicodeEncodeError as error:
                byte = ord(line[error.start]) & 0xFF
                raise InputError(
                    f"{name} line {number}: byte {byte:#x} is not UTF-8. Save the file as UTF-8."
                ) from None
            if number == 1 and "\0" in line:
                raise InputError(f"{name} line 1: NUL bytes, as in UTF-16. Save the file as UTF-8.")
            yield line.lstrip(_BOM)  # Each of several joined files brings its own.


def _json_lines(path: Path, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(path, name), 1):
        if line and not line.isspace():
            yield number, _parse(line, name, number)


def _parse(text: str, name: str, line: int | None = None) -> Any:
    try:
        return jiter.from_json(text.encode(), cache_mode="keys", catch_duplicate_keys=True)
    except ValueError as error:
        cause, _, position = str(error).rpartition(" at line ")
        row, _, column = position.partition(" column ")
        place = f"{name} line {line or row}"
        if "recursion limit" in cause:
            raise InputError(f"{place}: {TOO_DEEP}") from None
        near = f" in {show(text.strip())}" if line else ""
        raise InputError(
            f"{place}: broken JSON ({cause} at column {column}){near}. "
            "Write one JSON object per line, or one array of objects."
        ) from None


def _csv_records(path: Path, name: str, names: HeaderNames) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    texts, place = _lines(path, name), f"{name} line"
    if not (top := list(islice(texts, HEADER_WITHIN_LINES))):
        return
    delimiters = "\t,;|" if name.lower().endswith(".tsv") else ",;\t|"
    skipped, delimiter = _find_header(top, delimiters, names)
    # A file that doesn't end its last line runs into the header of the next that is joined to it.
    rest = (text.replace(_BOM + top[skipped], "\n") for text in chain(top[skipped:], texts))
    # "prompt, answer" shows that the file's writer puts a space after every delimiter.
    spaced = 0 < top[skipped].count(delimiter) == top[skipped].count(delimiter + " ")
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)

    def lines() -> Iterator[Line]:
        number = skipped + 1
        try:
            for cells in reader:
                yield Line(number, cells, skipped + reader.line_num)
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{place} {number}: broken quoting ({error}). Put a cell that holds double quotes "
                'in double quotes, and write each one inside it as "".'
            ) from None

    titles = [_cells(text, delimiter) for text in top[:skipped]]
    records = table_records(titles, lines(), place, names, partial(_check_line, place, delimiter))
    yield from without_decimal_commas(records, delimiter, names.golds, place)


def _check_line(place: str, delimiter: str, line: Line, width: int) -> None:
    number, cells, last = line
    if len(cells) != width:
        raise InputError(
            f"{place} {number}: {len(cells)} cells, {show(cells)}, under {width} headers. Give "
            f"each row every cell, and put a cell that holds {delimiter!r} or a line break in "
            "double quotes."
        )
    if delimiter == "\t" and _are_rows(cells):
        raise InputError(
            f"{place} {number}: a double quote here and one on line {last} join the rows between "
            'them into one. Put such cells in double quotes, and write each one inside them as "". '
            "If it is meant to be one row, save the file as CSV."
        )


def _are_rows(cells: list[str]) -> bool:
    """Whether each line of a record is a whole row. Many writers of TSV quote nothing."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    whole = (line.count("\t") == len(cells) - 1 and line[0] != "\t" for line in lines)
    return len(lines) > 1 and len(cells) > 1 and all(whole)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(top: list[str], delimiters: str, names: HeaderNames) -> tuple[int, str]:
    """The index and delimiter of the first line that names a prompt column below a title."""
    tables = {delimiter: [_cells(line, delimiter) for line in top] for delimiter in delimiters}
    for index, line in enumerate(top):
        if any(is_title(table, index, names) for table in tables.values()):
            continue
        for delimiter in sorted(delimiters, key=lambda each: each not in line):
            if is_header(tables[delimiter], index, names):
                return index, delimiter
    # No prompt column: take the likeliest header, so that the refusal lists the columns.
    pairs = [(index, delimiter) for index in range(len(top)) for delimiter in delimiters]
    return next(
        (pair for pair in pairs if len(filled(tables[pair[1]][pair[0]])) > 1), (0, delimiters[0])
    )
