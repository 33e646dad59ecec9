"""Every example runs, on a tiny model in place of its own."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from statistics import fmean

import pytest
from ruamel.yaml import YAML

from learner import GRPOConfig
from learner.plan.placement import place
from tests.episodes.test_tools import TEMPLATE
from tests.folders import save_tiny_model
from tests.runs import ROWS, lines, rollouts, write_project

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SMALL = {
    "engine": "transformers",
    "prompts_per_iteration": 2,
    "num_generations": 2,
    "max_prompt_length": 400,
    "max_completion_length": 4,
    "max_eval_prompts": 2,
    "iterations": 1,
    "reward_workers": 1,
    "num_env_runners": 0,
    "num_learners": 0,
    "num_gpus_per_env_runner": 0,
    "num_gpus_per_learner": 0,
    "parallelism": "auto",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.yaml")))
@pytest.mark.cluster
def test_a_config_trains(name, local_ray, vlm_folder, tmp_path):
    config = GRPOConfig.from_yaml(EXAMPLES / f"{name}.yaml")
    if isinstance(config.dataset, dict) and name != "reasoning_gym":  # from the Hub
        config.training(dataset=ROWS, eval_dataset=ROWS)
    model = (
        vlm_folder("idefics3")
        if config.processor_kwargs
        else save_tiny_model(tmp_path, template=TEMPLATE, max_position_embeddings=2048)
    )
    teacher = config.teacher_model_id and model
    keys = SMALL | ({"max_prompt_length": 1000} if config.agent else {})  # in bytes, here
    if name == "typed_agent":  # Its framework raises on a reply that is cut off.
        keys |= {"max_prompt_length": 1700, "max_completion_length": 300}
    keys["output_dir"] = tmp_path / "run"
    keys |= {"demonstration_epochs": 0.5} if config.demonstrations else {}
    algorithm = config.training(model_id=model, teacher_model_id=teacher, **keys).build_algo()
    try:
        result = [algorithm.train() for _ in range(algorithm.iterations)][-1]
    finally:
        algorithm.stop()
    assert result["done"]
    (groups,) = rollouts(tmp_path / "run")
    completions = [one for group in groups for one in group["completions"]]
    assert len(completions) >= 4
    assert not result.get("completions/failed_ratio")
    if teacher:
        assert abs(result["teacher_kl"]) < 1e-5
    else:
        assert -0.5 <= result["reward"] <= 1
        assert result["reward"] == pytest.approx(fmean(one["reward"] for one in completions))
    assert result["sampling/sampling_logp_difference/mean"] < 0.05


def test_the_rayjob_has_room_for_its_config():
    job = YAML(typ="safe").load(ROOT / "deploy" / "rayjob.yaml")["spec"]
    config = Path(shlex.split(job["entrypoint"])[2]).relative_to("/opt/cohort")
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    nodes = [{"CPU": limits["cpu"], "GPU": limits["nvidia.com/gpu"]}] * group["replicas"]
    placement = place(GRPOConfig.from_yaml(ROOT / config).settings(), nodes)
    assert sum(bundle["GPU"] for bundle in placement.bundles) == 16
    version = job["rayClusterSpec"]["rayVersion"]
    assert f"ray=={version}" in (ROOT / "deploy" / "constraints.txt").read_text().split()


@pytest.fixture
def run_script(local_ray, model_folder, tmp_path, monkeypatch, capsys):
    write_project(tmp_path, model_folder, eval_dataset="rows.jsonl", output_dir=None)
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_loop(run_script):
    assert "iteration 2: held-out reward" in run_script("loop.py", "run.yaml")
    assert lines("runs/loop/metrics.jsonl")[-1]["rewards/brevity/mean"] < 0


@pytest.mark.cluster
def test_the_sweep_and_its_report(run_script):
    from learner.report.run_discovery import find_runs

    (best,) = re.findall(r"Best: lr .*, in (.*)", run_script("sweep.py", "run.yaml", "1"))
    assert len(find_runs([Path("runs/sweep")])) == 2
    rewards = [lines(path)[-1]["reward"] for path in Path("runs/sweep").glob("*/run/metrics.jsonl")]
    assert lines(Path(best, "run", "metrics.jsonl"))[-1]["reward"] == max(rewards)


def test_the_demo(run_script, monkeypatch):
    read, sums = GRPOConfig.from_yaml, {"eval_dataset": f"{EXAMPLES}/sums.py:held_out"}
    monkeypatch.setattr(GRPOConfig, "from_yaml", lambda path: read("run.yaml").training(**sums))
    monkeypatch.syspath_prepend(EXAMPLES)
    printed = run_script("demo.py")
    (after,) = re.findall(r"Accuracy went from 0\.\d\d to (0\.\d\d)\. ", printed)
    assert f"Held-out accuracy after training: {after}\n" in printed
    assert re.findall(r"^iteration (\d)/2 ", printed, re.MULTILINE) == ["1", "2"]
    assert re.search(r"Loaded from there, it scores 0\.\d\d\.\n$", printed)
