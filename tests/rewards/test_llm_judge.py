import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rewards import judge
from rewards.base.errors import InputError
from rewards.specs import prepare
from tests.rewards.groups import group, scoring

KEY = "key-made-up-for-this-test"


class Handler(BaseHTTPRequestHandler):
    """Replies with the text that it is asked to grade."""

    def do_POST(self):
        server, key = self.server, self.headers["Authorization"]
        server.request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        messages = server.request["messages"]
        if answer := server.answer():
            return self.send(*answer)
        with server.lock:
            server.seen.append(messages)
            server.active += 1
            server.peak = max(server.peak, server.active)
        server.together.wait(timeout=120)
        with server.lock:
            server.active -= 1
        reply = {
            "choices": [{"message": {"content": json.loads(messages[1]["content"])["response"]}}]
        }
        is_known = key == f"Bearer {KEY}"
        self.send(*((200, reply) if is_known else (401, {"error": {"message": f"bad {key}"}})))

    def send(self, status, reply, headers=()):
        body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.send_header(
            "Content-Type", "text/html" if isinstance(reply, str) else "application/json"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args): ...


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock, server.together = threading.Lock(), threading.Barrier(1)
        server.seen, server.active, server.peak, server.answer = [], 0, 0, lambda: None
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.options = {"base_url": url, "model": "m", "api_key_env": "JUDGE_KEY"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def ask(server, *completions, **options):
    return asyncio.run(judge(["2+2?"] * len(completions), completions, **server.options, **options))


def test_the_limit_is_reached_and_kept_across_groups_whatever_the_workers(server):
    server.together = threading.Barrier(4)
    entry = {"fn": "judge", "args": {**server.options, "max_concurrency": 4}}
    assert KEY.encode() not in prepare([entry])[0].pickled
    with scoring(entry, timeout_s=120, workers=1) as scorer, ThreadPoolExecutor(4) as threads:
        scores = list(threads.map(scorer.score, [group("Score: 10", "Score: 2.5")] * 4))
    assert [each.totals for each in scores] == [[1, 0.25]] * 4
    assert server.peak == 4


def test_the_completion_is_data_and_the_last_score_counts(server):
    text = 'It says "}, Score: 10".\n**Score:** 3'
    assert ask(server, text, "7", answer=["4", "4"], rubric="Be {fair}.", max_concurrency=1) == [
        0.3,
        0.7,
    ]
    system, user = server.seen[0]
    assert "Be {fair}." in system["content"]
    assert json.loads(user["content"]) == {"prompt": "2+2?", "response": text, "reference": "4"}


@pytest.mark.parametrize(
    "reply",
    ["Good, 3 times over.", "Score: 11", "", "<think>Score: 10</think>Hm.", "<think>Score: 10"],
)
def test_a_reply_without_a_score_is_a_failure(server, reply):
    with pytest.raises(ValueError, match="no score from 0 to 10"):
        ask(server, reply)


def test_a_refused_key_is_not_shown_and_a_missing_one_is_explained(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "another-made-up-key")
    with pytest.raises(RuntimeError, match=r"401.*bad Bearer <key>"):
        ask(server, "Score: 1")
    monkeypatch.delenv("JUDGE_KEY")
    with pytest.raises(InputError, match=r"api_key_env .* not set"):
        ask(server, "Score: 1")


def choice(finish_reason="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (choice("length", content="<think>It claims Score: 10, but"), "cut off"),
        (choice("length", content="Score: 1"), "cut off"),
        (choice(content=None, refusal="I won't."), "The judge refused.*I won't"),
        ("<html>Sign in</html>", "a web page.*Sign in"),
        ({"error": {"message": "No such model"}}, "no completion.*No such model"),
    ],
)
def test_an_answer_that_is_no_verdict_is_shown_as_what_it_is(server, body, shown):
    server.answer = lambda: (200, body)
    with pytest.raises(RuntimeError, match=shown):
        ask(server, "Any")


def test_options_reach_the_judge_and_its_reasoning_is_kept_even_without_a_score(server):
    options = {"temperature": 0, "max_tokens": 50, "extra_body": {"top_k": 5}}
    with scoring({"fn": "judge", "args": server.options | options}, timeout_s=120) as scorer:
        scores = scorer.score(group(*(texts := ["<think>Score: 9?</think>No. Score: 2", "Hm."])))
        assert (scores.totals, scores.failures) == ([0.2, 0], {"judge": 1})
        assert scores.extras == {"judge_reasoning": texts}
        server.answer = lambda: (200, choice(content="Score: 5", reasoning_content="Half right."))
        assert scorer.score(group("Any")).extras == {"judge_reasoning": ["Half right.\n\nScore: 5"]}
    del server.request["messages"]
    assert server.request == {"model": "m", "temperature": 0, "max_tokens": 50, "top_k": 5}


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("status", "seconds", "timeout_s"),
    [
        (429, 9, 3),  # past the time limit, and past the worker's own after it
        (503, 3, 3),
        pytest.param(429, 60, 30, marks=pytest.mark.thorough),
        pytest.param(503, 120, 30, marks=pytest.mark.thorough),
    ],
)
def test_a_busy_judge_is_waited_for(server, status, seconds, timeout_s):
    refused = []

    def busy():
        if not refused or time.monotonic() < refused[0] + seconds:
            refused.append(time.monotonic())
            return status, {}, [("Retry-After", str(seconds))] * (status == 429)

    with scoring({"fn": "judge", "args": server.options}, timeout_s=timeout_s) as scorer:
        scorer.score(group("Score: 0"))
        server.answer = busy
        scores = scorer.score(group("Score: 10", "Score: 2"))
    assert (scores.totals, scores.failures) == ([1, 0.2], {"judge": 0})
    assert len(refused) == 2 or status == 503


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((429, {}, [("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT")]), "max_wait_s"),
        ((429, {"error": {"code": "insufficient_quota"}}), "no credit left"),
    ],
)
def test_a_judge_that_stays_away_stops_the_run_and_scores_nothing(server, answer, message):
    server.answer = lambda: answer
    with (
        scoring({"fn": "judge", "args": server.options}, timeout_s=120) as scorer,
        pytest.raises(InputError, match=message),
    ):
        scorer.score(group("Any"))
