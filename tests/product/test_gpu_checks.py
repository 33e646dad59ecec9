"""`python -m benchmarks.gpu`. CI runs the command itself, and these see that it can fail."""

import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import get_args

import pytest

from benchmarks.checks import catalogue
from benchmarks.checks.hardware import Machine
from benchmarks.checks.records import Check, Difference
from benchmarks.checks.run_checks import run_all, why_skipped

ROOT = Path(__file__).parents[2]
CPU, ONE_GPU = Machine(0, False, {"GPUs": "none"}), Machine(1, True, {})
CHECKS = {check.name: check for check in catalogue.CHECKS}


def behave(device, how, folder):
    """A check that starts a daemon, and then does as it is told."""
    daemon = ["sh", "-c", f"setsid sleep 600 & echo $! > {folder}/{how}.pid"]
    subprocess.run(daemon, check=True)
    print("last words")
    yield Difference("output", {"differ": 0.5, "nan": math.nan}.get(how, 0.01), 0.1)
    if how == "raise":
        raise RuntimeError("CUDA error: a | b\nsome advice")
    if how == "crash":
        ctypes.string_at(0)
    if how == "hang":
        Path(folder, "hanging").touch()
        time.sleep(600)


def main(folder, limit_s, *behaviours):
    checks = [Check(b, f"{__name__}:behave", {"how": b, "folder": folder}) for b in behaviours]
    sys.exit(run_all(checks, CPU, Path(folder), float(limit_s), slow_too=False))


def start(*arguments):
    """In a new process, since pytest's has threads that a fork would lose."""
    code = f"import sys, {__name__} as own; own.main(*sys.argv[1:])"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def table(process):
    rows = (line.split(" | ") for line in process.communicate()[0].splitlines())
    return {row[0].removeprefix("| "): row[1:] for row in rows}


def living_daemons(folder):
    pids = [file.read_text().strip() for file in folder.glob("*.pid")]
    assert pids
    return [pid for pid in pids if Path("/proc", pid).exists()]


def test_each_kind_of_failure_gives_a_row_and_later_checks_still_run(tmp_path):
    errors = {
        "differ": "more than the tolerance",
        "nan": "more than the tolerance",
        "raise": r"RuntimeError: CUDA error: a \| b … some advice",
        "crash": "died of SIGSEGV. Its last line: last words",
        "hang": "didn't end within 3 s. Its last line: last words",
    }
    rows = table(process := start(tmp_path, 3, *errors, "pass"))
    for name, error in errors.items():
        result, _, _, note = rows[name]
        assert result == "**failed**"
        assert error in note
        assert f"Log: {tmp_path / name}.log" in note
    assert rows["differ"][1] == "output 0.5 > 0.1"
    assert rows["pass"][:2] == ["passed", "output 0.01 ≤ 0.1"]
    assert "CPU's form" in rows["pass"][3]
    assert all("in behave" in (tmp_path / f"{n}.log").read_text() for n in list(errors)[2:])
    assert process.returncode == 1
    assert not living_daemons(tmp_path)


def test_the_exit_status_is_zero_if_none_failed(tmp_path):
    assert table(process := start(tmp_path, 60, "pass"))["pass"][0] == "passed"
    assert process.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_nothing_outlives_the_command(tmp_path, number):
    process = start(tmp_path, 600, "pass", "hang")
    while not (tmp_path / "hanging").exists():
        assert process.poll() is None
        time.sleep(0.05)
    os.kill(process.pid, number)
    rows = table(process)
    while number == signal.SIGKILL and living_daemons(tmp_path):  # until pytest's time limit
        time.sleep(0.05)
    assert not living_daemons(tmp_path)
    if number == signal.SIGINT:
        assert (rows["pass"][0], rows["hang"][0], process.returncode) == ("passed", "skipped", 130)


def test_a_skip_gives_its_reason(monkeypatch):
    def reason(name, machine, slow_too=False):
        return why_skipped(CHECKS[name], machine, slow_too)

    monkeypatch.setitem(sys.modules, "vllm", None)
    assert reason("vllm-sleep-full", ONE_GPU) == "vLLM isn't installed."
    assert reason("two-learners-fsdp", ONE_GPU) == "It needs 2 GPUs, and there is 1."
    assert reason("attention-sinks-bf16", ONE_GPU._replace(has_bf16=False)).endswith("no bf16.")
    assert "--all" in reason("two-learners-fsdp", CPU)
    assert reason("two-learners-fsdp", CPU, slow_too=True) is None
    assert reason("transport-object_store", ONE_GPU) is None


def test_names_select_checks_and_an_unknown_one_is_refused():
    from learner.settings.keys import Keys

    declared = set(get_args(Keys.model_fields["weight_transport"].annotation)) - {"auto"}
    selected = {check.name for check in catalogue.select(["transport", "adam-8bit"])}
    assert selected == {"adam-8bit", *(f"transport-{name}" for name in declared)}
    with pytest.raises(ValueError, match=r"'atention'.*attention-window-bf16"):
        catalogue.select(["atention"])


def test_a_wrong_window_fails_its_check(monkeypatch):
    from benchmarks.checks import kernels
    from learner.core.forward import flex_attention

    def passed():
        found = kernels.attend("cpu", **CHECKS["attention-sinks-bf16"].arguments)
        return [difference.passed for difference in found]

    assert passed() == [True, True]
    reach_of = flex_attention.reach_of
    monkeypatch.setattr(flex_attention, "reach_of", lambda *given: reach_of(*given) + 1)
    assert passed() == [False, False]


def test_one_tensor_that_the_engine_never_gets_fails_the_weight_sync(build, tmp_path, monkeypatch):
    from benchmarks.checks import training
    from benchmarks.workloads import save_with_tokenizer
    from env_runners.engines.transformers_engine import TransformersEngine

    def load_weights(engine, chunk):
        name = "model.layers.1.mlp.down_proj.weight"
        chunk[name] = model.state_dict()[name]
        load(engine, chunk)

    load = TransformersEngine.load_weights
    monkeypatch.setattr(TransformersEngine, "load_weights", load_weights)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(training, "ITERATIONS", 1)
    save_with_tokenizer(model := training.tiny_model(), folder := str(tmp_path / "model"))
    algorithm = build(model_id=folder, dataset=[{"prompt": "1"}, {"prompt": "2"}], lr=training.LR)
    assert not training.sync_difference(algorithm).passed


@pytest.mark.parametrize("name", [name for name in CHECKS if "keys" in CHECKS[name].arguments])
def test_each_run_is_laid_out_on_real_gpus_as_its_check_means(name, tmp_path):
    from benchmarks.checks import training
    from benchmarks.workloads import save_with_tokenizer
    from learner.driver import usable_gpus
    from learner.plan.memory_budget import GpuInfo
    from learner.plan.plan import Plan

    save_with_tokenizer(training.tiny_model(), str(tmp_path))
    keys = CHECKS[name].arguments["keys"]
    plan = Plan.of(training.config_for("cuda:0", str(tmp_path), keys).settings())
    placement = usable_gpus.on(
        plan.workload, [{"CPU": 8, "GPU": 2}], True, lambda: GpuInfo(16 << 30)
    )
    assert placement.gpus == CHECKS[name].gpus
    assert placement.shared == (name != "transport-nccl")
    assert placement.runners.gpus == 1 + (name == "tensor-parallel")
    assert placement.learners.actors == keys["num_learners"]
