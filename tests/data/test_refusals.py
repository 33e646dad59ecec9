import threading

import datasets
import pytest

from env_runners.prompts.row_records import MAX_COLUMNS, MAX_ROW_BYTES
from learner.data.rows import load_rows
from rewards.base.errors import InputError
from tests.data.files import user, write

GOOD = {"prompt": "a"}


def refusal(source):
    with pytest.raises(InputError, match=r"^eval_dataset: ") as caught:
        load_rows(source, key="eval_dataset")
    return str(caught.value)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"problem": "a", "gold": 1}, "the columns are 'problem', 'gold'"),
        ({"prompt": None}, "prompt is empty (None)"),
        ({"prompt": " \n"}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": user("")}, "prompt is empty"),
        ({"prompt": 42}, "the prompt is 42"),
        ({"question": None}, "the question is None"),
        ({"prompt": ["hi"]}, "'hi' has no role"),
        ({"prompt": [{"from": "human", "value": "hi"}]}, "has no role"),
        ({"prompt": [{"role": "user.", "content": "hi"}]}, "'user.' is not a role"),
        ({"prompt": [{"role": "user", "text": "hi"}]}, "'user' message is None"),
        ({"prompt": user(7)}, "'user' message is 7"),
        ({"prompt": user([{"type": "audio", "audio": "a.wav"}])}, "a.wav"),
        ({"prompt": user([{"type": "image"}])}, "1 places for images, and 0 come"),
        ({"prompt": user("<image><image>"), "image": "a.jsonl"}, "2 places for images, and 1 come"),
        ({"prompt": user([{"text": "a", "image": "a.png"}])}, "neither a text nor an image"),
        ({"prompt": [{"role": "user", "content": "a", "images": ["a.png"]}]}, "beside its content"),
        ({"prompt": "a", "Image": "a.png"}, "there is no image"),
        ({"prompt": "a", "images": [{"bytes": None, "path": "a.png"}]}, "there is no image"),
        ({"prompt": "a", "image": "https://example.com/a.png"}, "aren't downloaded"),
        ({"prompt": "a", "image": 7}, "7 isn't an image"),
        ({"prompt": "a", "answer": 1, "Answer": 2}, "'answer' and 'Answer'"),
        ("text", "the row is 'text'"),
        (dict.fromkeys(map(str, range(MAX_COLUMNS))) | GOOD, "10,000 columns"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    message = refusal(write(tmp_path / "a.jsonl", [GOOD, row]))
    assert "a.jsonl line 2: " in message
    assert cause in message


FILES = [
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b",}\n', "a.jsonl line 3: broken JSON"),
    ("a.jsonl", '{"prompt": "a", "prompt": "b"}', 'duplicate key "prompt"'),
    ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "a.json line 3: broken JSON"),
    ("a.jsonl", '{"prompt": ' + "[" * 100_000, "a.jsonl line 1: the row is nested over 200"),
    ("a.json", "[" * 100_000, "nested over 200"),
    ("a.csv", "prompt,answer\na,1\nb,1,000\n", "a.csv line 3: 3 cells, ['b', '1', '000']"),
    ("a.csv", "prompt,answer\na\n", "a.csv line 2: 1 cells"),
    ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "a.csv line 2: broken quoting"),
    ("a.csv", "prompt,x,x\na,1,2\n", "a.csv line 1: two columns are 'x'"),
    ("a.csv", "Title\nproblem;gold\na;1\n", "the columns are 'problem', 'gold'"),
    ("a.csv", "text,kind\na,question\nb,other\n", "the columns are 'text', 'kind'"),
    ("a.csv", "prompt\na\nCafé\n".encode("cp1252"), "a.csv line 3: byte 0xe9 is not UTF-8"),
    ("a.jsonl", '{"prompt": "a"}'.encode("utf-16"), "Save the file as UTF-8"),
    ("a.tsv", "prompt\na\n".encode("utf-16-le"), "Save the file as UTF-8"),
    (
        "a.tsv",
        'prompt\tanswer\n"a\t1\nb\t2\nc 5"\t3\n',
        "line 2: a double quote here and one on line 4",
    ),
    ("a.csv", "prompt,answer\n", "no rows in a.csv"),
    ("a.csv", "", "no rows in a.csv"),
    ("a.jsonl", "\n", "no rows in a.jsonl"),
    ("a.json", "[]", "no rows in a.json"),
    ("a.parquet", "text", "a.parquet can't be read"),
    ("a.parquet", [GOOD] * 600 + [{"prompt": None}], "a.parquet row 601: the prompt is empty"),
    ("a.py", "text", "as in a.py:load"),
    ("a.xls", "text", "a.xls is not one of .jsonl"),
    ("a.xlsx", "text", "a.xlsx can't be read"),
]


@pytest.mark.parametrize(("name", "content", "cause"), FILES, ids=[case[2] for case in FILES])
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    assert cause in refusal(write(tmp_path / name, content))


def failing_rows():
    yield GOOD
    raise KeyError("gold")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "no rows"),
        (None, "gives None, not rows"),
        (lambda: None, "<lambda>() gives None"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (failing_rows, "failing_rows() row 2: making the row raised KeyError('gold')"),
        ([{"prompt": "a", 1: 2}], "column names must be strings"),
        ([{"prompt": "a", "lock": threading.Lock()}], "row 1: a value can't be sent"),
        ({"source": [GOOD], "colums": {}}, "unknown key 'colums'"),
        ({"split": "train"}, "`source` is missing"),
        ({"source": [GOOD], "split": 2024}, "`split` is 2024"),
        ({"source": [GOOD], "split": "test"}, "has no splits"),
        ({"source": [GOOD], "subset": "main"}, "has no subsets"),
        ({"source": [GOOD], "columns": ["prompt"]}, "`columns` is ['prompt']"),
        ({"source": [GOOD], "columns": {"answer": "gold"}}, "answer from 'gold'"),
        ({"source": [{"x": "a"}], "columns": {"prompt": "y"}}, "from 'y', but the columns are 'x'"),
        ({"source": [GOOD | {"x": "b"}], "columns": {"question": "x"}}, "'x' and 'prompt'"),
        ("nobody/nothing", "can't load 'nobody/nothing' as a folder or Hub dataset"),
    ],
)
def test_a_bad_source_is_named(source, cause):
    assert cause in refusal(source)


@pytest.mark.parametrize(
    "path", ["train.jsonl", "sets/train.csv", "/no/such", "./sets", "a/b/c", ""]
)
def test_a_missing_path_is_not_tried_on_the_hub(path):
    assert f"no file or folder {path!r}" in refusal(path)


def test_an_empty_folder(tmp_path):
    assert str(tmp_path) in refusal(tmp_path)


def test_one_of_several_splits_is_not_guessed():
    rows = datasets.Dataset.from_list([GOOD])
    assert "one of ['easy', 'hard']" in refusal(datasets.DatasetDict(easy=rows, hard=rows))


def test_a_row_that_holds_itself():
    row = dict(GOOD)
    row["self"] = row
    assert "row 1: the row is nested over 200" in refusal([row])


def test_an_oversized_row(tmp_path):
    text = "a" * (MAX_ROW_BYTES + 1)
    assert "row 1: the row is over 64 MiB" in refusal([{"prompt": text}])
    path = write(tmp_path / "a.csv", f"prompt\n{text}")
    assert "a.csv line 2: the row is over 64 MiB" in refusal(path)
    path.unlink()
