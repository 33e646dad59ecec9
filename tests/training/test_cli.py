"""The command, in processes of its own."""

import json
import signal
import subprocess
import sys

import pytest

from learner.cli.terminal import printable
from learner.cli.train_command import progress_line
from tests.runs import cohort, command, lines, python, write_project


@pytest.mark.cluster
def test_train_prints_a_line_an_iteration_and_eval_measures_the_result(
    model_folder, tmp_path, monkeypatch
):
    config = write_project(
        tmp_path / "project", model_folder, eval_dataset="held_out.jsonl", lora_rank=4
    )
    config.with_name("held_out.jsonl").write_text('{"question": "What is 2 + 2?"}\n')
    with monkeypatch.context() as patch:
        patch.setenv("COHORT_FORK_SERVERS", "")  # What libraries print on import counts here.
        trained = cohort(
            "train", config, "iterations=6", "lr=5e-2", "evaluation_interval=6", cwd=tmp_path
        )
    assert trained.returncode == 0, trained.stderr
    *iterations, last = trained.stdout.splitlines()
    assert [line.split()[1] for line in iterations] == [f"{n}/6" for n in range(7)]
    assert all(word in iterations[1] for word in ("reward", "length", "tokens/s", "left"))
    run = config.parent / "out"
    assert last.endswith(str(run / "model"))
    # Nothing but Cohort's own lines, and no bar where there is no terminal.
    assert [line.split(":")[0] for line in trained.stderr.splitlines()] == [
        "Placement",
        "Engine",
        "Memory",
        "Warning",
        "Warning",
    ]
    assert "no reward reached pass_threshold" in trained.stderr  # low_ids stays below 1.
    assert "of completions are cut off" in trained.stderr  # A random model never ends one.
    assert "iteration 6/6" in next((run / "logs").iterdir()).read_text()

    assert cohort("report", run, cwd=tmp_path).stdout == "Wrote report.html\n"
    assert "What is 3 + 1?" in (tmp_path / "report.html").read_text()

    before, *_, after = (line.get("evaluation/reward") for line in lines(run / "metrics.jsonl"))
    assert before != after
    of_adapter = config, f"model_id={run / 'adapter'}", "output_dir=ev"
    for arguments, folder in ((of_adapter, tmp_path / "ev"), ([run], run / "evaluations" / "1")):
        evaluated = cohort("eval", *arguments, cwd=tmp_path)
        assert json.loads(evaluated.stdout)["reward"] == pytest.approx(after)
        (stored,) = lines(next((folder / "rollouts").glob("*-evaluation.jsonl")))
        assert stored["completions"][0]["reward"] == pytest.approx(after)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["num_generatons=4"], "Did you mean 'num_generations'"),
        (["temperature=0"], "temperature is 0"),
        (["lr"], "key=value"),
        (["dataset=broken.jsonl"], "broken.jsonl line 2"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(model_folder, tmp_path, arguments, message):
    config = write_project(tmp_path, model_folder)
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    result = cohort("train", config, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_check_shows_what_a_run_would_do_without_ray_or_weights(model_folder, tmp_path):
    config = write_project(tmp_path, model_folder, max_prompt_length=60, system_prompt="\x1b[2JHi")
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write(json.dumps({"question": "long " * 50, "answer": "1"}))
    code = (
        "import ray, sys, transformers; from learner.cli import main\n"
        "ray.init = transformers.PreTrainedModel.from_pretrained = None\n"
        "main(sys.argv[1:])"
    )
    result = python(code, "check", config, "num_learners=4", "num_gpus_per_learner=1")
    assert result.returncode == 0, result.stderr
    for expected in (
        "11 rows. Prompt tokens: median",
        "1 of 11 are over max_prompt_length (60) and would be passed over",
        "such as rows.jsonl line 11",
        r"<s>system:\x1b[2JHi<|end|>user:What is",
        "answer = '",
        "low_ids (weight 1): [0.",
        "4 learner actors, each on 1 GPU",
        "Memory: learner",
    ):
        assert expected in result.stdout


def test_check_shows_a_reward_functions_own_traceback(model_folder, tmp_path):
    config = write_project(tmp_path, model_folder)
    (tmp_path / "scoring.py").write_text("def low_ids(completions):\n    return 1 / 0\n")
    result = cohort("check", config)
    assert result.returncode == 2
    assert all(text in result.stderr for text in ("low_ids", "rows.jsonl line", "return 1 / 0"))


def test_a_users_rewards_py_that_hides_ours_is_named(model_folder, tmp_path):
    config = write_project(tmp_path, model_folder)
    (tmp_path / "rewards.py").write_text("")
    (tmp_path / "script.py").write_text("from learner import GRPOConfig")
    for arguments in (["-m", "learner", "train", config], ["script.py"]):
        run = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert "rewards.py hides Cohort's own package `rewards`. Rename it" in run.stderr


def test_failures_and_overlap_stand_beside_the_scores():
    result = {"training_iteration": 1, "reward": 0.25, "completions/failed_ratio": 0.75}
    result |= {"completions/mean_length": 5, "tokens_per_second": 9}
    scores = {"reward": 0.5, "completions/failed_ratio": 0.5, "prompts/trained_on": 3}
    line = progress_line(result | {"evaluation": scores | {"prompts/unscored": 0}}, 2, 1)
    assert "reward 0.250  failed 75%" in line
    assert line.endswith("0.500  eval completions/failed_ratio 0.5  eval prompts/trained_on 3")


def test_help_imports_nothing_heavy():
    code = (
        "import sys, learner.cli; sys.exit(bool({'torch', 'ray', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_control_characters_stay_text():
    assert printable("a\x1b]0;title\x07\tb\n\u202e\x9b") == "a\\x1b]0;title\\x07\tb\n\\u202e\\x9b"


@pytest.mark.cluster
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(model_folder, tmp_path, number):
    config = write_project(tmp_path, model_folder, iterations=100_000, checkpoint_interval=0)
    with subprocess.Popen(command("train", config), stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        process.stdout.read()
    assert process.returncode == 128 + number
    (checkpoint,) = (tmp_path / "out" / "checkpoints").glob("*/checkpoint.json")
    iteration = json.loads(checkpoint.read_text())["progress"]["iteration"]
    assert iteration == len(lines(tmp_path / "out" / "metrics.jsonl")) > 0


@pytest.mark.parametrize("name", ["train", "check"])
def test_a_librarys_value_error_is_a_failure_with_its_traceback(model_folder, tmp_path, name):
    code = (
        "import sys, transformers; from learner.cli import main\n"
        "transformers.PreTrainedTokenizerBase.apply_chat_template = lambda *a, **k: int('bug')\n"
        "main(sys.argv[1:])"
    )
    result = python(code, name, write_project(tmp_path, model_folder))
    assert result.returncode == 1
    assert "ValueError: invalid literal" in result.stderr
    kept = next((tmp_path / "out" / "logs").iterdir()).read_text() if name == "train" else None
    assert "in render" in (kept or result.stderr)
