import functools
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from env_runners.episodes.calls import CallReader
from env_runners.episodes.tools import ToolEnv
from rewards.errors import InputError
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
    return ToolEnv({"divide": divide}, {"divide": schema}, CallReader()).step(reply)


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
    ],
    ids=lambda reply: reply[11:40],
)
def test_a_malformed_call_goes_back_to_the_model(reply):
    (message,), _, terminated, _, info = step(reply)
    assert message["content"].startswith("Error: the call is malformed")
    assert info["invalid_action"] and not terminated


def test_a_reply_with_no_call_outside_its_reasoning_ends_the_episode():
    assert step("It is 4.")[2]
    assert step(f"<think>{call(a=1)}</think>It is 4.")[2]


def save_caller(folder):
    """A real model that picks its next token by the last one: a call, or an end, evenly."""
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
