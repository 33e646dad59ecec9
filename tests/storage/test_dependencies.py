"""A run stores the content of what it depends on, and compares no scores across a change."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from learner import GRPO
from learner.cli.export import export
from learner.report.before_and_after import before_and_after
from learner.report.page import write_report
from learner.storage.run_files import read_stamp
from rewards.base.errors import InputError
from tests.folders import TEMPLATE, save_tiny_model
from tests.runs import ROWS, assert_equal, reward_function, weights
from tests.training.test_checkpoints import train
from tests.training.test_evaluation import scripted

HELD_OUT = [{"question": "?", "answer": "0"}, {"question": "!", "answer": "0"}]
PAYS = """
def unused():
    return {other}


def scale():
    return {scale}


def pays(completion_ids):  # {other}
    return [scale() * (1 + ids[0] % 2) for ids in completion_ids]
"""


def run_once(build, **keys):
    algorithm = build(**keys)
    algorithm.train()
    algorithm.stop()


@pytest.mark.parametrize("key", ["model_id", "teacher_model_id"])
def test_another_model_of_the_same_name_is_refused(build, tmp_path, key):
    first = save_tiny_model(tmp_path / "t1" / "model")
    run_once(build, output_dir=tmp_path / "run", **{key: first})
    second = shutil.copytree(first, tmp_path / "t2" / "model")
    build(output_dir=tmp_path / "run", **{key: second}).stop()
    tensors = {name: t * 1.01 for name, t in load_file(second / "model.safetensors").items()}
    save_file(tensors, second / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=key):
        build(output_dir=tmp_path / "run", **{key: second})


def test_the_template_that_was_trained_on_outlives_its_file(build, tmp_path):
    (file := tmp_path / "chat.jinja").write_text(trained := f"A{TEMPLATE}")
    keys = {"output_dir": (run := tmp_path / "run"), "chat_template": str(file)}
    run_once(build, **keys)
    file.write_text(f"B{TEMPLATE}")
    with pytest.raises(InputError, match=r"chat_template \(its content\)"):
        build(**keys)
    export(str(run), tmp_path / "edited", False, {})
    file.unlink()
    export(str(run), tmp_path / "deleted", False, {})
    given = {"dataset": ROWS, "rewards": [reward_function()]}
    reopened = GRPO.from_checkpoint(run / "checkpoints" / "000001", **given)
    reopened.save_model(tmp_path / "reopened")
    reopened.stop()
    for name in ("edited", "deleted", "reopened"):
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template == trained


def test_an_edited_advantage_function_is_refused(build, tmp_path):
    code = "def own(rewards):\n    return {} * rewards\n"
    (file := tmp_path / "advantages_of_mine.py").write_text(code.format(1))
    keys = {"output_dir": tmp_path / "run", "advantage_fn": f"{file}:own"}
    run_once(build, **keys)
    file.write_text(code.format(-1))
    with pytest.raises(InputError, match=r"advantage_fn \(its content\)"):
        build(**keys)


@pytest.mark.parametrize("scale", [100, 0.01])
def test_scores_are_not_compared_across_an_edit_of_a_reward(build, tmp_path, said, scale):
    file, run = tmp_path / f"pays_{int(scale)}.py", tmp_path / "run"
    keys = {"output_dir": run, "rewards": [f"{file}:pays"], "eval_dataset": HELD_OUT}
    keys |= {"metric_for_best_model": "reward", "eval_on_start": True}

    def changes():
        return [message for message in said() if "What is measured has changed" in message]

    for length, other in ((1, "a"), (2, "[2]")):  # Only what the function reaches counts.
        file.write_text(PAYS.format(scale=1, other=other))
        run_once(build, iterations=length, **keys)
    best, earlier = read_stamp(run / "best"), load_file(run / "best" / "model.safetensors")
    assert not changes()

    file.write_text(PAYS.format(scale=scale, other="[2]"))
    run_once(build, iterations=3, **keys)
    assert [one["iterations"] for one in before_and_after(run, 1)] == [[0, 2]]
    assert read_stamp(run / "best")["iteration"] == 3
    assert_equal(load_file(run / f"best-{best['iteration']:06}" / "model.safetensors"), earlier)
    assert "since iteration 2, in rewards" in changes()[0]
    write_report([run], tmp_path / "report.html")
    marks = json.dumps([{"iteration": 2, "keys": ["rewards"]}], separators=(",", ":"))
    assert marks in (tmp_path / "report.html").read_text()


def test_a_best_score_is_not_compared_across_a_change_of_pass_threshold(build, tmp_path):
    keys = scripted(0.5, 0.5, 0.6) | {"output_dir": tmp_path, "metric_for_best_model": "pass@1"}
    run_once(build, iterations=1, pass_threshold=0.1, **keys)
    second = build(iterations=2, pass_threshold=0.55, **keys)
    second.train()
    assert_equal(load_file(tmp_path / "best" / "model.safetensors"), weights(second))


def test_a_best_metric_that_a_mixture_with_named_sets_lacks_is_refused(build, tmp_path):
    part = {"dataset": ROWS, "rewards": [reward_function()]}
    mixture = {"a": part | {"eval_dataset": {"x": HELD_OUT, "y": HELD_OUT}}, "b": part}
    keys = {"dataset": None, "rewards": [], "mixture": mixture, "output_dir": tmp_path}
    with pytest.raises(InputError, match="an evaluation has mixture/a/x/reward"):
        build(metric_for_best_model="reward", **keys)


def test_a_resumed_run_keeps_the_default_rate_that_it_began_with(build, tmp_path):
    keys = {"output_dir": tmp_path, "lora_rank": 2, "lr": "auto"}
    first = build(**keys)
    assert first.train()["learning_rate"] == 1e-4
    first.stop()
    manifest = tmp_path / "checkpoints" / "000001" / "checkpoint.json"
    fields = json.loads(manifest.read_text())
    fields["settings"]["lr"] = 1e-6  # the default of formats 1 and 2
    manifest.write_text(json.dumps(fields))
    assert train(build(**keys), 1)[0]["learning_rate"] == 1e-6
