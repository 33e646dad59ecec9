import copy

import datasets
import pytest

from learner.data.rows import load_rows
from tests.data.files import read, user, write

SUMS = [("2 + 4?", "6"), ("3 + 4?", "007")]


def test_trl_verl_and_gsm8k_give_the_same_rows(tmp_path):
    trl = [{"prompt": user(question), "answer": answer} for question, answer in SUMS]
    gsm8k = [{"question": question, "answer": answer} for question, answer in SUMS]
    verl = [
        {"prompt": user(question), "reward_model": {"style": "rule", "ground_truth": answer}}
        for question, answer in SUMS
    ]
    for name, rows in {"trl.jsonl": trl, "verl.parquet": verl, "gsm8k.jsonl": gsm8k}.items():
        expected = [row | same for row, same in zip(rows, trl, strict=True)]
        assert read(write(tmp_path / name, rows)) == expected


def test_null_keys_in_parts_are_not_images(tmp_path):
    parts = [{"type": "text", "text": text, "image": None} for text in ("2 + ", "4?")]
    rows = [{"prompt": [{"role": "user", "content": parts, "name": None}], "images": []}]
    assert read(write(tmp_path / "a.parquet", rows)) == [{"prompt": user("2 + 4?"), "images": []}]


def conversation(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "Go", "metadata": {"id": 3}},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "", "name": "f"},
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_and_metadata_are_kept_without_padding(tmp_path, name):
    rows = [{"prompt": conversation(x=1)}, {"prompt": conversation(y="b")}]
    assert read(write(tmp_path / name, rows)) == rows


def test_a_null_argument_written_in_json_is_kept(tmp_path):
    rows = [{"prompt": conversation(x=None)}]
    assert read(write(tmp_path / "a.jsonl", rows)) == rows


def test_known_roles_are_lower_cased_and_others_kept():
    prompt = [{"role": " User", "content": "a"}, {"role": "IPython", "content": "b"}]
    assert [m["role"] for m in load_rows([{"prompt": prompt}])[0].prompt] == ["user", "IPython"]


def test_every_row_has_every_column():
    rows = load_rows([{" Prompt": "a", "ANSWER": 1}, {"prompt": "b", "Level": 2, "Question": "q"}])
    assert rows.column_names == ["answer", "Level", "question"]
    assert rows[0].columns == {"answer": 1, "Level": None, "question": None}
    assert rows[1].prompt == "b"


def test_an_answer_wins_over_verls_ground_truth():
    row = {"prompt": "a", "answer": 0, "reward_model": {"ground_truth": 2}}
    assert read([row]) == [row]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"prompt": "problem", "answer": "gold"}, {"prompt": "p", "answer": 1}),
        ({"question": "Problem"}, {"prompt": user("p"), "question": "p", "Gold": 1}),
        ({"prompt": "problem", "answer": "problem"}, {"prompt": "p", "answer": "p", "Gold": 1}),
    ],
)
def test_renamed_columns(columns, expected):
    assert read({"source": [{"problem": "p", "Gold": 1}], "columns": columns}) == [expected]


def test_a_column_can_be_moved_out_of_the_way():
    columns = {"answer": "gold", "other_answer": "answer"}
    source = {"source": [{"prompt": "p", "answer": 1, "gold": 2}], "columns": columns}
    assert read(source) == [{"prompt": "p", "answer": 2, "other_answer": 1}]


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_rows_are_copies(wrap):
    given = [{"prompt": user("a"), "tags": ["x"]}]
    before = copy.deepcopy(given)
    rows = load_rows(wrap(given))
    rows[0].prompt.clear()
    rows[0].columns["tags"].clear()
    assert given == before == [{"prompt": rows[0].prompt, **rows[0].columns}]
