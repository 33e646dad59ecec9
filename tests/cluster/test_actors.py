"""One runner and one learner as actors."""

import re
import subprocess
import sys
import time

import pytest
import ray
import torch

from learner.worker.weight_streaming import weights_in
from rewards.base.errors import InputError
from tests.runs import ROWS, assert_equal, rollouts, weights

ACTORS = {"num_env_runners": 1, "num_learners": 1}


def test_actors_train_as_one_process_does(build, tmp_path):
    def fussy(completions, trainer_state):
        return [None] * (len(completions) if trainer_state.global_step < 3 else 1)

    from tests.runs import reward_function

    keys = {"rewards": [reward_function(), fussy], "lr": 1e-2}
    local = build(output_dir=tmp_path / "local", **keys)
    remote = build(output_dir=tmp_path / "remote", **ACTORS, **keys)
    for _ in range(3):
        assert remote.train()["reward"] == local.train()["reward"]
    assert rollouts(tmp_path / "remote") == rollouts(tmp_path / "local")
    assert_equal(weights(remote), weights(local))

    # The driver only ever holds references to weights, and runners get no dataset.
    chunks = list(remote.learner_group.stream(weights_in(torch.float32, disk_names=True)))
    assert {type(chunk) for chunk in chunks} == {ray.ObjectRef}
    assert remote.env_runner_group.foreach_env_runner(lambda runner: runner.config.dataset) == [
        None
    ]

    with pytest.raises(InputError, match="fussy") as caught:
        remote.train()
    assert type(caught.value).__name__ == "InputError"
    remote.stop()
    assert "CREATED" not in {group["state"] for group in ray.util.placement_group_table().values()}


SCRIPT = """
from learner import GRPOConfig

print("started")
offset = 0.0
config = GRPOConfig().training(
    model_id={model!r}, dataset={rows!r}, precision="fp32", max_completion_length=4, lr=0.03,
    rewards=[lambda completion_ids: [ids[0] / 600 + offset for ids in completion_ids]],
    num_gpus_per_learner=0, num_gpus_per_env_runner=0, num_env_runners=1, num_learners=1,
)
offset = 100.0
algo = config.build_algo()
offset = -100.0
for _ in range(3):
    result = algo.train()
    assert result["reward"] > 100 and result["sampling/sampling_logp_difference/max"] < 1e-3
algo.stop()
print("finished")
"""


@pytest.mark.vllm
def test_a_script_with_no_main_guard_runs_once_on_vllm_actors(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    (tmp_path / "script.py").write_text(SCRIPT.format(model=model_folder, rows=ROWS))
    run = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert (run.stdout.count("started\n"), run.stdout.count("finished\n")) == (1, 1)
    assert "Engine: vllm, it is installed and can run here." in run.stderr
    assert not re.findall(".*(?:WARNING|Deprecat|Future).*", run.stdout + run.stderr)


@pytest.mark.cluster
@pytest.mark.thorough
def test_a_side_that_mostly_waits_is_named(build, said):
    def slow(completions):
        time.sleep(0.5)
        return list(range(len(completions)))

    algorithm = build(rewards=[slow], **ACTORS)
    result = [algorithm.train() for _ in range(6)][-1]
    assert result["idle/runners"] < 0.5 < result["idle/learners"]
    assert any("The learners are idle" in line for line in said())
