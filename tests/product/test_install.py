"""Cohort as others get it: installed from a wheel or a git URL, and run far from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.runs import lines, write_project

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(requirement, environment):
    """The dependencies take gigabytes, so they are borrowed. That doesn't bring the checkout."""
    run(UV, "venv", "--python", sys.executable, environment)
    python = environment / "bin" / "python"
    run(UV, "pip", "install", "--python", python, "--no-deps", requirement)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    origin = run(python, "-I", "-c", "import learner; print(learner.__file__)")
    assert origin.startswith(str(packages))
    return environment / "bin" / "cohort"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_cohort_trains_beside_a_users_rewards_py(
    kind, model_folder, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if kind == "wheel":
        run(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        source = tmp_path / "source"
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for arguments in (["init"], ["add", "."], ["commit", "--message=All"]):
            run("git", *identity, *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    cohort, project = install(requirement, tmp_path / "environment"), tmp_path / "project"

    write_project(project, model_folder, rewards=["rewards.py:low_ids", "math_answer"])
    (project / "scoring.py").rename(project / "rewards.py")
    if kind == "wheel":
        run(cohort, "train", "run.yaml", cwd=project)
    else:  # Actors import from the current folder, so there the file is in the way.
        train = [cohort, "train", "run.yaml", "num_env_runners=1"]
        refused = subprocess.run(train, cwd=project, capture_output=True, text=True, check=False)
        assert refused.returncode == 2
        assert "rewards.py hides Cohort's own package `rewards`. Rename it" in refused.stderr
        (project / "rewards.py").rename(project / "my_rewards.py")
        run(*train, "rewards=my_rewards.py:low_ids", cwd=project)
    assert lines(project / "out" / "metrics.jsonl")[-1]["rewards/low_ids/mean"] > 0
    assert run(cohort, "report", "out", cwd=project) == "Wrote report.html\n"
