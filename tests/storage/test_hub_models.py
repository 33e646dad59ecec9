"""A model on the Hub, as its cache holds it. Pushing moves `main` to another commit."""

import json

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

from learner import GRPO
from learner.cli.export import export
from learner.driver.state_machine import State
from tests.folders import save_tiny_model
from tests.runs import ROWS, assert_equal, reward_function, weights

NAME, OLD, NEW = "nobody/tiny", "a" * 40, "b" * 40


@pytest.fixture
def push(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--nobody--tiny"
    (repository / "refs").mkdir(parents=True)

    def push(commit, scale, branch="main"):
        file = save_tiny_model(repository / "snapshots" / commit) + "/model.safetensors"
        tensors = {name: tensor * scale for name, tensor in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
        (repository / "refs" / branch).write_text(commit)
        return tensors

    return push


def test_a_run_keeps_to_the_commit_that_it_began_with(build, push, tmp_path):
    push(OLD, 1)
    keys = {"model_id": NAME, "lora_rank": 2, "output_dir": tmp_path / "run"}
    first = build(checkpoint_interval=1, **keys)
    first.train()
    expected = weights(first)
    push(NEW, 2)

    first._driver.state = State.LOST
    assert_equal(first._reading(lambda: weights(first)), expected)
    assert first.env_runner_group._spec.engine.model.revision == OLD  # for any replacement
    first.stop()

    export(str(tmp_path / "run"), tmp_path / "export", False, {})
    torch.testing.assert_close(load_file(tmp_path / "export" / "model.safetensors"), expected)
    given = {"dataset": ROWS, "rewards": [reward_function()]}
    opened = GRPO.from_checkpoint(tmp_path / "run" / "checkpoints" / "000001", **given)
    try:
        assert_equal(weights(opened), expected)
    finally:
        opened.stop()
    resumed = build(**keys)
    assert_equal(weights(resumed), expected)
    assert resumed.train()["sampling/sampling_logp_difference/max"] < 1e-3


def test_model_revision_and_an_adapters_revision_pick_the_base(build, push, tmp_path):
    old, new = push(OLD, 1, "v1"), push(NEW, 2)
    assert_equal(weights(build(model_id=NAME)), new)
    first = build(model_id=NAME, model_revision="v1", lora_rank=2, output_dir=tmp_path / "run")
    assert_equal(weights(first), old)
    first.train()
    expected = weights(first)
    first.stop()
    adapter = tmp_path / "run" / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == OLD
    assert_equal(weights(build(model_id=adapter)), expected)
