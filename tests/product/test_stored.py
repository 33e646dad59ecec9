"""Runs that a release wrote must go on opening. Never write these fixtures again.

Each folder of tests/stored is a format version: a tiny model, a project, and runs of it that
stopped after two iterations. `next.safetensors` holds a run's weights after its third.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from learner import GRPO, GRPOConfig
from learner.cli.export import export
from learner.report.page import write_report
from learner.storage.configs import read_config
from tests.runs import assert_equal, lines, weights

VERSIONS = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def project(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "project")


RUNS = {
    "full": {},
    "lora": {"lora_rank": 2},
    # Its first iteration is a warm-up, whose result is the reference.
    "warmed": {"demonstrations": "worked.jsonl", "beta": 0.1, "iterations": 2},
}


@pytest.mark.parametrize(
    ("project", "name"),
    [(version, name) for version in VERSIONS for name in RUNS if (version / name).exists()],
    indirect=["project"],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_stored_run_resumes_exports_and_reports(project, name, local_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    run, stored = project / name, load_file(project / name / "model" / "model.safetensors")
    recorded = lines(run / "metrics.jsonl")
    assert [line["training_iteration"] for line in recorded[-2:]] == [1, 2]
    write_report([run], tmp_path / "report.html")
    assert "What is" in (tmp_path / "report.html").read_text()
    export(str(run), tmp_path / "export", False, {"model_id": str(project / "base")})
    torch.testing.assert_close(load_file(tmp_path / "export" / "model.safetensors"), stored)

    config = GRPOConfig.from_yaml(project / "run.yaml")
    algorithm = config.training(output_dir=run, **{"iterations": 3} | RUNS[name]).build_algo()
    try:
        torch.testing.assert_close(weights(algorithm), stored)
        assert algorithm.train()["done"]
        # A step is 0.01, so lost optimizer state or another prompt would show.
        expected = load_file(run / "next.safetensors")
        torch.testing.assert_close(weights(algorithm), expected, rtol=0, atol=5e-4)
    finally:
        algorithm.stop()
    *kept, added = lines(run / "metrics.jsonl")
    assert (kept, added["training_iteration"]) == (recorded, 3)


@pytest.mark.cluster  # Formats 2 and 3 were written by two learner actors, and start them again.
def test_a_stored_checkpoint_builds_its_algorithm(project, local_ray):
    moved = {
        "model_id": project / "base",
        "dataset": project / "rows.jsonl",
        "rewards": [f"{project}/scoring.py:low_ids"],
    }
    algorithm = GRPO.from_checkpoint(project / "full" / "checkpoints" / "000002", **moved)
    try:
        assert (algorithm.iteration, algorithm.config.lr) == (2, 0.01)
        assert_equal(weights(algorithm), load_file(project / "full/model/model.safetensors"))
    finally:
        algorithm.stop()


@pytest.mark.parametrize("stored", ["eval_reward", "evaluation/reward", "reward"])
def test_a_stored_best_metric_loses_the_prefix_that_it_could_have(stored, tmp_path):
    (tmp_path / "config.yaml").write_text(f"format_version: 2\nmetric_for_best_model: {stored}\n")
    assert read_config(tmp_path / "config.yaml") == {"metric_for_best_model": "reward"}
