"""Decimal commas, joined files and titles."""

import pytest

from learner.data.rows import load_rows
from rewards.base.errors import InputError
from tests.data.files import read, write

BOM = "\ufeff"
ROWS = [{"prompt": "1 + 1?", "answer": "2"}, {"prompt": "2 + 2?", "answer": "4"}]
FIRST, SECOND = "prompt,answer\n1 + 1?,2\n", "prompt,answer\n2 + 2?,4\n"


def golds(tmp_path, cells, delimiter=";", header="answer", **source):
    text = f"prompt{delimiter}{header}\n" + "".join(f'p{delimiter}"{c}"\n' for c in cells)
    return read({"source": write(tmp_path / "a.csv", text), **source})


@pytest.mark.parametrize(
    "gold",
    [
        *("2,5", "-0,125", "1.234,5", "1 234,5", "2,5 %", "€2,50", "2,5E-03", "x = 2,5"),
        *("1,234", "1.234", "1.234.567", "So it is 5/2.\n#### 2,5", r"\boxed{2,5}", "(2,5; 3)"),
    ],
)
def test_a_gold_that_may_have_a_decimal_comma_is_refused_by_column(tmp_path, gold):
    with pytest.raises(InputError, match=r"a\.csv line 3: the column 'answer' has"):
        golds(tmp_path, ["7", gold])


@pytest.mark.parametrize(
    ("delimiter", "header", "columns"),
    [
        *[("\t", "answer", {}), (",", "answer", {}), (";", "Solution", {})],
        (";", "Lösung", {"answer": "lösung"}),
    ],
)
def test_decimal_commas_are_refused_in_any_gold_column(tmp_path, delimiter, header, columns):
    with pytest.raises(InputError, match=f"the column '{header}' has '2,5'"):
        golds(tmp_path, ["2,5"], delimiter, header, columns=columns)


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (";", ["2.5", "2, 5", "1,2,3", "(2,5)", "[0,1)", "007", "0.125", "2,5 less.\n#### 3"]),
        (";", ["1,234", "1,450,000"]),
        (";", ["1.234", "2.5"]),
        ("\t", ["1,234", "1.234"]),
        (",", ["1,234", "(2,5)", "A1,2", "Either 2,5 or 3"]),
        (",", ["2,5", "0.5"]),
    ],
)
def test_golds_that_are_not_in_doubt_stay_as_typed(tmp_path, delimiter, cells):
    assert [row["answer"] for row in golds(tmp_path, cells, delimiter)] == cells


def test_a_decimal_comma_in_another_column_is_passed_on_with_a_warning(tmp_path, caplog):
    rows = golds(tmp_path, ["2,5", "3,5"], columns={"price": "answer"})
    assert [row["price"] for row in rows] == ["2,5", "3,5"]
    assert caplog.text.count("passed on as typed") == 1


JOINED = {
    "marks": BOM + FIRST + BOM + SECOND,
    "quoted header": FIRST + BOM + SECOND.replace("prompt,answer", '"prompt","answer"'),
    "no last line end": BOM + FIRST.strip() + BOM + SECOND,
    "an empty file last": BOM + FIRST + BOM + SECOND + BOM,
    "capitals": FIRST + SECOND.replace("prompt,answer", "Prompt, ANSWER"),
    "another order": FIRST + "answer,prompt\n4,2 + 2?\n",
    "the same title": f"{BOM}Sums,March\n{FIRST}{BOM}Sums,March\n{SECOND}",
    "other titles": f"March,\n\n{FIRST}April,\n\n{SECOND}",
    "one title": f"March\n{FIRST}{SECOND}",
    "sep lines": f"sep=,\n{FIRST}sep=,\n{SECOND}",
}


@pytest.mark.parametrize("text", JOINED.values(), ids=JOINED)
def test_joined_files_have_no_header_or_title_as_a_row(tmp_path, text):
    assert read(write(tmp_path / "a.csv", text)) == ROWS


def test_joined_json_lines_with_byte_order_marks(tmp_path):
    text = f'{BOM}{{"prompt": "a"}}\n{BOM}{{"prompt": "b"}}\n{BOM}'
    assert read(write(tmp_path / "a.jsonl", text)) == [{"prompt": "a"}, {"prompt": "b"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{FIRST}question,solution\n2 + 2?,4\n", "line 3: .* is a second header"),
        (f"Sums,March\n\n{FIRST}Sums,April\n{SECOND}", "line 5: .* may be a row or a title"),
    ],
)
def test_a_join_that_is_in_doubt_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        load_rows(write(tmp_path / "a.csv", text))


@pytest.mark.parametrize(
    "title", ["Sums,March", "Sums,2024\nBy,Ann", "Sums,March,final", "Prompt,Set 3", "Question"]
)
@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("needs_prompt", [True, False])
def test_a_title_as_wide_as_the_table_is_a_title(tmp_path, caplog, title, delimiter, needs_prompt):
    text = f"{title}\n{FIRST}2 + 2?,4\n".replace(",", delimiter)
    assert read(write(tmp_path / "a.csv", text), needs_prompt=needs_prompt) == ROWS
    assert "above the header" in caplog.text


def test_a_wide_title_above_columns_of_the_users_own(tmp_path):
    path = write(tmp_path / "a.csv", "Capitals,March\nprompt,city\nOf France?,Paris\n")
    assert read(path) == [{"prompt": "Of France?", "city": "Paris"}]


def test_cells_that_are_spelled_as_headers_stay_cells(tmp_path):
    rows = [{"prompt": "Name it", "kind": "question", "medium": "image"}] * 2
    assert read(write(tmp_path / "a.csv", rows)) == rows
    words = [{"word": word} for word in ("apple", "prompt", "pear")]
    path = write(tmp_path / "a.csv", words)
    assert [row.columns for row in load_rows(path, needs_prompt=False)] == words


def test_a_last_row_of_totals_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .* is a row of totals"):
        load_rows(write(tmp_path / "a.csv", f"{FIRST}Total,2\n"))
    assert len(load_rows(write(tmp_path / "a.csv", f"{FIRST}Total,Gesamt\n"))) == 2
