"""Checkpoints that learner actors write and read themselves."""

import json
import time
from pathlib import Path

import pytest
import torch

from learner.driver.learner_group import GRPOLearnerGroup
from learner.storage import tensor_files
from learner.storage.folder import Folder
from learner.worker.learner import GRPOLearner
from tests.runs import assert_equal, weights

pytestmark = pytest.mark.cluster


def held_up_by(gate):
    """Learners whose storage takes for as long as `gate` exists."""

    class Slow(GRPOLearner):
        def build(self):
            write = tensor_files.write

            def slowly(*arguments):
                while gate.exists():
                    time.sleep(0.01)
                return write(*arguments)

            tensor_files.write = slowly
            super().build()

    return Slow


@pytest.mark.parametrize("parallelism", ["fsdp", pytest.param("ddp", marks=pytest.mark.thorough)])
def test_learners_write_their_shards_while_training_goes_on(
    build, tmp_path, monkeypatch, parallelism, said
):
    gate, run = tmp_path / "gate", tmp_path / "run"
    keys = {"output_dir": run, "checkpoint_interval": 3, "parallelism": parallelism}
    two = build(num_learners=2, learner_class=held_up_by(gate), **keys)
    two.train(), two.train()
    gate.touch()
    with monkeypatch.context() as patch:
        for owner, name in [(tensor_files, "write"), (tensor_files, "load")]:
            patch.delattr(owner, name)  # No tensor may pass through the driver.
        patch.delattr(GRPOLearnerGroup, "load_state")
        two.train()
        saved = weights(two, "state")
        two.train(), two.train()
        manifest = run / "checkpoints" / "000003" / "checkpoint.json"
        assert not manifest.exists()
        gate.unlink()
        two.restore_from_path(two.save_to_path(tmp_path / "five"))
    files = json.loads(manifest.read_text())["files"]
    assert [Path(file["name"]).stem for file in files] == ["00000-00000", "00000-00001"]
    size = sum((manifest.parent / file["name"]).stat().st_size for file in files)
    assert size < 1.05 * sum(tensor.nbytes for tensor in saved.values())

    one = build()
    one.restore_from_path(manifest.parent)
    assert_equal(weights(one, "state"), saved)
    one.train(), one.train()
    torch.testing.assert_close(weights(one), weights(two), rtol=0, atol=1e-3)

    # As on a cluster whose driver alone has the disk: there, the same path is another folder.
    two.learner_group.foreach_learner(lambda _: hide_the_disk())
    two.restore_from_path(two.save_to_path(tmp_path / "unshared"))
    assert sum("can't write to" in line or "can't read" in line for line in said()) >= 2
    one.restore_from_path(tmp_path / "unshared")
    assert_equal(weights(one, "state"), weights(two, "state"))


def hide_the_disk():
    def missing(*_):
        raise FileNotFoundError

    Folder.has, Folder.read, Folder.write = lambda *_: False, missing, None


@pytest.mark.thorough
def test_three_learners_go_on_from_the_shards_of_two(build, tmp_path):
    two = build(num_learners=2, parallelism="fsdp", output_dir=tmp_path)
    two.train()
    expected = weights(two, "state")
    two.stop()
    three = build(num_learners=3, parallelism="fsdp", output_dir=tmp_path)
    assert_equal(weights(three, "state"), expected)
