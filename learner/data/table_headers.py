"""Finds a table's header below any title rows, and turns the rows under it into records."""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from env_runners.prompts.messages import show
from learner.data.columns import HeaderNames, fold
from rewards.base.errors import InputError

logger = logging.getLogger("cohort")

HEADER_WITHIN_LINES = 50
_MAX_WIDE_TITLES = 5
_NAME = re.compile(r"[^\W\d][\w .()/#-]{0,40}")
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?")
_LABEL = re.compile(r"[^\W\d]*(?:[ -][^\W\d]+)?")  # a word or two, as a category is


class Line(NamedTuple):
    """A row of a table, with the numbers of its first and last line."""

    number: int
    cells: list[str]
    last: int


def filled(cells: Sequence[str]) -> list[str]:
    """The non-empty cells, stripped and in lower case."""
    return [fold(cell) for cell in cells if cell.strip()]


def is_header(top: Sequence[list[str]], index: int, names: HeaderNames) -> bool:
    """Whether this one of a table's first rows names the prompt column, with only titles above."""
    cells = filled(top[index])
    if names.prompts.isdisjoint(cells) or is_title(top, index, names):
        return False
    if not (names.needs_prompt or _names_columns(cells, names)):
        return False  # In an env's table, "question" may be any cell.
    wide = [len(filled(row)) >= max(len(cells), 2) for row in top[:index]]
    if not wide or not wide[-1]:
        return True
    # Under a line just as wide, "question" may be a value in a table that has another header.
    if sum(wide) > _MAX_WIDE_TITLES:
        return False
    at = next(at for at, cell in enumerate(top[index]) if fold(cell) in names.prompts)
    below = top[index + 1 :]
    has_prompts = any(not _LABEL.fullmatch(row[at].strip()) for row in below if len(row) > at)
    return _names_columns(cells, names) or (has_prompts and all(map(_NAME.fullmatch, cells)))


def is_title(top: Sequence[list[str]], index: int, names: HeaderNames) -> bool:
    """Whether this row is a title, such as "Question,Set 3", above a likelier header."""
    below = next(filter(filled, top[index + 1 :]), [])
    return _is_header_under(below, top[index], names) and not _names_columns(top[index], names)


def _names_columns(cells: list[str], names: HeaderNames) -> bool:
    """Whether a row names the prompt column and another known one."""
    known = names.known.intersection(filled(cells))
    return len(known) > 1 and not names.prompts.isdisjoint(known)


def _is_header_under(cells: list[str], above: list[str], names: HeaderNames) -> bool:
    """Whether a row is a header, and not data with cells such as "question" and "image"."""
    pairs = zip(above, cells, strict=False)
    prompts = (cell for name, cell in pairs if fold(name) in names.prompts)
    return _names_columns(cells, names) and all(re.fullmatch(r"\w*", p.strip()) for p in prompts)


def table_records(
    titles: list[list[str]],
    lines: Iterator[Line],
    place: str,
    names: HeaderNames,
    check: Callable[[Line, int], None] | None = None,
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields a record for each line after the header. `check` gets it with the header's width."""
    if (header := next(lines, None)) is None:
        return
    if titles := [title for title in titles if filled(title)]:
        words = " ".join(cell for title in titles for cell in title if cell.strip())
        logger.warning("%s %d: skipped %s above the header", place, header.number, show(words))
    columns = first = _columns(header, place)
    last = header
    spelled = {fold(column): column for column in columns}
    for line, is_repeat in _without_titles(lines, header, titles, place, names):
        if is_repeat:  # The next of several joined files may have its columns in another order.
            header, own = line, _columns(line, place)
            columns = [name if name in first else spelled.get(fold(name), name) for name in own]
            continue
        if check:
            check(line, len(columns))
        last, cells = line, zip(columns, header.cells, line.cells, strict=True)
        yield line.number, {name: cell for name, top, cell in cells if top.strip() or cell.strip()}
    if _is_total(last.cells, columns, names):
        raise InputError(
            f"{place} {last.number}: {show(last.cells)} is a row of totals. Remove it."
        )


def _is_total(cells: list[str], columns: list[str], names: HeaderNames) -> bool:
    """Whether a row has "Total" for its prompt, and numbers for all else."""
    prompts = (
        cell for name, cell in zip(columns, cells, strict=False) if fold(name) in names.prompts
    )
    words = [cell for cell in filled(cells) if not re.fullmatch(r"[\W\d]+", cell)]
    return len(words) == 1 < len(filled(cells)) and any(map(_TOTAL.fullmatch, map(fold, prompts)))


def _columns(header: Line, place: str) -> list[str]:
    columns = [cell.strip() or f"column_{index}" for index, cell in enumerate(header.cells, 1)]
    if repeated := [column for column, count in Counter(columns).items() if count > 1]:
        raise InputError(f"{place} {header.number}: two columns are {repeated[0]!r}. Rename one.")
    return columns


def _without_titles(
    lines: Iterator[Line], header: Line, titles: list[list[str]], place: str, names: HeaderNames
) -> Iterator[tuple[Line, bool]]:
    """Yields each non-empty line, and whether it repeats the header, as in concatenated files."""
    wanted = sorted(filled(header.cells))
    held: deque[Line] = deque()  # which are titles if a header follows
    for line in lines:
        if not (cells := filled(line.cells)):
            continue
        if sorted(cells) == wanted:
            above = zip(reversed(held), reversed(titles), strict=False)
            gone = [one for one, title in above if _repeats_title(one, title, len(wanted), place)]
            yield from ((one, False) for one in held if one not in gone)
            held.clear()
            yield line, True
            continue
        if _is_header_under(line.cells, header.cells, names):
            raise InputError(
                f"{place} {line.number}: {show(line.cells)} is a second header, unlike the first, "
                f"{show(header.cells)}. Make them the same, or keep the tables in two files."
            )
        held.append(line)
        if len(held) > len(titles):
            yield held.popleft(), False
    yield from ((one, False) for one in held)


def _repeats_title(line: Line, title: list[str], width: int, place: str) -> bool:
    """Whether a line above a repeated header is a title, as `title` is above the first."""
    cells = filled(line.cells)
    if cells == filled(title):
        return True
    if len(cells) != len(filled(title)):
        return False
    if len(cells) >= width:
        raise InputError(
            f"{place} {line.number}: {show(line.cells)}, above a repeat of the header, may be a "
            "row or a title. Remove the repeated header, and any title with it."
        )
    logger.warning("%s %d: skipped %s above a header", place, line.number, show(line.cells))
    return True
