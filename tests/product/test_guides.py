"""The tutorial and the guides, run as they stand by a Cohort that was installed from a wheel.

A block is a file if the text before it says to save it under a name. `sh` blocks are run. `shell`
blocks are for what needs a GPU, a cluster or the reader's own files. A test that needs a model to
learn trains the real one. The others get tiny models, and the real ones as `thorough` tests.
"""

import json
import os
import random
import re
import signal
import subprocess
from contextlib import suppress

import pytest
from safetensors.torch import save_file
from transformers import AutoTokenizer

from benchmarks.shapes import config_of
from learner.cli.check import findings
from learner.plan.memory_budget import GpuInfo
from learner.plan.memory_estimate import GIB
from learner.storage.configs import read_config
from tests.folders import save_tiny_model
from tests.product.installing import ROOT, installed, variables
from tests.runs import ROWS, lines
from tests.vision.models import save_tiny_vlm

SAVED = re.compile(r"[Ss]ave\s(?:this|it)\sas\s`([\w.]+)`:\n\n```\w+\n(.*?)```", re.DOTALL)


def save_files(page, folder, models=()):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    for name, stand_in in models:
        text = text.replace(name, stand_in)
    for name, content in SAVED.findall(text):
        (folder / name).write_text(content)
    return re.findall(r"```sh\n(.*?)```", text, re.DOTALL)


def shell(blocks, folder, commands):
    """Returns all that they printed. A server that they leave behind is ended."""
    own = {"PATH": f"{commands}:{os.environ['PATH']}", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (log := folder / "printed").open("w") as file:
        process = subprocess.Popen(
            ["bash", "-ec", "".join(blocks)],
            cwd=folder,
            env=variables() | own,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            assert process.wait() == 0, log.read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return log.read_text()


@pytest.fixture(scope="session")
def from_a_wheel(tmp_path_factory):
    return installed("wheel", tmp_path_factory.mktemp("wheel"))


def teach_answers(folder, answers):
    """Adds tokens that hold every answer, so that a random model is right now and then."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"{copy}: {answers}" for copy in range(40)])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session", params=["tiny", pytest.param("real", marks=pytest.mark.thorough)])
def stand_ins(request, tmp_path_factory):
    """Pairs of a model that the guides name, and the folder that takes its place."""
    if request.param == "real":
        return []
    new = tmp_path_factory.mktemp
    orders = " ".join(map(str, random.Random(0).sample(range(1000, 10_000), 200)))
    reading = teach_answers(save_tiny_model(new("text")), orders)
    seeing = teach_answers(save_tiny_vlm(new("vision"), "idefics3"), "red green blue yellow")
    folders = {"SmolLM2-135M": reading, "SmolVLM-256M": seeing}
    return [(f"HuggingFaceTB/{name}-Instruct", folder) for name, folder in folders.items()]


@pytest.fixture
def follow(from_a_wheel, stand_ins, tmp_path):
    """Follows a guide, in a folder with the tutorial's files and data."""
    making_data = save_files("tutorial", tmp_path, stand_ins)[0]
    return lambda name: shell(
        [making_data, *save_files(name, tmp_path, stand_ins)], tmp_path, from_a_wheel
    )


@pytest.mark.cluster
@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_the_tutorial_ends_with_a_served_model_that_has_learned(kind, from_a_wheel, tmp_path):
    commands = from_a_wheel if kind == "wheel" else installed(kind, tmp_path)
    (project := tmp_path / "project").mkdir()
    printed = shell(save_files("tutorial", project), project, commands)
    assert "The model says: The order number is 5208.\n" in printed
    before, *_, after = lines(project / "runs" / "tickets" / "metrics.jsonl")
    assert before["evaluation/reward"] < 0.6 < 0.9 < after["evaluation/reward"]
    assert (project / "report.html").exists()
    assert "are cut off" not in printed


@pytest.mark.cluster
def test_the_agent_is_trained_on_both_of_its_calls(follow, tmp_path):
    follow("agents")
    metrics = lines(tmp_path / "runs" / "clerk" / "metrics.jsonl")
    assert all(1 < line["episodes/mean_turns"] < 2 and line["grad_norm"] > 0 for line in metrics)


@pytest.mark.cluster
def test_the_pictures_are_trained_on(follow, tmp_path):
    follow("images")
    metrics = lines(tmp_path / "runs" / "pictures" / "metrics.jsonl")
    assert any(line["reward"] > 0 and line["grad_norm"] > 0 for line in metrics)


@pytest.mark.cluster
@pytest.mark.parametrize("stand_ins", ["real"], indirect=True)
def test_the_student_comes_closer_to_its_teacher(follow, tmp_path):
    follow("distillation")
    assert json.loads((tmp_path / "runs/student/best/cohort.json").read_text())["iteration"] == 3


@pytest.mark.cluster
def test_the_dates_are_warmed_up_on_and_then_sampled(follow, tmp_path):
    assert re.search(r"⟦#\d{6}<\S+>⟧", follow("demonstrations"))
    _, *metrics = lines(tmp_path / "runs" / "dates" / "metrics.jsonl")
    assert ["reward" in line for line in metrics] == [False] * 12 + [True] * 2
    assert metrics[11]["demonstrations/loss"] < metrics[0]["demonstrations/loss"]


@pytest.mark.cluster
def test_the_sweep_names_a_model_that_is_there(follow, tmp_path):
    (folder,) = re.findall(r"The best lr is \S+, and its model is in (.*)", follow("interface"))
    assert (tmp_path / folder / "model.safetensors").exists()
    assert (tmp_path / "report.html").exists()


@pytest.mark.cluster
def test_the_stuck_run_names_both_of_its_faults(follow):
    printed = " ".join(follow("learning").split())
    assert "every completion gets the same reward" in printed
    assert "completions are cut off before they end" in printed


@pytest.mark.cluster
def test_the_imported_config_is_as_described(follow, tmp_path):
    assert "No mistakes found." in follow("moving")
    ported = (tmp_path / "ported.yaml").read_text()
    for text in ("prompts_per_iteration: 4", "iterations: 50", "lr_scheduler_type: linear"):
        assert f"\n{text}\n" in ported
    assert "# - use_liger_kernel: " in ported


@pytest.mark.parametrize(
    ("page", "name", "nodes", "gpus", "card"),
    [
        ("gpus", "small", 1, 1, GpuInfo(int(14.5 * GIB), has_bf16=False)),
        ("gpus", "node", 1, 8, GpuInfo(79 * GIB)),
        ("clusters", "cluster", 4, 8, GpuInfo(79 * GIB)),
    ],
)
@pytest.mark.fake_gpu
def test_a_gpu_guide_passes_the_check_on_its_own_cards(
    page, name, nodes, gpus, card, model_folder, tmp_path, monkeypatch
):
    """The model has its real shape but no weights, and a few rows stand in for the Hub's."""
    save_files(page, tmp_path)
    values = read_config(tmp_path / f"{name}.yaml")
    config_of(values["model_id"].removeprefix("Qwen/Qwen3-")).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(model_folder).save_pretrained(tmp_path / "model")
    save_file({}, tmp_path / "model" / "model.safetensors")
    values |= {"model_id": str(tmp_path / "model"), "dataset": ROWS[3:], "eval_dataset": ROWS[:3]}
    machine = {"CPU": 64, "GPU": gpus}
    hardware = {"running_address": "head" if nodes > 1 else None, "connect": None}
    hardware |= {"this_machine": machine, "nodes": [machine] * nodes}
    for function, value in (hardware | {"own_gpu": card, "any_gpu": card}).items():
        monkeypatch.setattr(f"learner.driver.cluster.{function}", lambda value=value: value)
    printed = "\n".join(findings(values))
    assert printed.endswith("No mistakes found.")
    assert "can't run" not in printed
