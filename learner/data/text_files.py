"""Read JSON, JSON Lines, CSV and TSV with every value as it was typed.

`datasets` gives each column one type, which turns "007" into 7, 1 beside 0.5 into 1.0 and
"2024-01-01" into a datetime. So these formats go through plain parsers.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import jiter

from env_runners.prompts.messages import show
from env_runners.prompts.row import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Shard
from learner.data.columns import fold
from rewards.errors import InputError

logger = logging.getLogger("cohort")

_HEADER_WITHIN_LINES = 50


def read_json(path: Path, name: str) -> Shard:
    """Either suffix may hold either form: `Dataset.to_json` writes JSON Lines to `.json`."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        start = file.read(4096).lstrip()
    if not re.match(r"\[|\{ *\n", start):
        return Shard(f"{name} line", _json_lines(path, name))
    # A whole document may well be one line, so the limit on lines doesn't apply.
    rows = _parse("".join(_lines(path, name, limit=path.stat().st_size)), name)
    return Shard(f"{name} row", enumerate(rows if isinstance(rows, list) else [rows], 1))


def read_csv(path: Path, name: str, prompt_headers: set[str]) -> Shard:
    return Shard(f"{name} line", _csv_records(path, name, prompt_headers))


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
            yield line


def _json_lines(path: Path, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(path, name), 1):
        if not line.isspace():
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


def _csv_records(path: Path, name: str, prompt_headers: set[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = _lines(path, name)
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    delimiters = "\t,;|" if name.lower().endswith(".tsv") else ",;\t|"
    skipped, delimiter = _find_header(top, delimiters, prompt_headers)
    if title := "".join(top[:skipped]).strip(delimiters + " \n"):
        logger.warning("%s: skipped %s above the header on line %d", name, show(title), skipped + 1)

    # "prompt, answer" shows that the file's writer puts a space after every delimiter.
    spaced = bool(top) and 0 < top[skipped].count(delimiter) == top[skipped].count(delimiter + " ")
    reader = csv.reader(
        chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = skipped + 1
    try:
        header = next(reader, [])
        names = [cell.strip() or f"column_{index}" for index, cell in enumerate(header, 1)]
        unnamed = [column for column, cell in zip(names, header, strict=True) if not cell.strip()]
        if repeated := [column for column, count in Counter(names).items() if count > 1]:
            raise InputError(f"{name} line {number}: two columns are {repeated[0]!r}. Rename one.")
        number = skipped + reader.line_num + 1
        for cells in reader:
            # Exports joined end to end repeat their header.
            if any(map(str.strip, cells)) and cells != header:
                if len(cells) != len(names):
                    raise InputError(
                        f"{name} line {number}: {len(cells)} cells, {show(cells)}, under "
                        f"{len(names)} headers. Give each row every cell, and put a cell that "
                        f"holds {delimiter!r} or a line break in double quotes."
                    )
                if delimiter == "\t" and _are_rows(cells):
                    raise InputError(
                        f"{name} line {number}: a double quote here and one on line "
                        f"{skipped + reader.line_num} join the rows between them into one. Put "
                        'such cells in double quotes, and write each one inside them as "". If '
                        "it is meant to be one row, save the file as CSV."
                    )
                record = dict(zip(names, cells, strict=False))
                for column in unnamed:
                    if not record[column].strip():
                        del record[column]
                yield number, record
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name} line {number}: broken quoting ({error}). Put a cell that holds double quotes "
            'in double quotes, and write each one inside it as "".'
        ) from None


def _are_rows(cells: list[str]) -> bool:
    """Whether each line of a record is a whole row. Many writers of TSV quote nothing."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    whole = (line.count("\t") == len(cells) - 1 and line[0] != "\t" for line in lines)
    return len(lines) > 1 and len(cells) > 1 and all(whole)


def _find_header(top: list[str], delimiters: str, prompt_headers: set[str]) -> tuple[int, str]:
    """The index and delimiter of the first line that names a prompt column below a title."""

    def filled(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [fold(cell) for cell in cells if cell.strip()]

    for index, line in enumerate(top):
        for delimiter in sorted(delimiters, key=lambda each: each not in line):
            cells = filled(line, delimiter)
            # Under a line just as wide, "question" is a value in a table, not its header.
            if prompt_headers.intersection(cells) and (
                index == 0 or len(filled(top[index - 1], delimiter)) < max(len(cells), 2)
            ):
                return index, delimiter
    # No prompt column: take the likeliest header, so that the refusal lists the columns.
    pairs = [(index, delimiter) for index in range(len(top)) for delimiter in delimiters]
    return next(
        (pair for pair in pairs if len(filled(top[pair[0]], pair[1])) > 1), (0, delimiters[0])
    )
