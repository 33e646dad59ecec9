import datetime
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from env_runners.prompts.row_records import MAX_NESTING
from learner import InputError
from learner.data.rows import load_rows
from tests.data.files import SUFFIXES, read, user, write


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_cells_stay_strings(tmp_path, suffix):
    cells = ["007", "None", "NA", "42", "", " 1.50", "true"]
    rows = [{"prompt": "p", "answer": cell, "digits": "007"} for cell in cells]
    assert read(write(tmp_path / f"train{suffix}", rows)) == rows


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_json_values_stay_as_written(tmp_path, suffix):
    rows = [
        {"prompt": "a", "mixed": 6, "number": 1, "day": "2024-01-01", "info": {"a": 10**30}},
        {"prompt": user("b"), "mixed": "1/2", "number": 0.1, "day": "2024-01-02", "info": {"b": 1}},
        {"prompt": "c", "mixed": "6", "number": 2.0, "day": "2024-01-03", "info": {"c": None}},
    ]
    assert repr(read(write(tmp_path / f"train{suffix}", rows))) == repr(rows)


CLEAN = 'prompt,answer\n"Add 1, 2\nand 3",6\nCafé?,007\n'
AS_SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": 'prompt;answer\n"Add 1, 2\nand 3";6\nCafé?;007',
    "tabs": 'prompt\tanswer\n"Add 1, 2\nand 3"\t6\nCafé?\t007',
    "capitals and spaces": CLEAN.replace("prompt,answer", " Prompt,ANSWER "),
    "empty rows": "\n" + CLEAN.replace("Café", ",\n\n  \nCafé") + ",\n",
    "title": "Sums,\nExported, by me\n\n" + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "empty columns": ',prompt,answer,\n,"Add 1, 2\nand 3",6,\n,Café?,007,\n',
    "spaces after commas": 'prompt, answer\n"Add 1, 2\nand 3", 6\nCafé?, "007"\n',
    "repeated header": CLEAN.replace("Café", "prompt,answer\nCafé"),
}


@pytest.mark.parametrize("text", AS_SAVED.values(), ids=AS_SAVED)
def test_csv_as_people_save_it(tmp_path, text):
    assert read(write(tmp_path / "train.csv", text)) == [
        {"prompt": "Add 1, 2\nand 3", "answer": "6"},
        {"prompt": "Café?", "answer": "007"},
    ]


def test_a_title_is_reported_and_lines_count_from_the_top(tmp_path, caplog):
    path = write(tmp_path / "a.csv", 'My sums\nProblem;Gold\n"a\nb";1\n\nc;2\n')
    rows = load_rows({"source": path, "columns": {"prompt": "problem"}})
    assert [row.origin for row in rows] == ["a.csv line 3", "a.csv line 6"]
    assert "My sums" in caplog.text


def test_cells_under_a_blank_header_are_kept(tmp_path):
    assert read(write(tmp_path / "a.csv", ",prompt\n0,a\n")) == [{"prompt": "a", "column_1": "0"}]


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"Prompt": "a"}\r\n\r\n  \r\n{" prompt": "b"}',
        '\ufeff\r\n[{"prompt": "a"},\r\n{"prompt": "b"}]\r\n',
    ],
)
def test_either_json_form_under_either_suffix(tmp_path, suffix, text):
    assert read(write(tmp_path / f"a{suffix}", text)) == [{"prompt": "a"}, {"prompt": "b"}]


@pytest.mark.parametrize(
    ("suffix", "place"),
    list(zip(SUFFIXES, ["line 2", "row 2", "line 3", "line 3", "row 2"], strict=True)),
)
def test_origins(tmp_path, suffix, place):
    rows = load_rows(write(tmp_path / f"train{suffix}", [{"prompt": "a"}, {"prompt": "b"}]))
    assert rows[1].origin == f"train{suffix} {place}"


def test_parquet_types_become_python_values(tmp_path):
    day = datetime.date(2024, 1, 2)
    table = {
        "prompt": pa.array(["a"]).dictionary_encode(),
        "day": [day],
        "counts": pa.array([[("x", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"prompt": "a", "day": day, "counts": {"x": 1}}]


def test_the_json_feature_of_datasets_is_decoded(tmp_path):
    rows = [{"prompt": user("a"), "info": {"x": {"k": 1}}}, {"prompt": user("b"), "info": None}]
    features = {"prompt": datasets.List(datasets.Json()), "info": {"x": datasets.Json()}}
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read(dataset) == read(tmp_path / "a.parquet") == rows


def test_rows_at_the_nesting_limit_and_long_cells_load(tmp_path):
    deep = 1
    for _ in range(MAX_NESTING - 1):
        deep = [deep]
    rows = [{"prompt": "a", "deep": deep}]
    assert read(rows) == read(write(tmp_path / "a.jsonl", rows)) == rows
    rows = [{"prompt": "a" * 1_000_000}]
    assert read(write(tmp_path / "a.csv", rows)) == rows


PIECES = [*"a0 ,;|\t\n\"'\\é😀\u2028\x0c{[", "007", "None", "prompt", "1e5", "2024-01-01"]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(6)))


def random_value(rng, depth=0):
    makers = [
        lambda: random_text(rng),
        lambda: rng.choice([None, True, -0.0, 6.0, rng.random(), rng.randrange(-(10**25), 10**25)]),
        lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(3))],
        lambda: {random_text(rng): random_value(rng, depth + 1) for _ in range(rng.randrange(3))},
    ]
    return rng.choice(makers if depth < 3 else makers[:2])()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_random_rows_round_trip(tmp_path, suffix):
    rng = random.Random(0)
    value = random_value if "json" in suffix else random_text
    for _ in range(100):
        names = ["prompt", *rng.sample(["answer", "Level", "a;b", "c,d", "é"], rng.randrange(4))]
        rows = [
            {name: value(rng) for name in names}
            | {"prompt": f"{random_text(rng)}?{random_text(rng)}"}
            for _ in range(rng.randrange(1, 8))
        ]
        try:
            assert repr(read(write(tmp_path / f"a{suffix}", rows))) == repr(rows)
        except InputError as error:  # Such a cell can't be told from two stray quotes.
            assert suffix == ".tsv" and "join the rows between them" in str(error)
            assert any("\t" in cell and "\n" in cell for row in rows for cell in row.values())
