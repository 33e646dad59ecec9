"""Shared fixtures. They import Ray themselves, so that tests/core runs where it isn't installed."""

import compileall
import functools
import gc
import inspect
import logging
import os
import re
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# No test may join a cluster that it didn't start.
os.environ["RAY_ADDRESS"] = "local"
_paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
os.environ["OMP_NUM_THREADS"] = "1"  # On tiny models, a second thread costs more than it gives.
os.environ["OMP_WAIT_POLICY"] = "passive"  # Spinning threads would starve the other processes.
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or importing it would fetch a price list
    # Idle workers would start a fork server for tests that have no actors.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A forked agent's parent isn't the raylet.
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
}
gc.set_threshold(20_000, 10, 100)
# Libraries call `inspect.stack`, which would search all modules for each of these frames.
inspect.modulesbyfile.update(dict.fromkeys(["<string>", "<remote exec>", "<frozen runpy>"], ""))


def pytest_configure(config):
    """Makes new processes start quickly. See startup/preloading.py."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    for package in ("learner", "env_runners", "rewards", "tests/startup"):
        compileall.compile_dir(config.rootpath / package, quiet=2)  # PYTHONDONTWRITEBYTECODE or not
    # A process that has looked for a GPU can't use one in its forks.
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        folder = tempfile.mkdtemp(prefix="cohort-forks-")
        config.add_cleanup(functools.partial(shutil.rmtree, folder))
        Path(folder, "pid").write_text(str(os.getpid()))
        os.environ.setdefault("COHORT_FORK_SERVERS", folder)


@pytest.fixture(scope="session", autouse=True)
def freeze_new_modules():
    """Keeps the libraries out of full collections, which would spend a second on them.

    vLLM asks for several for each engine, and would unfreeze everything before the last.
    """
    freeze, frozen = gc.freeze, 0

    def freeze_if_many():
        nonlocal frozen
        if len(sys.modules) > frozen + 200:
            gc.collect()
            freeze()
            frozen = len(sys.modules)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        yield freeze_if_many


@pytest.fixture(autouse=True)
def frozen_libraries(freeze_new_modules):
    freeze_new_modules()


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
    with pytest.MonkeyPatch.context() as patch:
        for module in ("env_runners.runner", "learner.worker.learner"):  # They'd take all cores.
            patch.setattr(f"{module}.set_num_threads", lambda count: None)
        yield


@pytest.fixture(scope="module")
def reused_reward_workers():
    """Hands a closed pool's idle processes to the module's next pool.

    Starting one costs more than the rest of a tiny run. Don't use this where a reward function
    keeps state or reads the environment, or where a test looks for processes that are left over.
    """
    from rewards.workers import pool

    spares, new_worker, close = [], pool.Worker, pool.Pool.close

    def close_all_but_the_idle(self):
        with self._changed:
            idle = [worker for worker in self._idle if not worker.closed]
            self.workers = [worker for worker in self.workers if worker not in idle]
            self._idle, self._closed = [], True
        spares.extend(idle)
        close(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "Worker", lambda: spares.pop() if spares else new_worker())
        patch.setattr(pool.Pool, "close", close_all_but_the_idle)
        yield
    for worker in spares:
        worker.stop()


@pytest.fixture
def build(local_ray, model_folder):
    """Builds algorithms on the tiny model, with any keys changed, and stops them afterwards."""
    from tests.runs import SMALL_CACHE, tiny_config

    algorithms = []

    def build(**keys):
        if keys.get("engine") == "vllm" and not keys.get("num_gpus_per_env_runner"):
            keys["engine_args"] = SMALL_CACHE | keys.get("engine_args", {})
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


@pytest.fixture(params=["MKL", "oneDNN"])
def cpu_library(request, monkeypatch):
    """Has each library multiply, whichever this CPU prefers, and at a tiny model's sizes too."""
    monkeypatch.setattr("env_runners.models.cpu_matmul.PREFERS_ONEDNN", request.param == "oneDNN")
    for name in (
        "models.cpu_matmul.MIN_MULTIPLICATIONS",
        "engines.cpu_linear.MIN_PACKED_WEIGHTS",
        "engines.common_prefix.MIN_LENGTH",
    ):
        monkeypatch.setattr(f"env_runners.{name}", 1)
