"""Imports are inside the fixtures, so that tests/core runs where Ray isn't installed."""

import functools
import logging
import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# No test may join a cluster that it didn't start.
os.environ["RAY_ADDRESS"] = "local"
_paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "passive"  # Spinning threads would starve the other worker.


def pytest_collection_modifyitems(config, items):
    """Skips what this machine can't run, unless `-m` asks for it: then it must fail."""
    import torch

    present = {
        "gpu": torch.cuda.is_available(),
        "vllm": find_spec("vllm"),
        "browser": shutil.which("chromium"),
    }
    asked = re.findall(r"\w+", re.sub(r"not \w+", "", config.option.markexpr))
    for item in items:
        for name, found in present.items():
            if item.get_closest_marker(name) and not found and name not in asked:
                item.add_marker(pytest.mark.skip(reason=f"this machine has no {name}"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.folders import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def vlm_folder(tmp_path_factory):
    """From a family's name to the folder of a tiny model of it."""
    from tests.vision.models import save_tiny_vlm

    return functools.cache(lambda family: save_tiny_vlm(tmp_path_factory.mktemp(family), family))


@pytest.fixture(
    scope="session", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def engine_name(request):
    return request.param


@pytest.fixture
def local_ray():
    """One Ray for all tests that don't bring a cluster of their own."""
    import ray

    if not ray.is_initialized():
        ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False)


@pytest.fixture
def build(local_ray, model_folder):
    """Builds algorithms on the tiny model, with any keys changed, and stops them afterwards."""
    from tests.runs import tiny_config

    algorithms = []

    def build(**keys):
        algorithms.append(tiny_config(**{"model_id": model_folder} | keys).build_algo())
        return algorithms[-1]

    yield build
    for algorithm in algorithms:
        algorithm.stop()


@pytest.fixture
def said(caplog):
    """What Cohort has logged."""
    caplog.set_level(logging.INFO, logger="cohort")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "cohort"]


def pytest_sessionfinish():
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
