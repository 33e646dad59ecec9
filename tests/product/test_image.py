"""What can be told of deploy/Dockerfile with no Docker and no GPU."""

import re
import shlex
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "")
PINS = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "deploy" / "constraints.txt").read_text(), re.M))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_no_step_starts_vllms_command_line_which_needs_a_gpu():
    steps = re.findall(r"^RUN (.*)", DOCKERFILE, re.M)
    assert "vllm" not in shlex.split(" ".join(steps))
    assert any(step.endswith("python -m flashinfer download-kernels") for step in steps)


def test_the_build_gets_the_files_and_extras_that_it_installs():
    sent = re.findall(r"^!/(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    named = re.findall(r"/opt/cohort/(\S+)", DOCKERFILE)
    assert {*packages, *named, "pyproject.toml", PROJECT["project"]["readme"]} <= {*sent}
    (extras,) = re.findall(r"/opt/cohort\[(.*)\]", DOCKERFILE)
    assert {*extras.split(",")} <= PROJECT["project"]["optional-dependencies"].keys()


def test_the_toolkit_is_linked_from_the_images_python():
    (python,) = re.findall(r"^FROM python:(\d+\.\d+)", DOCKERFILE, re.M)
    major = PINS["nvidia-cuda-nvcc"].partition(".")[0]
    assert f"/python{python}/site-packages/nvidia/cu{major} /usr/local/cuda " in DOCKERFILE
    assert f"libcudart.so.{major} " in DOCKERFILE


@pytest.mark.skipif(
    not torch.version.cuda or not torch.__version__.startswith(PINS["torch"]),
    reason="needs the pinned torch, built for CUDA",
)
def test_the_compiler_is_of_the_cuda_release_that_torch_brings():
    toolkit = {own.name: own.specifier for own in map(Requirement, requires("cuda-toolkit"))}
    for name in ("nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-nvcc", "nvidia-nvvm"):
        assert PINS[name] in toolkit[name]
