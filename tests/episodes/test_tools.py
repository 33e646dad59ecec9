import functools
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gymnasium as gym
import pytest
import torch

from env_runners.episodes.tool_calls import ToolCallParser
from env_runners.episodes.tools import ToolEnv
from learner.models.tool_schemas import load_tools
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from tests.folders import END, save_tiny_model, tiny_tokenizer
from tests.runs import rollouts

TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }}({{ t.function.description }})"
    "{% endfor %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

WEB_TOOL = '''
import httpx

client = httpx.AsyncClient(base_url="http://127.0.0.1:{port}", trust_env=False)

async def divide(a: int, b: int) -> str:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return (await client.get("/")).text
'''


def divide(a: int, b: int = 1) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


def call(name="divide", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def step(reply):
    schema = {"parameters": {"properties": {"a": {"type": "integer"}}}}
    return ToolEnv({"divide": divide}, {"divide": schema}, ToolCallParser()).step(reply)


@pytest.mark.parametrize(
    ("reply", "results"),
    [
        (f"Let me see. {call(a=6, b=4)}{call(a=1)}", ["1.5", "1.0"]),
        ('{"name": "divide", "parameters": {"a": 3}}', ["3.0"]),
        (
            "<tool_call><function=divide><parameter=a>\n8\n</parameter></function></tool_call>",
            ["8.0"],
        ),
        (call(a=1, b=0), ["Error: ZeroDivisionError: division by zero"]),
    ],
)
def test_each_call_is_answered(reply, results):
    messages, _, terminated, _, info = step(reply)
    assert [message["content"] for message in messages] == results
    assert not terminated and not info["invalid_action"]


@pytest.mark.parametrize(
    "reply",
    [
        call(a=1)[:30],
        call(c=1),
        call("__import__('os').abort"),
        "<tool_call>[1]</tool_call>",
        "<tool_call>divide(1, 2)</tool_call>",
        f"<tool_call>{'[' * 100_000}</tool_call>",
        *(
            f'<tool_call>{{"name": "divide", "arguments": {{"a": {value}}}}}</tool_call>'
            for value in ("1e999", r'"\ud800"', *("[" * n + "]" * n for n in (300, 5000)))
        ),
        *(
            f"<tool_call><function=divide><parameter=a>{value}</parameter></function></tool_call>"
            for value in ("1e999", r"'\ud800'", "[" * 5000 + "]" * 5000)
        ),
    ],
    ids=lambda reply: reply[11:60],
)
def test_a_malformed_call_goes_back_to_the_model(reply):
    (message,), _, terminated, _, info = step(reply)
    assert message["content"].startswith("Error: the call is malformed")
    assert info["invalid_action"] and not terminated


def test_a_reply_with_no_call_outside_its_reasoning_ends_the_episode():
    assert step("It is 4.")[2]
    assert step(f"<think>{call(a=1)}</think>It is 4.")[2]


def save_caller(folder, noise=0.0):
    """A real model that picks its next token by the last one: a call, or an end, evenly.

    With `noise`, its log-probs also depend on all that it has read.
    """
    from transformers import AutoModelForCausalLM

    save_tiny_model(folder, template=TEMPLATE, tie_word_embeddings=False)
    tokenizer, model = tiny_tokenizer(TEMPLATE), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens([call(a=6, b=4)])
    asks = len(tokenizer) - 1
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(1.0 if "norm" in name else 0.0)
        model.model.embed_tokens.weight[:, 0] = 1
        model.model.embed_tokens.weight[asks] = torch.eye(64)[1]
        model.lm_head.weight[[asks, END], 0] = model.lm_head.weight[END, 1] = 4
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_calls_and_results_reach_reward_functions_as_messages(build, engine_name, tmp_path):
    def calls(completions):
        return [sum(m["role"] == "tool" and m["content"] == "1.5" for m in c) for c in completions]

    keys = {"model_id": save_caller(tmp_path / "model"), "output_dir": tmp_path / "run"}
    algorithm = build(
        engine=engine_name, tools=[divide], rewards=[calls], num_generations=8, **keys
    )
    result = algorithm.train()
    assert result["reward"] == result["episodes/mean_turns"] - 1 > 0
    assert result["sampling/sampling_logp_difference/max"] < 1e-3
    best = max(rollouts(tmp_path / "run")[0][0]["completions"], key=lambda c: c["reward"])
    asked, answered = best["messages"][:2]
    assert asked["tool_calls"][0]["function"] == {"name": "divide", "arguments": {"a": 6, "b": 4}}
    assert answered == {"role": "tool", "name": "divide", "content": "1.5"}


def test_a_template_without_tools_and_a_tool_without_a_description_are_refused(build):
    def bare(a):
        return a

    with pytest.raises(InputError, match="chat template doesn't describe tools"):
        build(tools=[divide])
    with pytest.raises(InputError, match="needs type hints, and a docstring"):
        build(tools=[bare])


def test_an_async_tool_keeps_one_http_client_over_all_calls(build, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # so that connections are kept

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "3")
            self.end_headers()
            self.wfile.write(b"1.5")

    def answered(completions):
        return [sum(m["content"] == "1.5" for m in messages) for messages in completions]

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "web.py").write_text(WEB_TOOL.format(port=server.server_port))
        keys = {"model_id": save_caller(tmp_path / "model"), "num_generations": 8}
        algorithm = build(tools=[f"{tmp_path}/web.py:divide"], rewards=[answered], **keys)
        results = [algorithm.train() for _ in range(2)]
        server.shutdown()
    for result in results:
        assert result["reward"] == result["episodes/mean_turns"] - 1 > 0
        assert result["episodes/tool_errors"] == 0


def test_a_tools_errors_are_counted(build, tmp_path):
    @functools.wraps(divide)
    async def broken(a, b=1):
        sys.exit("A bug.")

    keys = {"model_id": save_caller(tmp_path / "model"), "num_generations": 8}
    result = build(tools=[broken], **keys).train()
    calls = 16 * result["episodes/mean_turns"] - result["episodes/terminated"]
    assert result["episodes/tool_errors"] == calls > 0
    assert result["episodes/invalid_actions"] == result["episodes/failed"] == 0


SCHEMA = {
    "type": "function",
    "function": {"name": "divide", "parameters": {"properties": {"a": {}}, "required": ["a"]}},
}


class Desk(gym.Env):
    """Runs the calls that it is given, and pays for each. A reply with none ends it."""

    def __init__(self, answer=lambda results: results):
        self.answer = answer

    def reset(self, *, seed=None, options=None):
        return "Divide.", {}

    def step(self, action):
        results = [str(divide(**call["arguments"])) for call in action.tool_calls]
        return self.answer(results), len(results), not results, False, {"saw": len(action)}


def halve(a: int) -> str:
    """Halves.

    Args:
        a: A number.
    """
    return f"{a / 2}\ud800"


@pytest.mark.parametrize(
    ("answer", "contents"),
    [
        (lambda results: results, ["2.0", "4.0"]),
        (lambda results: [{"role": "tool", "content": r} for r in results], ["2.0", "4.0"]),
        (" and ".join, ["2.0 and 4.0"]),
    ],
    ids=["texts", "messages", "one text"],
)
def test_an_env_answers_the_calls_to_its_schemas_beside_the_functions(answer, contents):
    tools, schemas = load_tools(Settings(env=Desk, tools=[SCHEMA, halve]))
    env = ToolEnv(tools, schemas, ToolCallParser(), lambda: Desk(answer))
    results, reward, *_, info = env.step(call(a=2) + call("halve", a=1) + call(a=4) + call(b=1))
    malformed = "Error: the call is malformed: missing a required argument: 'a'"
    assert [r["content"] for r in results] == [contents[0], halve(1), *contents[1:], malformed]
    assert (results[0]["name"], reward, info["invalid_action"]) == ("divide", 2, True)
    assert env.step(call("halve", a=1))[1:3] == (None, False)  # The env wasn't stepped.
    assert env.step("Done.")[1:3] == (0, True)


@pytest.mark.parametrize("runs_it", ["env", "function"])
def test_an_env_and_tools_train_together(build, tmp_path, runs_it):
    @functools.wraps(divide)
    def odd(a, b=1):
        return "1.5\ud800"

    def calls(completions):
        return [sum(m["role"] == "tool" and "1.5" in m["content"] for m in c) for c in completions]

    keys = {"model_id": save_caller(tmp_path / "model"), "output_dir": tmp_path / "run"}
    keys |= {"tools": [SCHEMA if runs_it == "env" else odd], "num_generations": 8}
    result = build(env=Desk, dataset=None, rewards=[calls], **keys).train()
    assert result["rewards/calls/mean"] == result["episodes/mean_turns"] - 1 > 0
    assert result["rewards/env/mean"] == result["rewards/calls/mean"] * (runs_it == "env")
    assert result["episodes/terminated"] == 16 and "env/saw" in result
    assert result["sampling/sampling_logp_difference/max"] < 1e-3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": [SCHEMA]}, "divide is a schema, which an env must run"),
        ({"tools": [SCHEMA, divide], "env": Desk}, "two named divide"),
        ({"tools": [{"type": "web_search"}], "env": Desk}, "isn't a function's schema"),
        ({"tools": [{"name": "a", "input_schema": {}}], "env": Desk}, "go under parameters"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_tools(Settings(**keys))
