import json
import os
import subprocess
import sys

import datasets
import numpy as np
import pytest

from learner.data.columns import ColumnReader
from learner.data.rows import load_rows
from learner.data.sources import SourceReader, SourceSpec
from rewards.base.errors import InputError
from tests.data.files import SUFFIXES, read, write

TRAIN = [{"prompt": "a", "answer": "007"}, {"prompt": "b", "answer": "8"}]
TEST = [{"prompt": "c", "answer": "9"}]
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/first.SUFFIX}
  - {split: test, path: main/second.SUFFIX}
- config_name: hard
  data_files:
  - {split: contest, path: hard/all.SUFFIX}
---
"""


def repository(folder, suffix):
    write(folder / "README.md", CARD.replace(".SUFFIX", suffix))
    for name, rows in {"main/first": TRAIN, "main/second": TEST, "hard/all": TRAIN[1:]}.items():
        write(folder / f"{name}{suffix}", rows)
    return folder


def splits():
    make = datasets.Dataset.from_list
    return datasets.DatasetDict(train=make(TRAIN), test=make(TEST))


@pytest.mark.parametrize(
    "make",
    [
        lambda: TRAIN,
        lambda: iter(TRAIN),
        lambda: datasets.Dataset.from_list(TRAIN).with_format("numpy"),
        lambda: datasets.Dataset.from_list(TEST + TRAIN[::-1]).select([2, 1]),
        lambda: datasets.Dataset.from_list(TRAIN).to_iterable_dataset(),
        splits,
    ],
)
def test_python_sources_and_functions_that_return_them(make):
    assert read(make()) == read(make) == TRAIN


def test_a_transform_is_applied():
    dataset = datasets.Dataset.from_list([{"text": "a"}])
    assert read(dataset.with_transform(lambda batch: {"prompt": batch["text"]})) == [
        {"prompt": "a"}
    ]


def test_numpy_values_become_plain():
    rows = [{"prompt": np.str_("a"), "n": np.int64(3), "xs": {"k": np.arange(2)}, "set": {1}}]
    assert repr(read(rows)) == repr([{"prompt": "a", "n": 3, "xs": {"k": [0, 1]}, "set": {1}}])


def test_a_function_in_a_file(tmp_path):
    path = write(tmp_path / "make.py", f"def rows():\n    yield from {TRAIN}\n")
    assert read(f"{path}:rows") == TRAIN
    assert load_rows(f"{path}:rows")[1].origin == "make.py:rows row 2"


def test_saved_folders(tmp_path):
    splits().save_to_disk(tmp_path / "both")
    assert read(tmp_path / "both") == TRAIN
    assert read(tmp_path / "both", default_split="test") == TEST
    assert read({"source": tmp_path / "both", "split": "test"}) == TEST
    assert read(tmp_path / "both" / "train", default_split="test") == TRAIN


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_folder_of_files_is_read_in_order_of_name(tmp_path, suffix):
    write(tmp_path / f"b{suffix}", TEST)
    write(tmp_path / f"a{suffix}", TRAIN)
    assert read(tmp_path, default_split="test") == TRAIN + TEST
    assert load_rows(tmp_path)[-1].origin.startswith(f"b{suffix} ")


def test_file_names_give_splits_and_strays_are_reported(tmp_path, caplog):
    for name, rows in {"train.csv": TRAIN, "test.csv": TEST, "more.csv": TEST}.items():
        write(tmp_path / name, rows)
    assert read(tmp_path) == TRAIN
    assert read(tmp_path, default_split="test") == TEST
    assert "['more.csv']" in caplog.text


def test_links_are_followed_and_another_format_is_reported(tmp_path, caplog):
    write(tmp_path / "set" / "a.jsonl", TRAIN)
    write(tmp_path / "set" / "c.csv", TRAIN)
    blob = write(tmp_path / "b.jsonl", TEST).rename(tmp_path / "blob")
    (tmp_path / "set" / "b.jsonl").symlink_to(blob)
    assert read(tmp_path / "set") == TRAIN + TEST
    assert "['c.csv']" in caplog.text


def test_subsets_and_splits_of_a_repository(tmp_path):
    source = str(repository(tmp_path, ".csv"))
    assert read({"source": source, "subset": "main"}) == TRAIN
    assert read({"source": source, "subset": "main", "split": "test"}) == TEST
    assert read({"source": source, "subset": "hard"}) == TRAIN[1:]
    for choice in ({}, {"subset": "mian"}):
        with pytest.raises(InputError, match=r"(?s)subset.*'main', 'hard'"):
            load_rows({"source": source, **choice})
    with pytest.raises(InputError, match=r"no split 'train'.*\['contest'\]"):
        load_rows({"source": source, "subset": "hard", "split": "train"})


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_the_download_route_of_hub_datasets(tmp_path, suffix):
    source = str(repository(tmp_path, suffix))
    opener = SourceReader(SourceSpec(source, subset="main"), "train", ColumnReader({}).header_names)
    shards = opener._repository(source, folder=None)
    assert [record for shard in shards for _, record in shard.records] == TRAIN


@pytest.mark.parametrize("in_folder", [False, True])
def test_an_edit_reaches_the_next_load_and_not_this_one(tmp_path, in_folder):
    path = write(tmp_path / "train.jsonl", TRAIN)
    source = tmp_path if in_folder else path
    before, times = load_rows(source), path.stat()
    write(path, TRAIN[::-1])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert read(source) == TRAIN[::-1]
    assert [row.prompt for row in before] == ["a", "b"]


def test_the_fingerprint_follows_the_rows_alone(tmp_path):
    same = [TRAIN, splits(), *(write(tmp_path / f"a{suffix}", TRAIN) for suffix in SUFFIXES)]
    assert len({load_rows(source).fingerprint for source in same}) == 1
    others = [TRAIN, TRAIN[:1], TRAIN[::-1], TRAIN + TEST, [TRAIN[0], TRAIN[1] | {"answer": 8}]]
    assert len({load_rows(source).fingerprint for source in others}) == len(others)


def test_the_fingerprint_is_the_same_in_a_process_without_datasets():
    rows = [{"prompt": "a", "answer": set("abcdefgh")}]
    code = (
        "import sys; from learner.data.rows import load_rows;"
        f"print(load_rows({rows}).fingerprint, 'datasets' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == [load_rows(rows).fingerprint, "False"]


@pytest.mark.parametrize("option", ["field: data", "encoding: latin-1"])
def test_a_cards_reading_options_hold_as_in_datasets(tmp_path, option):
    rows, name = [{"prompt": "café", "answer": "a"}], "a.json" if "field" in option else "a.csv"
    both = json.dumps({"notes": [{"prompt": "no"}], "data": rows}), "prompt,answer\ncafé,a\n"
    (tmp_path / name).write_text(both[name == "a.csv"], encoding="latin-1")
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n  {option}\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert read(tmp_path) == datasets.load_dataset(str(tmp_path), split="train").to_list() == rows
    shards = SourceReader(
        SourceSpec(str(tmp_path)), "train", ColumnReader({}).header_names
    )._repository(str(tmp_path), None)
    assert [record for shard in shards for _, record in shard.records] == rows


def test_a_list_of_files_is_read_in_its_order(tmp_path):
    files = [write(tmp_path / "z.jsonl", TRAIN), str(write(tmp_path / "a.parquet", TEST))]
    assert read(files) == read({"source": files}) == TRAIN + TEST
    with pytest.raises(InputError, match=r"no file or folder 'b\.csv'"):
        load_rows([*files, "b.csv"])
