"""Demonstrations as people have them, and in an earlier run's folder."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from env_runners.prompts.turn_delimiters import calling
from learner.data.demonstration_layouts import DemonstrationReader
from learner.data.rows import read_rows
from learner.storage.passing_rollouts import passing_rollouts
from rewards.base.errors import InputError
from tests.episodes.test_demonstration_ids import reply, user

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, user("Add.\n\n1 and 2"), reply("3")]
SHAREGPT = [{"from": "human", "value": "Add.\n\n1 and 2"}, {"from": "gpt", "value": "3"}]
LAYOUTS = {
    "messages": {"messages": CHAT, "prompt": "Add."},
    "prompt and completion": {"prompt": CHAT[:2], "completion": CHAT[2:]},
    "a completion as text": {"prompt": CHAT[:2], "completion": "3"},
    "a chat and its last reply": {"messages": CHAT[:2], "response": "3"},
    "question": {"system": "Be brief.", "Question": "Add.\n\n1 and 2", "completion": 3},
    "ShareGPT": {"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]},
    "ShareGPT with a system column": {"conversations": SHAREGPT, "system": "Be brief."},
    "Alpaca": {"instruction": "Add.", "input": "1 and 2", "output": "3", "system": "Be brief."},
}


def read(source):
    rows = read_rows(source, "demonstrations", DemonstrationReader, read_run=passing_rollouts)
    return [rows[index] for index in range(len(rows))]


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_every_layout_gives_the_same_chat(layout, suffix, tmp_path):
    rows = read(save(tmp_path / f"rows.{suffix}", [LAYOUTS[layout]] * 2))
    assert [row.prompt for row in rows] == [CHAT] * 2


def test_a_plain_prompt_gets_no_template_as_in_a_dataset():
    (row,) = read([{"prompt": "1 + 2 =", "completion": " 3"}])
    assert (row.prompt, row.columns["completion"]) == ("1 + 2 =", " 3")


def test_a_column_that_the_user_names_wins():
    rows = [{"problem": "Add.", "answer": "3", "prompt": "Old", "output": "Old", "messages": CHAT}]
    (row,) = read({"source": rows, "columns": {"question": "problem", "completion": "answer"}})
    assert row.prompt == [user("Add."), reply("3")]
    assert read({"source": rows, "columns": {"messages": "messages"}})[0].prompt == CHAT


def test_replies_in_a_prompt_a_greeting_and_those_of_weight_0_are_not_trained():
    turn = [user("?"), reply("!")]
    rows = [
        {"prompt": [*turn, user("?")], "completion": "!"},
        {"messages": [reply("Hello."), *turn]},
        {"messages": [user("?"), reply("!", weight=0), user("?"), reply("!", weight=1)]},
        {"instruction": "?", "input": "", "output": "!", "history": [["?", "!"]]},
    ]
    weights = [
        [m.get("weight", 1) for m in r.prompt if m["role"] == "assistant"] for r in read(rows)
    ]
    assert weights == [[0, 1], [0, 1], [0, 1], [1, 1]]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_calls_and_results_take_the_form_that_an_episode_has(suffix, tmp_path):
    def openai(name, arguments):
        return {"id": name * 2, "function": {"name": name, "arguments": json.dumps(arguments)}}

    calls = [("a", {"x": 1}), ("b", {})]
    results = [{"role": "tool", "tool_call_id": name * 2, "content": name} for name in "ba"]
    asked = [user("?"), reply(None, tool_calls=[openai(*call) for call in calls])]
    listed = json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls[::-1]])
    said = {"human": "?", "function_call": listed, "observation": "b", "tool": "a", "gpt": "!"}
    schemas = json.dumps([{"name": name, "parameters": {}} for name in "ab"])
    rows = [
        {"messages": [*asked, *results, reply("!")], "conversations": None, "tools": schemas},
        {"conversations": [{"from": who, "value": said[who]} for who in said], "tools": schemas},
    ]
    named = [{"role": "tool", "content": name, "name": name} for name in "ba"]
    for row, order in zip(read(save(tmp_path / f"rows.{suffix}", rows)), (1, -1), strict=True):
        assert row.prompt == [user("?"), calling(calls[::order]), *named, reply("!")]
        assert len(row.template_kwargs["tools"]) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("?")]}, "no assistant message"),
        ({"messages": [user("?"), reply("!", weight=0)]}, "no assistant message"),
        ({"messages": [user("?"), reply(None)]}, "content of a 'assistant' message is None"),
        ({"messages": [user("?"), reply("!", weight=0.5)]}, "weight 0.5"),
        ({"messages": "Hello"}, "Give a list"),
        (
            {"messages": [user("?"), reply("", tool_calls=[{"name": "a", "arguments": "{"}])]},
            "call",
        ),
        ({"prompt": "?", "completion": None}, "no reply. Fill it in"),
        ({"prompt": "?", "completion": float("nan")}, "no reply|is nan"),
        ({"prompt": "?", "completion": [reply("!")]}, "question: prompt"),
        ({"question": "?", "answer": "1"}, "completion: answer"),
        ({"text": "A whole document."}, "no chat and no prompt"),
        ({"instruction": "?", "output": "!", "history": ["?"]}, "pairs"),
    ],
)
def test_a_bad_row_is_refused_by_its_place(row, message):
    with pytest.raises(InputError, match=rf"^demonstrations: demonstrations \w+ \d: .*({message})"):
        read([{"messages": CHAT}, row])


def write_run(folder, groups, keys=""):
    (folder / "rollouts").mkdir(parents=True)
    (folder / "config.yaml").write_text(f"format_version: 3\n{keys}")
    save(folder / "rollouts" / "000001.jsonl", groups)
    held_out = {"prompt": [user("Held out")], "completions": [said("!")]}
    save(folder / "rollouts" / "000001-evaluation.jsonl", [held_out])
    return str(folder)


def said(text, reward=1.0, **fields):
    return {"messages": [reply(text)], "reward": reward, "rewards": {"right": 1 - reward}} | fields


def test_a_runs_folder_gives_each_whole_passing_training_completion_once(tmp_path):
    completions = [
        said("a"),
        said("a"),
        said("b", 0.0),
        said("c", cut=True),
        said("d", failed=True),
    ]
    groups = [{"prompt": [user("?")], "completions": completions, "chat_template_kwargs": {"x": 1}}]
    groups += [{"prompt": "Plain", "completions": [said("e")]}]
    groups += [{"prompt": [user("?"), reply("f")], "completions": [said("fg")]}]
    first, plain, prefilled = read(write_run(tmp_path / "run", groups))
    assert (first.prompt, first.template_kwargs) == ([user("?"), reply("a")], {"x": 1})
    assert first.origin == "run/rollouts/000001.jsonl line 1"
    assert (plain.prompt, plain.columns["completion"]) == ("Plain", "e")
    assert prefilled.prompt == [user("?"), reply("fg")]
    (other,) = read(write_run(tmp_path / "other", groups, "pass_reward: right"))
    assert other.prompt[-1] == reply("b")
    with pytest.raises(InputError, match="reached its pass_threshold"):
        read(write_run(tmp_path / "none", groups, "pass_threshold: 2"))


def test_each_reply_of_an_agents_branches_is_trained_once(tmp_path):
    messages = [reply("a"), user("b?"), reply("b"), user("c?"), reply("c"), user("New"), reply("d")]
    places = [(0, None, 1), (2, 1, 3), (4, 1, 5), (6, None, 7)]
    calls = [dict(zip(("start", "follows", "reply"), own, strict=True)) for own in places]
    groups = [{"prompt": [user("a?")], "completions": [said("", messages=messages, calls=calls)]}]
    chats = [row.prompt for row in read(write_run(tmp_path / "run", groups))]
    assert chats == [
        [user("New"), reply("d")],
        [user("a?"), reply("a"), user("c?"), reply("c")],
        [user("a?"), reply("a", weight=0), user("b?"), reply("b")],
    ]


def test_a_run_with_images_is_refused_since_it_keeps_only_thumbnails(tmp_path):
    prompt = [user([{"type": "image", "file": "images/0.jpg"}])]
    with pytest.raises(InputError, match="thumbnail"):
        read(write_run(tmp_path / "run", [{"prompt": prompt, "completions": [said("a")]}]))
