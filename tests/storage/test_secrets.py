import json
import os
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from ray import cloudpickle, tune

from env_runners.secret_masking import masked_rollout
from learner import GRPO, GRPOConfig
from learner.report.page import write_report
from learner.settings.config_files import describe
from rewards.base import secret_masker
from rewards.base.errors import InputError
from rewards.base.secret_masker import hidden, masked
from tests.runs import ROWS, assert_equal, cohort, lines, rollouts, weights, write_project

CODE = """
import os
import subprocess

import gymnasium

class Echo(gymnasium.Env):
    def __init__(self, api_key):
        self.api_key = api_key

    def reset(self, seed=None, options=None):
        print("The env has", self.api_key, flush=True)
        subprocess.run(["echo", "Its child has", self.api_key])
        return f"Say something to {self.api_key}.", {}

    def step(self, action):
        return "", len(action), True, False, {f"calls with {self.api_key}": 1}

def telling(completions, log_extra, log_metric, copy):
    os.write(2, f"The reward has {copy}\\n".encode())
    log_extra("request", [{"sent": [copy], copy: 1}] * len(completions))
    log_metric(copy, 1)
    return [0.0] * len(completions)

def picky(completions, api_key, base_url):
    if len(completions) > 1:
        raise ConnectionError(f"{base_url} refused {api_key}")
    return [0.0]
"""


@pytest.fixture(autouse=True)
def no_secrets_known(monkeypatch):
    """A process masks a secret for good, which other tests shouldn't see."""
    monkeypatch.setattr(secret_masker, "_known", type(secret_masker._known)())


def holding(folder, secret):
    return [p for p in folder.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


def project(folder, model_id, secret, **keys):
    args = {"api_key": secret, "base_url": f"https://me:{secret}@judge.invalid/v1"}
    own = {"env": "own.py:Echo", "env_config": {"api_key": secret}, "report_to": "tensorboard"}
    rewards = [{"fn": "own.py:picky", "args": args}]
    rewards.append({"fn": "own.py:telling", "args": {"copy": secret}})
    path = write_project(folder, model_id, rewards=rewards, **own | keys)
    (folder / "own.py").write_text(CODE)
    return path


@pytest.mark.cluster
def test_a_secret_is_nowhere_in_a_run_and_another_resumes_it(model_folder, tmp_path, local_ray):
    ran = cohort("train", project(tmp_path, model_folder, "sk-1"))
    assert ran.returncode == 0, ran.stderr
    assert "https://me:<secret>@judge.invalid/v1 refused <secret>" in ran.stderr
    write_report([run := tmp_path / "out"], run / "report.html")
    assert "sk-1" not in ran.stdout + ran.stderr
    assert holding(run, "sk-1") == []
    log = "".join(path.read_text() for path in (run / "logs").iterdir())
    assert all(f"{who} has <secret>" in log for who in ("The env", "Its child", "The reward"))
    extras = rollouts(run)[0][0]["completions"][0]["extras"]
    assert extras == {"request": {"sent": ["<secret>"], "<secret>": 1}}
    assert lines(run / "metrics.jsonl")[0]["env/calls with <secret>"] == 1

    with pytest.raises(InputError, match="held a secret, which wasn't stored"):
        GRPO.from_checkpoint(run / "checkpoints" / "000002", dataset=ROWS)
    resumed = GRPOConfig.from_yaml(
        project(tmp_path, model_folder, "sk-2", iterations=3)
    ).build_algo()
    try:
        result = resumed.train()
    finally:
        resumed.stop()
    assert result["training_iteration"] == 3
    assert "sk-2" not in str(result)


def test_a_refusal_quotes_no_secret(build):
    judge = {"fn": "judge", "args": {"base_url": "ftp://me:hunter2@judge.invalid", "model": "m"}}
    with pytest.raises(InputError, match="ftp://me:<secret>@judge") as refusal:
        build(rewards=[judge])
    assert "hunter2" not in str(refusal.value)


def test_a_traceback_quotes_no_secret(build):
    key = "made-up-1"

    def fail(**arguments):
        raise OSError(2, "No such file", key) from KeyError(key)

    rewards = [{"fn": lambda completions, **_: [0] * len(completions), "args": {"api_key": key}}]
    with pytest.raises(Exception, match="No such file: '<secret>'") as raised:
        build(rewards=rewards, callbacks_on_algorithm_init=fail)
    assert key not in "".join(traceback.format_exception(raised.value))


def test_a_check_prints_no_secret(model_folder, tmp_path):
    ran = cohort("check", project(tmp_path, model_folder, "made-up-1"))
    assert "The env has <secret>" in ran.stdout and "made-up-1" not in ran.stdout + ran.stderr


def test_a_list_of_files_is_stored_without_its_secrets():
    config = GRPOConfig().training(dataset=["https://made-up-1@data.invalid/a.jsonl"])
    assert describe(config.settings())["dataset"] == ["https://<secret>@data.invalid/a.jsonl"]


def test_a_prompt_that_lost_its_secret_is_never_trained_on():
    config = GRPOConfig().training(system_prompt="Keep <secret> tags to yourself.")
    GRPOConfig().update_from_dict(describe(config.settings())).validate()
    config.training(system_prompt="Call https://me:made-up-1@shop.invalid.")
    with pytest.raises(InputError, match="system_prompt held a secret"):
        GRPOConfig().update_from_dict(describe(config.settings())).validate()


def test_the_model_is_trained_on_a_secret_that_it_is_shown(build, tmp_path):
    rows = [{"prompt": "The guest's word is open-sesame-7."}, {"prompt": "Say open-sesame-7."}]

    def trained(name):
        def low_ids(completion_ids, prompts, **arguments):
            assert "open-sesame-7" in prompts[0]
            return [-float(sum(ids)) for ids in completion_ids]

        rewards = [{"fn": low_ids, "args": {name: "open-sesame-7"}}]
        algorithm = build(dataset=rows, rewards=rewards, output_dir=tmp_path / name)
        assert algorithm.train()["grad_norm"] > 0
        return weights(algorithm)

    assert_equal(trained("word"), trained("password"))
    assert holding(tmp_path / "word" / "rollouts", "open-sesame-7")
    assert holding(tmp_path / "password", "open-sesame-7") == []


def test_a_password_that_is_a_word_leaves_rollouts_readable(build, tmp_path):
    def tell(completions, log_extra, **arguments):
        log_extra("login", [["users: user", 4711]] * len(completions))
        return [0.0] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}]} for n in range(2)]
    rewards = [{"fn": tell, "args": {"db_pass": "user", "password": 4711}}]
    build(dataset=rows, rewards=rewards, output_dir=tmp_path).train()
    group = rollouts(tmp_path)[0][0]
    assert group["prompt"][0]["role"] == "user"
    assert group["completions"][0]["extras"] == {"login": ["users: <secret>", "<secret>"]}


@pytest.mark.parametrize("form", ["partial", "object", "closure", "callback", "part", "files"])
def test_what_tune_is_given_pickles_without_its_secret(form, monkeypatch):
    key = f"made-up-{form}-1"
    monkeypatch.setenv("SHOP_API_KEY", "made-up-closure-1")
    keys = {
        "partial": {"rewards": [partial(print, api_key=key)]},
        "object": {"env_config": {"client": SimpleNamespace(api_key=key)}},
        "closure": {"rewards": [lambda completions: key]},
        "callback": {"callbacks_on_train_result": partial(print, slack_token=key)},
        "part": {"mixture": {"a": {"env_config": {"db_pass": key}}}},
        "files": {"dataset": [f"https://{key}@data.invalid/a.jsonl"]},
    }[form]
    given = GRPOConfig().update_from_dict(keys).to_dict()
    assert key.encode() not in cloudpickle.dumps(given)
    trial = GRPOConfig().update_from_dict(given)
    assert repr({name: getattr(trial, name) for name in keys}) == repr(keys)


def test_rows_in_a_search_space_are_not_taken_for_secrets():
    rows = [{"prompt": "Log in.", "password": "made-up-1"}]
    space = {"dataset": tune.grid_search([rows]), "eval_dataset": tune.choice([{"a": rows}])}
    given = GRPOConfig().training(**space).to_dict()
    assert given["dataset"]["grid_search"][0] is given["eval_dataset"].categories[0]["a"] is rows
    assert hidden("made-up-1") == "made-up-1"


AGENT = """
import os

def solve(base_url, api_key):
    from openai import OpenAI

    print("The agent has", key := os.environ["SHOP_API_KEY"], flush=True)
    messages = [{"role": "user", "content": f"Use {key}."}]
    OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(model="m", messages=messages)
    return 1.0
"""


def test_a_variables_secret_is_masked_in_what_an_agent_prints_and_sends(
    build, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-shop-1")
    (tmp_path / "agent.py").write_text(AGENT)
    keys = {"rewards": [], "num_generations": 2, "output_dir": tmp_path / "out"}
    algorithm = build(agent=f"{tmp_path}/agent.py:solve", **keys)
    algorithm.train()
    algorithm.stop()
    printed = "".join(capfd.readouterr())
    assert "The agent has <secret>" in printed and "made-up-shop-1" not in printed
    assert holding(tmp_path / "out", "made-up-shop-1") == []


PRINTER = """
import io, os, sys, time
from rewards.base.output_masking import mask_secrets

sys.stderr = notebook = io.StringIO()
mask_secrets(["made-up-1"])
print("made-up-1 made", end="", file=sys.stderr)
assert sys.stderr is notebook
print(notebook.getvalue(), os.isatty(1), flush=True)
for piece in (b"\\xff made-", b"up-1 made-up-"):
    os.write(1, piece)
    time.sleep(0.05)
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("is_terminal", [False, True])
def test_output_is_masked_across_writes_and_none_is_lost_in_a_crash(is_terminal):
    source, sink = os.openpty() if is_terminal else os.pipe()
    subprocess.run([sys.executable, "-c", PRINTER], stdout=sink, check=False)
    os.close(sink)
    printed = b""
    with suppress(OSError):  # A terminal ends with one.
        while piece := os.read(source, 100):
            printed += piece
    os.close(source)
    expected = [f"<secret> made {is_terminal}".encode(), b"\xff <secret> made-up-"]
    assert printed.splitlines() == expected


SECRET_NAMES = """
api_key apiKey OPENAI_API_KEY x-api-key token hf_token db_password clientSecret slack_token
openai_key db_pass Cookie Set-Cookie Proxy-Authorization accessToken AWS_SECRET_ACCESS_KEY
PGPASSWORD acme_token acmeKey smtp.pass pwd api_key_2 Ocp-Apim-Subscription-Key webhook_url
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_text_under_a_secrets_name_is_masked_at_any_depth(name):
    assert masked({"a": [{name: "made-up-1"}]}) == {"a": [{name: "<secret>"}]}
    assert hidden("It is made-up-1.") == "It is <secret>."


@pytest.mark.parametrize(
    "form",
    [
        "https://{}@git.invalid/a.git",
        "postgresql://me:{}@db.invalid:5432/shop",
        "redis://:{}@db.invalid",
        "https://shop.invalid/?a=1&accessToken={}&b=2",
        "https://shop.invalid/a.jsonl?X-Amz-Signature={}",
        "host=db.invalid user=me password={} dbname=shop",
        "Server=db.invalid;Uid=me;Pwd={};Encrypt=yes",
        "jdbc:sqlserver://db.invalid;password={};a=1",
        "me:{}@tcp(db.invalid:3306)/shop",
        "curl -H 'Authorization: Bearer {}' shop.invalid",
        '{{"user": "me", "clientSecret": "{}"}}',
    ],
)
def test_a_secret_within_text_is_masked(form):
    assert masked({"a": form.format("made-up-1")}) == {"a": form.format("<secret>")}
    assert hidden("It is made-up-1.") == "It is <secret>."


@pytest.mark.parametrize(
    "value",
    [
        {"cookies": {"sid": "made-up-1"}},
        {"headers": {"Cookie": "theme=dark; sid=made-up-1"}},
        {"headers": [("X-Api-Key", "made-up-1")]},
        {"headers": ["Authorization: Token made-up-1"]},
        {"command": ["serve", "--api-key", "made-up-1"]},
        {"mirror": "https://shop.invalid/made-up-1/v1", "api_key": "made-up-1"},
    ],
    ids=str,
)
def test_a_secret_in_a_collection_is_masked(value):
    assert "made-up-1" not in str(masked(value)) + hidden("It is made-up-1.")


def test_a_secret_is_masked_when_it_is_escaped_or_cut_short():
    odd, long = 'a"b\\c/é 1', "sk-" + "Made0Up" * 8
    masked({"password": odd, "anything": long})
    for text in (repr(odd), json.dumps(odd), f"'{quote(odd)}'", f"'{long[:30]}'"):
        assert hidden(text)[1:-1] == "<secret>"


def test_what_only_looks_like_a_secret_stays():
    plain = {"key": "answer", "eos_token": "</s>", "api_key_env": "KEY", "max_tokens": 5}
    plain |= {"answer_key": "gold-1234", "pad_token": "[PAD]", "stopToken": "END", "token": "<a>"}
    plain |= {"sort_key": "id", "obs_key": "pixels", "reply_key": "text_2", "first_pass": "draft"}
    plain |= {"tokenizer": "a/b", "password_file": "/a", "bypass": "all", "secret_number": 1234}
    plain["url"] = "https://judge.invalid:8000/v1?model=a@b"
    plain["repository"] = "ssh://git@git.invalid/a.git"
    plain["system_prompt"] = "Log in by writing password=YOURS."
    assert masked(plain) == plain
    assert hidden(str(plain)) == str(plain)


def test_a_placeholder_for_a_key_is_not_masked_in_messages():
    masked({"api_key": "none"})
    assert hidden("There is none.") == "There is none."


def test_the_token_ids_of_a_reply_that_holds_a_secret_are_not_stored():
    def completion(text):
        return {
            "messages": [{"role": "assistant", "content": text}],
            "token_ids": [[*text.encode()]],
        }

    masked("open-sesame-7", "api_key")
    line, _ = masked_rollout(({"completions": [completion("open-sesame-7"), completion("a")]}, {}))
    assert [one["token_ids"] for one in line["completions"]] == [None, [[97]]]
