"""The columns that go to the chat template, and chats that a cell holds as text."""

import json

import pytest

from env_runners.episodes.episode_config import row_turn
from env_runners.prompts.chat import Chat, Context, Turn
from learner.data.rows import load_rows
from rewards.base.errors import InputError
from tests.data.files import read, user, write
from tests.folders import END, EOS, TEMPLATE, tiny_tokenizer

WITH_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + TEMPLATE


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    function = {"name": name, "description": f"Gives the {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


WEATHER, PRICE = tool("weather", "city"), tool("price", "item")


def chat(template=WITH_TOOLS, **kwargs):
    return Chat(tiny_tokenizer(template), frozenset({EOS, END}), template_kwargs=kwargs)


def prompts(source, own=None):
    own = own or chat()
    return [own.tokenizer.decode(own.begin(row_turn(row)).ids) for row in load_rows(source)]


def templated(**kwargs):
    options = {"tokenize": False, "add_generation_prompt": True, **kwargs}
    return tiny_tokenizer(WITH_TOOLS).apply_chat_template(user("Go"), **options)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        *[("a.jsonl", list), ("a.parquet", list), ("a.parquet", json.dumps), ("a.csv", json.dumps)],
        ("a.csv", repr),
        ("a.parquet", lambda tools: list(map(json.dumps, tools))),
        ("a.jsonl", lambda tools: [each["function"] for each in tools]),
    ],
)
def test_each_prompt_shows_its_own_rows_tools(tmp_path, name, encode):
    each = [[WEATHER], [PRICE, WEATHER], []]
    rows = [{"question": "Go", "tools": encode(tools)} for tools in each]
    path = write(tmp_path / name, [*rows, {"question": "Go", "tools": None}])
    assert prompts(path) == [templated(tools=tools) for tools in [*each, None]]
    assert [row["tools"] for row in read(path)][:3] == [row["tools"] for row in rows]


def test_a_null_default_is_kept_and_padding_in_json_is_not():
    padded, meant = tool("weather", "city"), tool("weather", "city")
    for one in padded, meant:
        one["function"]["parameters"]["properties"]["city"]["default"] = None
    padded["function"]["parameters"]["properties"]["item"] = None
    assert prompts([{"question": "Go", "Tools": [padded]}]) == [templated(tools=[meant])]


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_anthropics_and_mcps_schemas_are_shown_as_openais(key):
    own = {key if name == "parameters" else name: v for name, v in WEATHER["function"].items()}
    assert prompts([{"question": "Go", "tools": [own]}]) == [templated(tools=[WEATHER])]


def test_a_rows_template_keywords_win_over_the_runs(tmp_path):
    each = [{"enable_thinking": False}, {"enable_thinking": None}, None]
    rows = [{"question": "Go", "chat_template_kwargs": kwargs} for kwargs in each]
    shown = prompts(write(tmp_path / "a.parquet", rows), chat(enable_thinking=True))
    assert shown == [templated(), *[templated(enable_thinking=True)] * 2]


def test_a_rows_keywords_hold_in_later_turns():
    turn = Turn(user("More"), template_kwargs={"enable_thinking": True})
    assert chat().tokenizer.decode(chat().append_turn(Context([END]), turn).ids).endswith("<think>")


def test_a_template_that_ignores_tools_is_refused_even_if_the_question_names_them():
    with pytest.raises(InputError, match=r"column 'tools'.* doesn't describe tools"):
        prompts([{"question": "The weather?", "tools": [WEATHER]}], chat(TEMPLATE))


def test_a_row_chooses_among_the_runs_tools():
    rows = [{"question": "Go", "tools": [PRICE]}, {"question": "Go"}]
    both = chat(tools=[WEATHER, PRICE])
    assert prompts(rows, both) == [templated(tools=[PRICE]), templated(tools=[WEATHER, PRICE])]
    with pytest.raises(InputError, match="offers price, but the run's tools are weather"):
        prompts(rows, chat(tools=[WEATHER]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "The weather?", "tools": [WEATHER]}, "column 'tools' would be left out"),
        ({"prompt": "Go", "chat_template_kwargs": {"a": 1}}, "'chat_template_kwargs' would be"),
        ({"tools": json.dumps([WEATHER])[:-3]}, "broken JSON"),
        ({"tools": [{"description": "Nameless"}]}, "isn't a function's schema"),
        ({"tools": [WEATHER, "price"]}, "Write every item"),
        ({"tools": [{"name": "f", "arguments": {}}]}, "'arguments'"),
        ({"tools": [len]}, "holds the function"),
        ({"chat_template_kwargs": "fast"}, "Give a mapping"),
        ({"chat_template_kwargs": '{"tokenize": true}'}, "'tokenize', which a row can't set"),
    ],
)
def test_what_the_template_cannot_get_is_refused_by_row(row, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        load_rows([{"question": "Go"}, {"question": "Go", **row}])


def test_a_string_that_already_shows_its_tools_is_used_as_it_is():
    text = templated(tools=[WEATHER])
    assert load_rows([{"prompt": text, "tools": [WEATHER]}])[0].prompt == text


def test_tools_that_are_no_schemas_go_to_reward_functions_with_a_warning(caplog):
    rows = [{"question": "Go", "tools": cell} for cell in ("hammer, saw", ["search"])]
    assert prompts(rows) == [templated()] * 2
    assert caplog.text.count("which is no schema") == 1


def test_these_columns_count_in_the_fingerprint_as_stored_runs_have_them():
    row = {"question": "Go", "Tools": [WEATHER], "chat_template_kwargs": {"a": 1}}
    assert load_rows([row]).fingerprint == "8ab5e90cc4fd450ddbb200d73ee1b075"


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's 2 + 2?"}]


@pytest.mark.parametrize("column", ["prompt", "question"])
@pytest.mark.parametrize(
    "cell",
    [
        json.dumps(CHAT),
        f" {json.dumps(CHAT, indent=2)}\n",
        repr(CHAT),
        json.dumps(json.dumps(CHAT)),
        json.dumps({"messages": CHAT}),
    ],
)
def test_a_chat_in_a_cell_is_read_as_one(tmp_path, column, cell):
    assert load_rows(write(tmp_path / "a.csv", [{column: cell}]))[0].prompt == CHAT


def test_one_message_as_text_and_a_question_of_messages_are_chats():
    rows = load_rows([{"prompt": json.dumps(CHAT[1])}, {"question": CHAT}])
    assert [row.prompt for row in rows] == [CHAT[1:], CHAT]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (json.dumps(CHAT)[:-9], "looks like a chat"),
        (repr(CHAT).replace("}, {", "}\n {"), "looks like a chat"),  # a NumPy array
        ('[{role: "user", content: "Hi"}]', "looks like a chat"),
        (json.dumps([{"from": "human", "value": "Hi"}]), "has no role"),
        (json.dumps({"messages": CHAT, "tools": []}), "beside other keys"),
    ],
)
def test_a_chat_that_cannot_be_read_is_not_shown_as_text(cell, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        load_rows([{"prompt": cell}])


@pytest.mark.parametrize(
    "text",
    [
        f"Summarise: {json.dumps(CHAT)}",
        f"{json.dumps(CHAT)}\nSummarise this chat.",
        '{"name": "Ann", "role": "user"}',
        '[{"from": "Paris", "value": 3}]',
        "[1, 2, 3]",
    ],
)
def test_other_text_stays_text(text):
    assert load_rows([{"prompt": text}])[0].prompt == text


@pytest.mark.parametrize("cell", [CHAT, json.dumps(CHAT)])
def test_chats_beside_the_prompts_are_named_in_a_warning(caplog, cell):
    row = {
        "question": "Go",
        "messages": cell,
        "completion": [{"role": "assistant", "content": "4"}],
    }
    load_rows([row | {"messages": None}, row, row])
    assert caplog.text.count("holds chats") == caplog.text.count("'messages' holds chats") == 1
    load_rows({"source": [row], "columns": {"history": "messages"}})
    assert caplog.text.count("holds chats") == 1


def test_verls_layout_keeps_its_chat_and_its_gold_in_a_csv_file(tmp_path):
    path = write(tmp_path / "a.csv", [{"prompt": CHAT, "reward_model": {"ground_truth": "4"}}])
    assert (read(path)[0]["prompt"], read(path)[0]["answer"]) == (CHAT, "4")


def test_a_messages_column_alone_is_refused_with_its_remedy():
    with pytest.raises(InputError, match=r"columns: \{prompt: messages\}"):
        load_rows([{"messages": CHAT}])
