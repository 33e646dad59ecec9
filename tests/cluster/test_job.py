"""The README's `ray job submit` line, against a real head with token auth."""

import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import ray
from transformers import AutoModelForCausalLM

from tests.runs import lines, write_project

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def status_without_token(address):
    try:
        return urllib.request.urlopen(f"{address}/api/jobs/", timeout=5).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


@pytest.fixture(scope="module")
def head():
    """The environment of a client of a new head."""
    ray.shutdown()
    dashboard = free_port()
    environment = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    # Its own folder, so that no later `ray.init()` finds its address. Sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        options = f"--port {free_port()} --dashboard-port {dashboard} --temp-dir {folder}"
        options += f" --dashboard-agent-listen-port {free_port()}"
        start = (
            f"ray start --head --block --num-cpus 2 --num-gpus 0 --disable-usage-stats {options}"
        )
        with subprocess.Popen(
            shlex.split(start), env=environment, stdout=subprocess.DEVNULL
        ) as process:
            try:
                address = f"http://127.0.0.1:{dashboard}"
                while status_without_token(address) is None:
                    assert process.poll() is None
                    time.sleep(0.5)
                yield environment | {"RAY_API_SERVER_ADDRESS": address}
            finally:
                process.terminate()


def test_a_submitted_job_trains_and_its_model_outlives_it(head, model_folder, tmp_path):
    assert status_without_token(head["RAY_API_SERVER_ADDRESS"]) == 401
    project, run = tmp_path / "project", tmp_path / "shared" / "run"
    write_project(project, model_folder, num_env_runners=1, num_learners=1)
    (line,) = re.findall(r"^ray job submit .*", README.read_text(), re.MULTILINE)
    submit = shlex.split(re.sub(r"output_dir=\S+", f"output_dir={run}", line))
    job = subprocess.run(submit, cwd=project, env=head, capture_output=True, text=True, check=False)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "iteration 2/2  reward" in job.stdout
    assert len(lines(run / "metrics.jsonl")) == 2
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.model_type == "llama"
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert head["RAY_AUTH_TOKEN"].encode() not in stored + job.stdout.encode()


def test_a_stopped_job_has_time_to_save(head, model_folder, tmp_path):
    project, run = tmp_path / "project", tmp_path / "run"
    write_project(project, model_folder, checkpoint_interval=0)
    submit = [ROOT / "deploy" / "submit.sh", "long", "run.yaml", run, "iterations=100000"]
    with subprocess.Popen(submit, cwd=project, env=head, stdout=subprocess.DEVNULL) as job:
        while not (run / "metrics.jsonl").exists():
            assert job.poll() is None
            time.sleep(0.2)
        subprocess.run(["ray", "job", "stop", "long"], env=head, capture_output=True, check=True)
    (checkpoint,) = run.glob("checkpoints/*/checkpoint.json")
    assert int(checkpoint.parent.name) == len(lines(run / "metrics.jsonl"))
