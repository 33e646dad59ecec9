import json
import os
import struct
import subprocess
import sys
import threading

import pytest

from learner.monitoring import trackers
from learner.monitoring.trackers import Trackers, check_installed
from rewards.base.errors import InputError
from rewards.base.secret_masker import masked


@pytest.fixture(autouse=True)
def private(monkeypatch, tmp_path):
    """No account, no telemetry, and nothing written outside the test's folder."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("HOME", "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.chdir(tmp_path)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


# A recovery repeats iteration 2, and so does resuming.
LOGGED = [(1, 0.125), (2, 0.25), (3, 0.375), (2, 0.5), (2, 0.625), (3, 0.75)]


def run_and_resume(name, folder):
    for lr, entries in ((0.1, LOGGED[:4]), (0.2, LOGGED[4:])):
        earlier = [{"training_iteration": 1, "evaluation/pass@1": 0.125}] if lr == 0.2 else []
        tracking = Trackers([name], folder, "my run", {"lr": lr, "stop": None}, earlier)
        for iteration, value in entries:
            tracking.log(iteration, {"reward": value, "evaluation/pass@1": value, "a//b (c)": 1})
        tracking.close()


def test_tensorboard_reads_the_metrics_back(tmp_path, said):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_and_resume("tensorboard", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("reward", "evaluation/pass_at_1"):
        assert [(e.step, e.value) for e in events.Scalars(name)] == [LOGGED[0], *LOGGED[4:]]
    assert said() == []


def test_mlflow_keeps_one_run_in_a_local_store(tmp_path, said):
    from mlflow import MlflowClient

    run_and_resume("mlflow", tmp_path / "run")
    assert said() == []
    client = MlflowClient(f"sqlite:///{tmp_path}/run/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("cohort").experiment_id])
    history = client.get_metric_history(run.info.run_id, "evaluation/pass_at_1")
    assert sorted((metric.step, metric.value) for metric in history) == sorted(LOGGED)
    assert (run.info.run_name, run.info.status) == ("my run", "FINISHED")
    assert (run.data.params["lr"], run.data.tags["lr"]) == ("0.1", "0.2")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def wandb_history(path):
    """The file is a LevelDB log, here of one block: 7 bytes of header before each record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset = path.read_bytes(), 7
    while offset < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, offset)
        offset += 7 + length
        if items := Record.FromString(data[offset - length : offset]).history.item:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_resumed_offline_wandb_run_is_one_record(tmp_path, said):
    run_and_resume("wandb", tmp_path / "run")
    assert said() == []
    (file,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    rows = [(row["training_iteration"], row["evaluation/pass@1"]) for row in wandb_history(file)]
    assert rows == [LOGGED[0], *LOGGED[4:]]


def test_wandb_keeps_no_secret_from_the_command_line(tmp_path, said, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cohort", "train", "env_config={api_key: made-up-w1}"])
    settings = masked({"env_config": {"api_key": "made-up-w1"}})
    tracking = Trackers(["wandb"], tmp_path, "run", settings)
    tracking.log(1, {"reward": 1.0})
    tracking.close()
    assert said() == []
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"made-up-w1" in path.read_bytes()] == []


@pytest.mark.parametrize("when", ["start", "log", "close"])
def test_a_failing_tracker_is_warned_about_once(when, tmp_path, said, monkeypatch):
    def failing(run):
        try:
            while when != "start":
                yield
                if when == "log":
                    break
        finally:
            raise ConnectionError("no route")

    monkeypatch.setitem(trackers.TRACKERS, "mlflow", ("mlflow", failing))
    tracking = Trackers(["mlflow", "tensorboard"], tmp_path, "run", {})
    for iteration in (1, 2, 3):
        tracking.log(iteration, {"reward": 1.0})
    tracking.close()
    (warning,) = said()
    assert "mlflow failed" in warning and "no route" in warning
    assert any((tmp_path / "tensorboard").iterdir())


def test_a_hanging_tracker_holds_up_nothing(tmp_path, said, monkeypatch):
    release = threading.Event()

    def hanging(run):
        release.wait()
        while True:
            yield

    monkeypatch.setitem(trackers.TRACKERS, "mlflow", ("mlflow", hanging))
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_S", 0.05)
    tracking = Trackers(["mlflow"], tmp_path, "run", {})
    tracking.log(1, {"reward": 1.0})
    tracking.close()
    release.set()
    (warning,) = said()
    assert "mlflow didn't finish" in warning


def test_a_library_that_cannot_load_is_warned_about_once(tmp_path, said, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    tracking = Trackers(["mlflow", "tensorboard"], tmp_path, "run", {})
    tracking.log(1, {"reward": 1.0})
    tracking.close()
    (warning,) = said()
    assert "mlflow failed" in warning
    assert any((tmp_path / "tensorboard").iterdir())


WHO_SETS_VARIABLES = """
import pathlib, sys, threading
from learner.monitoring.trackers import TRACKERS, Trackers

def watch(event, arguments):
    if event in ("os.putenv", "os.unsetenv"):
        print(threading.current_thread().name)

sys.addaudithook(watch)
tracking = Trackers(list(TRACKERS), pathlib.Path("run"), "run", {})
tracking.log(1, {"reward": 1.0})
tracking.close()
"""


@pytest.mark.cluster
def test_no_tracker_changes_the_environment_from_its_own_thread():
    # A new process, since libraries do it when they are first imported.
    command = [sys.executable, "-c", WHO_SETS_VARIABLES]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert set(ran.stdout.split()) == {"MainThread"}
    assert "report_to" not in ran.stderr


def test_a_missing_library_names_its_extra(monkeypatch):
    check_installed(["tensorboard", "wandb"])
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(InputError, match=r"pip install '\.\[mlflow\]'"):
        check_installed(["mlflow"])


def test_a_real_run_reaches_every_tracker(build, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = tmp_path / "run"
    algorithm = build(output_dir=run, report_to=list(trackers.TRACKERS))
    rewards = pytest.approx([algorithm.train()["reward"] for _ in range(2)])
    algorithm.stop()

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward")] == rewards
    client = MlflowClient(f"sqlite:///{run}/mlflow.db")
    (stored,) = client.search_runs([client.get_experiment_by_name("cohort").experiment_id])
    assert [m.value for m in client.get_metric_history(stored.info.run_id, "reward")] == rewards
    (file,) = (run / "wandb").glob("offline-run-*/*.wandb")
    assert [row["reward"] for row in wandb_history(file)] == rewards
