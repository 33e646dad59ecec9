"""Cohort as others get it: installed from a wheel or a git URL, far from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def variables():
    """The environment for an installed Cohort: the preloaded libraries, and not the checkout."""
    forking = {"PYTHONPATH": str(ROOT / "tests" / "startup"), "COHORT_FORK_PYTHON": sys.executable}
    return os.environ | forking


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _requirement(kind, folder):
    if kind == "wheel":
        run(UV, "build", "--wheel", "--out-dir", folder, ROOT)
        return next(folder.glob("*.whl"))
    source = folder / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "--message=All"]):
        run("git", *identity, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def installed(kind, folder):
    """Returns the folder of a new environment's commands.

    The dependencies take gigabytes, so they are borrowed. That doesn't bring the checkout, or
    vLLM, which is an extra.
    """
    run(UV, "venv", "--python", sys.executable, environment := folder / "environment")
    python = environment / "bin" / "python"
    options = "--python", python, "--no-deps", "--compile-bytecode"
    run(UV, "pip", "install", *options, _requirement(kind, folder))
    (packages,) = environment.glob("lib/*/site-packages")
    (borrowed := folder / "borrowed").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("vllm"):
            (borrowed / package.name).symlink_to(package)
    (packages / "dependencies.pth").write_text(str(borrowed))
    origin = run(python, "-I", "-c", "import learner; print(learner.__file__)")
    assert origin.startswith(str(packages))
    python.with_name("transformers").symlink_to(UV.with_name("transformers"))
    return python.parent
