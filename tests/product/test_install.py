"""Cohort as others get it: installed from a wheel or a git URL, and run far from the checkout."""

import subprocess

import pytest

from tests.product.installing import installed, run, variables
from tests.runs import lines, write_project

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("kind", [pytest.param("wheel", marks=pytest.mark.thorough), "git"])
def test_an_installed_cohort_trains_beside_a_users_rewards_py(
    kind, model_folder, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    cohort, project = installed(kind, tmp_path) / "cohort", tmp_path / "project"
    write_project(project, model_folder, rewards=["rewards.py:low_ids", "math_answer"])
    (project / "scoring.py").rename(project / "rewards.py")
    if kind == "wheel":
        run(cohort, "train", "run.yaml", cwd=project)
    else:  # Actors import from the current folder, so there the file is in the way.
        train = [cohort, "train", "run.yaml", "num_env_runners=1"]
        options = {"cwd": project, "env": variables()}
        refused = subprocess.run(train, capture_output=True, text=True, check=False, **options)
        assert refused.returncode == 2
        assert "rewards.py hides Cohort's own package `rewards`. Rename it" in refused.stderr
        (project / "rewards.py").rename(project / "my_rewards.py")
        run(*train, "rewards=my_rewards.py:low_ids", **options)
    assert lines(project / "out" / "metrics.jsonl")[-1]["rewards/low_ids/mean"] > 0
    assert run(cohort, "report", "out", cwd=project) == "Wrote report.html\n"
