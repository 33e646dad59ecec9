"""An argument reaches its tool whole, and with the type that the tool's schema gives it."""

import json
import random
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from env_runners.episodes.agents.replies import read_reply
from env_runners.episodes.tool_calls import (
    RESPONSE_TEMPLATES,
    ResponseTemplateParser,
    ToolCallParser,
)
from env_runners.episodes.tools import ToolEnv
from rewards import think_format
from rewards.reasoning import CLOSERS, after_thinking, unclosed_opener

MARKERS = [
    *(marker for pair in CLOSERS.items() for marker in pair),
    *("<tool_call>", "</tool_call>", "<function=run>", "</function>", "</parameter>"),
    *("<parameter=cmd>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|message|>", "<|python_tag|>", "[TOOL_CALLS]"),
]
STRINGS = {"cmd": {"type": "string"}, "note": {"type": "string"}}
SCHEMAS = {"run": {"parameters": {"properties": STRINGS}}}


def xml(arguments, gap="\n"):
    tags = (f"<parameter={k}>{gap}{v}{gap}</parameter>{gap}" for k, v in arguments.items())
    return f"<tool_call>{gap}<function=run>{gap}{''.join(tags)}</function>{gap}</tool_call>"


def glm(arguments):
    tags = (f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in arguments.items())
    return f"<tool_call>run\n{''.join(tags)}</tool_call>"


def gemma(arguments):
    pairs = ",".join(f'{key}:<|"|>{value}<|"|>' for key, value in arguments.items())
    return f"<|tool_call>call:run{{{pairs}}}<tool_call|>"


def bare(arguments):
    return json.dumps({"name": "run", "arguments": arguments})


def tagged(arguments):
    return f"<tool_call>\n{bare(arguments)}\n</tool_call>"


def harmony(arguments):
    return f"<|channel|>commentary to=functions.run json<|message|>{json.dumps(arguments)}"


def declared(opening, content, transform, **options):
    field = {"open_pattern": opening, "close_pattern": r"</tool_call>\s*", "content": content}
    field |= {"content_args": options, "transform": {"function": transform}, "repeats": True}
    return ResponseTemplateParser(
        {"start_anchor": "assistant", "fields": {"tool_calls": field}}, "<|eot|>"
    )


FORMS = {
    "json": (tagged, ToolCallParser()),
    "bare json": (bare, ToolCallParser()),
    "xml": (xml, ToolCallParser()),
    "glm": (glm, ResponseTemplateParser(RESPONSE_TEMPLATES["GLM"], "<|observation|>")),
    "gemma": (gemma, ResponseTemplateParser(RESPONSE_TEMPLATES["Gemma 4"], "<|tool_response>")),
    "gpt-oss": (harmony, ResponseTemplateParser(RESPONSE_TEMPLATES["gpt-oss"], "<|call|>")),
    "declared json": (tagged, declared("<tool_call>", "json", "{content}")),
    "declared xml": (
        xml,
        declared(
            r"<tool_call>\s*<function=(?P<name>\w+)>",
            "xml-inline",
            {"name": "{name}", "arguments": "{content}"},
            tag_pattern=r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>",
            value_parser={"name": "json", "args": {"allow_non_json": True}},
        ),
    ),
}
ONE_CALL_A_REPLY = ("bare json", "gpt-oss")


def received(reply, parser, schemas=SCHEMAS):
    """What a function in `tools` is called with. An agent must be sent the same."""
    seen = []
    ToolEnv({"run": lambda **given: seen.append(given)}, schemas, parser).step(reply)
    said = read_reply(reply, (), parser, schemas, 0)
    assert [call["function"]["arguments"] for call in said.tool_calls] == seen
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_an_argument_that_holds_a_marker_arrives_whole(form):
    write, parser = FORMS[form]
    for marker in MARKERS:
        for value in (f"grep {marker} log", marker, f"a\n{marker}\nb"):
            arguments = {"cmd": value, "note": value}
            assert received(write(arguments), parser) == [arguments]
            said = read_reply(f"<think>So.</think>{write(arguments)}", (), parser, SCHEMAS, 0)
            assert said[:2] == ("<think>So.</think>", "") and len(said.tool_calls) == 1


@pytest.mark.parametrize("form", FORMS)
def test_random_calls_are_read_back_as_written_and_drafts_are_not(form):
    (write, parser), rng = FORMS[form], random.Random(0)
    pieces = [*MARKERS, "word", "7", "  indented", "\n", '"', "\\", "é", "<", "{"]

    def arguments():
        # The dots keep markers from adding up to a form's own structure, which has no escape.
        names = rng.sample(list(STRINGS), rng.randint(0, 2))
        return {name: ".".join(rng.choices(pieces, k=rng.randint(0, 6))) for name in names}

    for _ in range(200):
        calls = [arguments() for _ in range(1 if form in ONE_CALL_A_REPLY else rng.randint(1, 3))]
        opener, closer = rng.choice(list(CLOSERS.items()))
        draft = "" if form in ONE_CALL_A_REPLY else write(arguments())
        thought = rng.choice(["", f"{opener}Try {draft}?{closer}", f"Try {draft}?{closer}"])
        reply = "\n".join(map(write, calls))
        assert received(thought + reply, parser) == calls, thought + reply
        assert received(f"{opener}Try {reply}", parser) == [], reply
        assert after_thinking(f"{opener}Try {reply}") == ""


@pytest.mark.parametrize("form", [form for form in FORMS if form != "gemma"])
def test_an_argument_may_quote_whole_calls(form):
    write, parser = FORMS[form]
    inner = write({"note": "a", "cmd": "b"})
    for value in (inner, f"Either {inner} or\n{inner}."):
        arguments = {"cmd": value, "note": "outer"}
        assert received(write(arguments), parser) == [arguments]
    assert received(write({"cmd": f"Either {inner} or {inner} or none"})[:-50], parser) == []


@pytest.mark.parametrize(
    "value",
    [
        "a </parameter></function></tool_call> b",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "a </parameter><parameter=note> b",
        "a </parameter><parameter=other> b",
        "a <tool_call><function=run><parameter=cmd> b",
    ],
)
def test_an_xml_argument_may_hold_a_run_of_tags(value):
    calls = [{"cmd": value, "note": "real"}, {"cmd": "next"}]
    assert received("\n".join(map(xml, calls)), ToolCallParser()) == calls


def test_xml_on_one_line_keeps_a_closing_tag():
    arguments = {"cmd": "a </parameter> b", "note": "c"}
    assert received(xml(arguments, gap=""), ToolCallParser()) == [arguments]


def test_a_broken_call_is_malformed_whatever_it_holds():
    env = ToolEnv({"run": lambda cmd="": cmd}, SCHEMAS, ToolCallParser())
    for reply in (tagged({"cmd": "grep <think> log"})[:-20], xml({"cmd": "<think> a b"})[:-40]):
        assert env.step(reply)[4]["invalid_action"]
    unfinished = xml({"cmd": "a"}).replace("</parameter>", "")
    first, second = env.step(unfinished + xml({"cmd": "b"}))[0]
    assert "malformed" in first["content"] and second["content"] == "b"


def test_a_thought_that_the_template_opened_may_draft_a_call():
    def calls(reply):
        return received(unclosed_opener("assistant\n<think>\n", reply) + reply, ToolCallParser())

    assert calls(tagged({"cmd": "</think>"})) == []
    given_up = "<tool_call><function=run><parameter=cmd>no, wait</think>"
    assert calls(given_up + xml({"cmd": "ls"})) == [{"cmd": "ls"}]


def test_rewards_take_no_marker_in_a_call_for_a_thought():
    call = tagged({"cmd": "grep </think> <think> log"})
    assert after_thinking(f"<think>So.</think>{call}42") == f"{call}42"
    assert think_format([f"<think>So.</think>{call}", call]) == [1, 0]


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
DEFINITIONS = {
    "node": NODE,
    "code": {"type": "string"},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "integer"}]},
}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TYPED = [
    ({"oneOf": [{"type": "object"}, {"type": "array"}]}, '{"a": 1}', {"a": 1}),
    ({"oneOf": [{"anyOf": [INTEGER]}, {"type": "null"}]}, "None", None),
    ({"allOf": [{"$ref": "#/$defs/node"}]}, "{'next': {}}", {"next": {}}),
    ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "7", "7"),
    ({"$ref": "#/$defs/code"}, "7", "7"),
    ({"$ref": "#/$defs/loop"}, "7", 7),
    ({"$ref": "#"}, '{"cmd": {}}', {"cmd": {}}),
    ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "true", "true"),
    ({"enum": [1, 2]}, "2", 2),
    ({"enum": ["1", 2]}, "1", "1"),
    ({"enum": ["None", "some"]}, "None", "None"),
    ({"const": True}, "True", True),
    ({"type": ["string", "integer"]}, "7", 7),
    ({"type": ["string", "integer"]}, "1.5", "1.5"),
    ({"type": ["string", "integer"]}, "[1]", "[1]"),
    ({"type": ["string", "integer"]}, '"quoted"', '"quoted"'),
    ({"type": ["string", "array"]}, "1,2", "1,2"),
    ({"anyOf": [INTEGER | {"minimum": 10}, STRING]}, "7", "7"),
    ({"anyOf": [{"type": "array", "items": INTEGER}, STRING]}, '["a"]', '["a"]'),
    (STRING | {"nullable": True, "enum": ["a"]}, "null", None),
    ({"properties": {"a": INTEGER}}, '{"a": 1}', {"a": 1}),
    ({"items": INTEGER}, "[1]", [1]),
    ({"type": "dict"}, '{"a": 1}', {"a": 1}),
    (INTEGER | {"minimum": 10}, "7", 7),
    ({"description": "Anything."}, "7", "7"),
]


@pytest.mark.parametrize("form", ["xml", "glm", "declared xml"])
def test_an_unquoted_values_type_follows_the_whole_schema(form):
    write, parser = FORMS[form]
    for schema, text, value in TYPED:
        schemas = {"run": {"parameters": {"properties": {"cmd": schema}, "$defs": DEFINITIONS}}}
        assert repr(received(write({"cmd": text}), parser, schemas)) == repr([{"cmd": value}]), (
            schema
        )


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        ({"properties": {"note": STRING}, "additionalProperties": INTEGER}, 7),
        ({"patternProperties": {"^c": INTEGER}}, 7),
        ({"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"cmd": INTEGER}}}}, 7),
        *(
            (
                {
                    "oneOf": [
                        {"properties": {"note": {"const": note}, "cmd": INTEGER}},
                        {"properties": {"note": {"const": other}, "cmd": STRING}},
                    ]
                },
                value,
            )
            for note, other, value in (("a", "b", 7), ("b", "a", "7"))
        ),
    ],
)
def test_an_arguments_schema_may_be_anywhere_in_the_tools(parameters, value):
    schemas = {"run": {"parameters": parameters}}
    reply = xml({"cmd": "7", "note": "a"})
    assert received(reply, ToolCallParser(), schemas) == [{"cmd": value, "note": "a"}]


def test_a_remote_schema_is_never_fetched():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        remote = {"$ref": f"http://127.0.0.1:{server.server_port}/schema.json"}
        schemas = {"run": {"parameters": {"properties": {"cmd": remote}}}}
        seen = received(xml({"cmd": "[1]"}), ToolCallParser(), schemas)
        server.shutdown()
    assert (seen, asked) == ([{"cmd": [1]}], [])
