"""Files go bad, folders go missing and disks fill."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from learner import GRPO
from learner.driver.state_machine import State
from rewards.base.errors import InputError
from tests.folders import save_tiny_model
from tests.runs import ROWS, assert_equal, lines, reward_function, weights
from tests.training.test_checkpoints import files_limited_to, snapshot, train

DAMAGE = {
    "zeroed": lambda file: file.write_bytes(file.read_bytes()[:-400] + bytes(400)),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-400]),
    "missing": lambda file: file.unlink(),
    "manifest": lambda file: (file.parents[1] / "checkpoint.json").write_bytes(bytes(400)),
}


def kill(algorithm):
    algorithm._driver.state = State.LOST  # so that stopping saves nothing
    algorithm.stop()


def iterations(run):
    return [line["training_iteration"] for line in lines(run / "metrics.jsonl")]


def test_a_run_goes_on_from_the_checkpoint_before_a_damaged_one(
    build, tmp_path, said, caplog, subtests
):
    first = build(output_dir=tmp_path / "whole", checkpoint_interval=1)
    train(first, 2)
    expected = weights(first, "state")
    first.stop()
    for name, damage in DAMAGE.items():
        with subtests.test(name):
            run = shutil.copytree(tmp_path / "whole", tmp_path / name)
            damage(next((run / "checkpoints" / "000002").rglob("*.safetensors")))
            caplog.clear()
            second = build(output_dir=run, checkpoint_interval=1)
            assert second.iteration == 1
            assert any("000002" in message and "is damaged" in message for message in said())
            second.train()
            assert_equal(weights(second, "state"), expected)
            second.stop()
            assert iterations(run) == [1, 2]
            assert build(output_dir=run).iteration == 2


def test_a_run_whose_only_checkpoint_is_damaged_is_refused_and_kept(build, tmp_path):
    first = build(output_dir=tmp_path)
    train(first, 1)
    first.stop()
    DAMAGE["zeroed"](next((tmp_path / "checkpoints").rglob("*.safetensors")))
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"is damaged.*no earlier one"):
        build(output_dir=tmp_path)
    assert snapshot(tmp_path) == before


def test_a_run_whose_checkpoint_dir_is_gone_is_refused_and_keeps_its_metrics(build, tmp_path):
    keys = {"output_dir": tmp_path / "run", "checkpoint_dir": tmp_path / "kept"}
    first = build(checkpoint_interval=2, **keys)
    train(first, 3)
    kill(first)
    shutil.rmtree(tmp_path / "kept")
    before = snapshot(tmp_path / "run")
    with pytest.raises(InputError, match=r"has saved, but .*kept holds no checkpoint"):
        build(**keys)
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize("length", [2, 3])
def test_once_the_last_checkpoint_is_removed_the_model_is_of_the_new_end(build, tmp_path, length):
    first = build(output_dir=tmp_path, checkpoint_interval=1, iterations=3)
    train(first, 3)
    first.stop()
    shutil.rmtree(tmp_path / "checkpoints" / "000003")
    second = build(output_dir=tmp_path, iterations=length, lr=0.1)
    train(second, length - 2)
    expected = weights(second)
    second.stop()
    assert_equal(load_file(tmp_path / "model" / "model.safetensors"), expected)


def test_an_adapter_resumes_on_its_base_wherever_it_lies_and_on_no_other(build, tmp_path):
    keys = {"output_dir": tmp_path / "run", "lora_rank": 2}
    first = build(model_id=save_tiny_model(tmp_path / "a" / "base"), **keys)
    train(first, 1)
    first.stop()
    other = shutil.copytree(tmp_path / "a" / "base", tmp_path / "b" / "base")
    (copied := build(model_id=other, **keys)).stop()
    assert copied.iteration == 1
    tensors = load_file(other / "model.safetensors")
    tensors = {
        name: t * 1.01 if "layers.1.mlp" in name else t.clone() for name, t in tensors.items()
    }
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"isn't the model that .* began with"):
        build(model_id=other, **keys)


@pytest.mark.parametrize("saves", [True, False], ids=["saved_elsewhere", "killed"])
def test_a_disk_that_fills_during_a_line_of_metrics_loses_no_line(build, tmp_path, saves):
    keys = {"output_dir": (run := tmp_path / "run"), "checkpoint_dir": tmp_path / "kept"}
    first = build(checkpoint_interval=4, **keys)
    train(first, 5)
    with (
        files_limited_to((run / "metrics.jsonl").stat().st_size + 100),
        pytest.raises(OSError, match="too large"),
    ):
        first.train()
    assert iterations(run) == [1, 2, 3, 4, 5]
    first.stop() if saves else kill(first)
    second = build(**keys)
    train(second, 7 - second.iteration)
    assert iterations(run) == [1, 2, 3, 4, 5, 6, 7]


def test_from_checkpoint_opens_a_run_that_had_trackers(build, tmp_path):
    first = build(output_dir=tmp_path, report_to="tensorboard", checkpoint_interval=1)
    train(first, 1)
    given = {"dataset": ROWS, "rewards": [reward_function()]}
    second = GRPO.from_checkpoint(tmp_path / "checkpoints" / "000001", **given)
    try:
        assert second.train()["reward"] == first.train()["reward"]
    finally:
        second.stop()
