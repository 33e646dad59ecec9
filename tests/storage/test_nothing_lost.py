"""Only pruning and retraining delete anything, and a run that stops has saved."""

import time
from unittest import mock

import pytest
from safetensors.torch import load_file

from learner.driver import checkpoint_manager
from learner.driver.faults import Interrupted
from learner.storage.run_files import read_stamp
from tests.runs import assert_equal, lines, weights
from tests.storage.test_mishaps import iterations, kill
from tests.training.test_checkpoints import snapshot, train
from tests.training.test_evaluation import scripted
from tests.training.test_state_machine import InterruptsEvaluation, kill_learner

EVERY = {"checkpoint_interval": 1, "save_total_limit": None}


@pytest.mark.parametrize("last", ["restore", "set_weights"])
def test_looking_at_earlier_checkpoints_changes_nothing_in_the_folder(build, tmp_path, last):
    keys = EVERY | {"output_dir": tmp_path, "iterations": 3} | scripted(0, 1, 2, 3)
    first = build(**keys)
    initial = first.get_weights()
    train(first, 3)
    first.stop()
    before = snapshot(tmp_path)
    second = build(**keys)
    second.restore_from_path(tmp_path / "checkpoints" / "000003")
    if last == "restore":
        second.restore_from_path(tmp_path / "checkpoints" / "000001")
    else:
        second.set_weights(initial)
    second.evaluate()
    second.stop()
    assert snapshot(tmp_path) == before


def test_a_run_that_an_error_stops_has_saved_its_last_iteration(build, tmp_path):
    first = build(output_dir=tmp_path)
    train(first, 2)
    with (
        mock.patch.object(first.env_runner.engine, "_step", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        first.train()
    kill(first)  # as a script that ends on the error
    assert build(output_dir=tmp_path).iteration == 2


def test_a_stop_that_cannot_save_says_where_the_run_resumes(build, tmp_path, said):
    algorithm = build(output_dir=tmp_path, checkpoint_interval=2)
    train(algorithm, 3)
    kill(algorithm)
    (warning,) = (line for line in said() if "were lost" in line)
    assert "iteration 3" in warning and "resumes from iteration 2" in warning


def test_slow_iterations_are_saved_by_the_clock(build, tmp_path):
    """Each takes ten minutes."""
    algorithm, clock = build(output_dir=tmp_path), mock.Mock(wraps=time)
    with mock.patch.object(checkpoint_manager, "time", clock, create=True):
        for done in range(1, 6):
            clock.monotonic.return_value = time.monotonic() + 600 * done
            algorithm.train()
    kill(algorithm)
    assert build(output_dir=tmp_path).iteration == 4


def test_a_users_files_outlive_the_models_beside_them(build, tmp_path):
    keys = {"output_dir": tmp_path, "lora_rank": 2, "metric_for_best_model": "reward"}
    keys |= scripted(0, 1, 2)
    first = build(iterations=1, **keys)
    first.train()
    first.stop()
    names = ["README.md", "model.gguf", "onnx/model.onnx"]
    mine = [tmp_path / folder / name for folder in ("model", "best", "adapter") for name in names]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    second = build(iterations=2, **keys)
    second.train()
    assert [path.read_text() for path in mine] == ["mine"] * 9
    for folder in ("model", "best"):
        assert_equal(load_file(tmp_path / folder / "model.safetensors"), weights(second))


def test_opening_a_finished_run_leaves_its_config_alone(build, tmp_path):
    first = build(output_dir=tmp_path, iterations=1)
    first.train()
    first.stop()
    before = snapshot(tmp_path)
    build(output_dir=tmp_path, iterations=1, lr=0.5).stop()
    assert snapshot(tmp_path) == before
    build(output_dir=tmp_path, iterations=2, lr=0.5).train()
    assert "lr: 0.5" in (tmp_path / "config.yaml").read_text()


def test_a_learner_that_dies_over_the_final_model_adds_no_iteration(build, tmp_path):
    algorithm = build(output_dir=tmp_path, iterations=2)
    algorithm.train()
    group = algorithm.learner_group
    fetch = group.fetch

    def dies_once_saved(stream):
        if (tmp_path / "checkpoints" / "000002" / "checkpoint.json").exists():
            kill_learner(algorithm)
        return fetch(stream)

    group.fetch = dies_once_saved
    assert algorithm.train()["training_iteration"] == 2
    assert algorithm.learner_group is not group
    assert (iterations(tmp_path), read_stamp(tmp_path / "model")["iteration"]) == ([1, 2], 2)


@pytest.mark.parametrize("length", [2, 4], ids=["the_last", "an_earlier"])
def test_an_evaluation_that_a_signal_breaks_off_is_made_up_for(build, tmp_path, length):
    keys = scripted(0, 0, 0.9, 0, 0.5) | {"output_dir": tmp_path, "iterations": length}
    keys |= {"evaluation_interval": 2, "metric_for_best_model": "reward"}
    first = build(**keys)
    first.callbacks.append(InterruptsEvaluation(2))
    with pytest.raises(Interrupted):
        train(first, 2)
    expected = weights(first)
    first.stop()
    train(build(**keys), length - 2)
    scores = {
        m["training_iteration"]: m.get("evaluation/reward")
        for m in lines(tmp_path / "metrics.jsonl")
    }
    assert (scores[2], read_stamp(tmp_path / "best")["iteration"]) == (0.9, 2)
    assert_equal(load_file(tmp_path / "best" / "model.safetensors"), expected)


def test_a_run_that_is_stopped_while_it_samples_leaves_its_model(build, tmp_path):
    algorithm = build(output_dir=tmp_path)
    algorithm.train()
    expected = weights(algorithm)
    algorithm.interrupt()
    with pytest.raises(Interrupted):
        algorithm.train()
    algorithm.stop()
    assert_equal(load_file(tmp_path / "model" / "model.safetensors"), expected)
