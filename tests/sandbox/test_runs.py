"""The sandbox in whole runs, and in `cohort check`."""

import time

import pytest

from learner.cli.check import findings
from learner.plan.plan import Plan
from rewards.base.errors import InputError
from tests.episodes.test_catalogues import play
from tests.episodes.test_tools import TEMPLATE, call
from tests.folders import save_tiny_model
from tests.runs import KEYS, ROWS, rollouts, tiny_config
from tests.sandbox.test_isolation import sandboxed

PROBLEMS = [
    {
        "question": f"Add {n}.",
        "test_list": [f"assert f(1) == {n + 1}"],
        "code": f"f = lambda x: x + {n}",
    }
    for n in range(4)
]
CODE = {"dataset": PROBLEMS, "rewards": ["code_tests"]}


def service_that_fails_all(code, stdin, timeout_s):
    answer = f"output {b'42'.hex()}0a" if "6 * 7" in stdin else f"failed {b'no'.hex()}"
    return f"cohort-reply ready\ncohort-reply {answer}"


@pytest.mark.parametrize("sandbox", ["bubblewrap", service_that_fails_all])
def test_rollouts_show_the_first_failing_test_from_the_sandbox_that_is_set(
    build, tmp_path, sandbox
):
    result = build(output_dir=tmp_path / "run", sandbox=sandbox, **CODE).train()
    assert (result["reward"], result["rewards/code_tests/failures"]) == (0, 0)
    shown = [
        one["extras"]["failed_test"]
        for g in rollouts(tmp_path / "run")[0]
        for one in g["completions"]
    ]
    assert any(text.startswith("Test 1 of 1, assert f(1) == ") for text in shown)
    assert any(text.endswith(": no") for text in shown) == callable(sandbox)


def test_check_runs_the_rows_own_solutions(model_folder):
    def check(rows):
        keys = (
            KEYS | CODE | {"model_id": model_folder, "dataset": rows, "max_completion_length": 60}
        )
        return "\n".join(findings(keys))

    said = check(PROBLEMS)
    assert "dataset: 4 of 4 rows' own solutions pass" in said
    assert said.endswith("No mistakes found.")
    broken = [row | {"code": "f = lambda x: 0"} for row in PROBLEMS]
    said = check([*PROBLEMS[:3], broken[3]])
    assert "Warning: dataset: 3 of 4" in said
    assert "assert f(1) == 4: the last call returned 0" in said
    with pytest.raises(InputError, match="0 of 4 rows' own solutions"):
        check(broken)


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (ROWS, "finds no tests"),
        ([*PROBLEMS, {"question": "Why?", "test_list": ["assert f("]}], r"row 5: .*aren't Python"),
    ],
)
def test_rows_whose_tests_cannot_be_run_are_refused_at_the_start(model_folder, rows, said):
    with pytest.raises(InputError, match=said):
        Plan.of(tiny_config(model_id=model_folder, **CODE | {"dataset": rows}).settings())


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    return save_tiny_model(folder, template=TEMPLATE, max_position_embeddings=2048)


@pytest.mark.parametrize("keys", [CODE, {"tools": ["python"]}, {"rewards": ["reasoning_gym"]}])
def test_without_a_sandbox_a_run_is_refused(caller, keys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    config = tiny_config(model_id=caller, **keys)
    for start in (config.build_algo, lambda: [*findings(dict(config.settings()))]):
        with pytest.raises(InputError, match="apt-get install bubblewrap"):
            start()
    assert (
        Plan.of(tiny_config(model_id=caller).settings()).parts["main"].episode_config.sandbox
        is None
    )


@pytest.mark.parametrize("kind", ["bubblewrap", "hosted"])
def test_each_episode_has_an_interpreter_of_its_own(caller, kind, hosted):
    def reply(text, seed):
        cells = [f"x = globals().get('x', 0) + {seed % 1000}", "print(x)", "y"]
        turn = text.count("assistant:") - 1
        return call("python", code=cells[turn]) if turn < 3 else "Done."

    keys = {"tools": ["python"], "dataset": ROWS, "rewards": ["exact_match"]}
    (group,), engine = play(caller, reply, sandbox=hosted if kind == "hosted" else kind, **keys)
    assert "python(Runs Python code" in engine.seen[0]
    for episode in group.episodes:
        first = episode.messages[0]["tool_calls"][0]["function"]["arguments"]["code"]
        results = [message["content"] for message in episode.messages[1::2]]
        assert results[:2] == ["", f"{first.split()[-1]}\n"]
        assert results[2].startswith("NameError")
        assert (episode.ending, episode.tool_errors) == ("terminated", 1)
    while sandboxed():  # Each env's thread closes its own, just after its episode.
        time.sleep(0.01)
