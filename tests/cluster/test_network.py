"""Learners on two hosts, which are network namespaces joined to nothing but each other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from learner.worker.gloo_interface import bind_gloo_to_node_address
from tests.runs import command, lines, write_project

NAMESPACES = "--user --map-root-user --net --uts --mount --pid --kill-child --mount-proc"


@pytest.mark.cluster
def test_two_learners_join_when_the_hosts_name_is_a_loopback_address(model_folder, tmp_path):
    keys = {"num_learners": 2, "num_cpus_per_learner": 1, "iterations": 1, "max_failures": 0}
    config = write_project(tmp_path, model_folder, **keys)
    hosts = ["unshare", *NAMESPACES.split(), Path(__file__).with_name("two_hosts.sh"), tmp_path]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    run = subprocess.run(
        [*hosts, *command("train", config)],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    (metrics,) = lines(tmp_path / "out" / "metrics.jsonl")
    assert metrics["grad_norm"] > 0


def test_the_interface_that_the_user_named_is_kept(local_ray, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    bind_gloo_to_node_address()
    assert os.environ["GLOO_SOCKET_IFNAME"] == "ib0"
