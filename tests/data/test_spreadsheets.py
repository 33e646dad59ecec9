import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from learner.data.rows import load_rows
from rewards.base.errors import InputError
from tests.data.files import read, write

SHEET = "xl/worksheets/sheet1.xml"
TABLE = [["prompt", "answer"], ["a", 1]]


def workbook(path, **sheets):
    """A cell is a value, or a value and its format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, given in enumerate(row, 1):
                value, *form = given if isinstance(given, tuple) else [given]
                cell = sheet.cell(number, column, value)
                cell.number_format = form[0] if form else cell.number_format
    book.save(path)
    return path


def edited(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    assert old in members[SHEET]
    members[SHEET] = members[SHEET].replace(old, new)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


def test_a_sheet_reads_as_its_csv_does(tmp_path):
    rows = [
        [None, "Sums", "March"],
        [None, " Question", "ANSWER", "note"],
        [None, "Add 1, 2_x000D_\nand 3", 6],
        [],
        [7, "Café?", "007", None, "stray"],
    ]
    text = ',Sums,March,,\n, Question,ANSWER,note,\n,"Add 1, 2\nand 3",6,,\n\n7,Café?,007,,stray\n'
    sheet = load_rows(workbook(tmp_path / "a.XLSX", Sums=rows))
    assert sheet.fingerprint == load_rows(write(tmp_path / "a.csv", text)).fingerprint
    assert [row.origin for row in sheet] == ["a.XLSX row 3", "a.XLSX row 5"]


SHOWN = [
    *[(42, "42"), (42.0, "42"), (-2.5, "-2.5"), (0.1 + 0.2, "0.3"), (1e-7, "0.0000001")],
    *[(100, "100"), (0, "0"), (123456789012345, "123456789012345"), (True, "TRUE"), (None, "")],
    ((7, "000"), "007"),
    ((7, "@"), "7"),
    ((2.5, "0.00"), "2.50"),
    ((0.125, "0.00"), "0.13"),
    ((2.5, "0.0#"), "2.5"),
    ((0.5, "0%"), "50%"),
    ((-1234.5, "#,##0.00"), "-1,234.50"),
    ((-1234, "#,##0_);[Red](#,##0)"), "(1,234)"),
    ((5, '"$"#,##0.00'), "$5.00"),
    ((5, r"#,##0.00\ [$€-407]"), "5.00 €"),
    ((3, '0 "cm"'), "3 cm"),
    ((5551234, "000-0000"), "555-1234"),
    ((12345, "0.00E+00"), "1.23E+04"),
    ((0.009999, "0.0E+00"), "1.0E-02"),
    ((1.5, "# ?/?"), "1 1/2"),
    ((1 / 3, "# ??/??"), "1/3"),
    (date(2024, 1, 2), "2024-01-02"),
    ((date(2024, 1, 2), "mm-dd-yy"), "2024-01-02"),
    ((date(2024, 1, 2), "dd.mm.yyyy"), "02.01.2024"),
    ((date(2024, 1, 2), "[$-409]d-mmm;@"), "2-Jan"),
    (datetime(2024, 1, 2, 3, 4, 5), "2024-01-02 3:04:05"),
    ((time(15, 30), "h:mm AM/PM"), "3:30 PM"),
    ((timedelta(hours=26, minutes=5), "[h]:mm"), "26:05"),
]


def test_values_are_the_text_that_their_cells_show(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Sums=[TABLE[0], *(["p", cell] for cell, _ in SHOWN)])
    assert [row["answer"] for row in read(path)] == [text for _, text in SHOWN]


def test_a_format_that_cannot_be_shown_is_refused_by_cell(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Sums=[*TABLE, ["b", (5, "[<9]0;0.0")]])
    with pytest.raises(InputError, match="row 3: B3: the format"):
        load_rows(path)


def test_a_formula_gives_its_stored_value_or_is_refused(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Sums=[TABLE[0], ["a", "=6*7"]])
    with pytest.raises(InputError, match="row 2: the formula in B2 has no stored value"):
        load_rows(path)
    assert read(edited(path, "</f><v", "</f><v>42</v><v"))[0]["answer"] == "42"


def test_a_wrong_stated_size_loses_no_rows(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Sums=[*TABLE, ["b", 2]])
    assert len(read(edited(path, 'ref="A1:B3"', 'ref="A1:A1"'))) == 2


def test_sheets_are_splits(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Test=[*TABLE, ["b", 2]], Train=TABLE, Hard=TABLE[:1] * 2)
    assert load_rows(path)[0].origin == "a.xlsx Train row 2"
    assert len(load_rows(path, default_split="test")) == 2
    assert len(load_rows({"source": path, "split": "Test"})) == 2
    with pytest.raises(InputError, match=r"split: SHEET.*\['Easy', 'Hard'\]"):
        load_rows(workbook(path, Easy=TABLE, Hard=TABLE))


def test_the_only_sheet_with_prompts_is_read_and_the_others_are_named(tmp_path, caplog):
    path = workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Sums=TABLE, Empty=[])
    assert read(path) == [{"prompt": "a", "answer": "1"}]
    assert "and not ['Notes']" in caplog.text


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("<row/>" * 2_000_000, "unpacks to 11 MiB"),
        ('<row r="999999999"><c><v>1</v></c></row>', "has over"),
        ('<row r="1000"><c r="XFD1000"><v>1</v></c></row>', "has over"),
    ],
    ids=["packed tightly", "too long", "too wide"],
)
def test_a_small_file_of_a_huge_sheet_is_refused(tmp_path, monkeypatch, rows, cause):
    monkeypatch.setattr("learner.data.spreadsheets.MAX_ROWS", 10_000)  # A million take seconds.
    path = edited(workbook(tmp_path / "a.xlsx", Sums=TABLE), "</sheetData>", f"{rows}</sheetData>")
    with pytest.raises(InputError, match=cause):
        load_rows(path)
