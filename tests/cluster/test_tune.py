from pathlib import Path

import pytest
import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from safetensors.torch import load_file

from learner import GRPO, GRPOConfig
from rewards.base.errors import InputError
from tests.runs import lines, write_project

pytestmark = pytest.mark.cluster


@pytest.fixture
def config(local_ray, model_folder, tmp_path, monkeypatch):
    """Its paths are relative, and trials run in folders of their own."""
    write_project(tmp_path / "project", model_folder, output_dir=None, num_generations=16)
    monkeypatch.chdir(tmp_path)
    return GRPOConfig.from_yaml("project/run.yaml")


def tuner(space, tmp_path, checkpoint_frequency=0, at_end=None, metric="reward", **options):
    checkpoints = tune.CheckpointConfig(
        checkpoint_frequency=checkpoint_frequency, checkpoint_at_end=at_end
    )
    run = tune.RunConfig("sweep", str(tmp_path), verbose=0, checkpoint_config=checkpoints)
    settings = tune.TuneConfig(metric=metric, mode="max", **options)
    return tune.Tuner(GRPO, param_space=space, tune_config=settings, run_config=run)


def test_asha_stops_the_trial_that_does_not_learn(config, tmp_path):
    space = config.training(lr=tune.grid_search([1e-2, 0.0]), iterations=12)
    space.evaluation(eval_dataset="project/rows.jsonl", evaluation_interval=2, eval_temperature=1.0)
    options = {"scheduler": ASHAScheduler(max_t=100, grace_period=8), "max_concurrent_trials": 1}
    results = tuner(space, tmp_path, metric="evaluation/reward", **options).fit()
    assert not results.errors
    assert {r.config["lr"]: r.metrics["training_iteration"] for r in results} == {1e-2: 12, 0.0: 8}
    for result in results:
        run = Path(result.path) / "run"
        assert run.parent.name.startswith(f"GRPO_{result.metrics['trial_id']}")
        recorded = [line["training_iteration"] for line in lines(run / "metrics.jsonl")]
        assert recorded == list(range(result.metrics["training_iteration"] + 1))
        assert (run / "model" / "model.safetensors").exists()

    best = GRPO.from_checkpoint(results.get_best_result().checkpoint)
    try:
        assert (best.iteration, best.config.lr) == (12, 1e-2)
    finally:
        best.stop()


def test_pbt_carries_weights_over_with_a_new_lr(config, tmp_path, model_folder):
    space = config.training(
        lr=tune.grid_search([1e-2, 0.0]), iterations=12, output_dir=tmp_path / "runs"
    )
    pbt = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=10,
        quantile_fraction=0.5,
        custom_explore_fn=lambda keys: keys | {"lr": 1e-9},
        synch=True,
        log_config=False,
    )
    # A copier that starts late would be given the other trial's last checkpoint instead.
    results = tuner(space, tmp_path, at_end=False, scheduler=pbt).fit()
    assert not results.errors
    (copier,) = (result for result in results if result.metrics["learning_rate"] == 1e-9)
    run = tmp_path / "runs" / Path(copier.path).name
    assert [line["learning_rate"] for line in lines(run / "metrics.jsonl")] == [0] * 10 + [1e-9] * 2
    # Its own steps moved nothing, so this can only have come from the other trial.
    start, end = (
        load_file(Path(folder) / "model.safetensors") for folder in (model_folder, run / "model")
    )
    assert (end["model.norm.weight"] - start["model.norm.weight"]).abs().max() > 0.01


def test_a_restored_sweep_goes_on_from_its_checkpoint(config, tmp_path):
    fault = tmp_path / "fault"

    def fail_at_three(*, result, **kwargs):
        if result["training_iteration"] == 3 and fault.exists():
            raise OSError("The fault.")

    fault.touch()
    keys = {"iterations": 4, "checkpoint_dir": tmp_path / "kept", "checkpoint_interval": 4}
    space = (
        config.copy().training(num_env_runners=1, **keys).callbacks(on_train_result=fail_at_three)
    )
    assert "The fault" in str(tuner(space, tmp_path, checkpoint_frequency=2).fit().errors[0])
    fault.unlink()
    (result,) = tune.Tuner.restore(str(tmp_path / "sweep"), GRPO, resume_errored=True).fit()
    assert (result.metrics["training_iteration"], result.metrics["iterations_since_restore"]) == (
        4,
        2,
    )

    assert [path.name for path in (tmp_path / "kept").iterdir()] == [Path(result.path).name]

    unbroken = config.training(iterations=4, output_dir=tmp_path / "unbroken").build_algo()
    while not unbroken.train()["done"]:
        pass
    unbroken.stop()
    runs = Path(result.path) / "run", tmp_path / "unbroken"
    torch.testing.assert_close(*(load_file(run / "model" / "model.safetensors") for run in runs))
    assert [line["training_iteration"] for line in lines(runs[0] / "metrics.jsonl")] == [1, 2, 3, 4]


def holding(folder, secret):
    """Tune's state files also have pickles in hexadecimal."""
    forms = secret.encode(), secret.encode().hex().encode()
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(form in path.read_bytes() for form in forms)]


def test_a_sweep_stores_no_secret_and_is_restored_with_it(config, tmp_path):
    fault, sweep = tmp_path / "fault", tmp_path / "sweep"

    def space(key):
        def knows(completions, api_key, url):
            print("The reward has", api_key, flush=True)
            return [float(api_key == key and key in url)] * len(completions)

        def fail_at_two(*, result, **kwargs):
            if result["training_iteration"] == 2 and fault.exists():
                raise OSError("The fault.")

        args = {
            "api_key": tune.grid_search([key]),
            "url": tune.choice([f"https://{key}@a.invalid"]),
        }
        runners = tune.sample_from(lambda: int(fault.exists()))  # An actor is slow to start.
        keys = {"rewards": [{"fn": knows, "args": args}], "num_env_runners": runners}
        return config.copy().training(**keys).callbacks(on_train_result=fail_at_two)

    fault.touch()
    first = tuner(space("made-up-t1"), tmp_path, checkpoint_frequency=1).fit()
    assert "The fault" in str(first.errors[0]) and first[0].metrics["reward"] == 1
    assert {"params.json", "params.pkl"} < {path.name for path in Path(first[0].path).iterdir()}
    assert holding(sweep, "made-up-t1") == []
    rays_logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    assert holding(rays_logs, "The reward has <secret>") and not holding(rays_logs, "made-up-t1")

    fault.unlink()
    (error,) = tune.Tuner.restore(str(sweep), GRPO, resume_errored=True).fit().errors
    assert "held a secret" in str(error) and "param_space=config" in str(error)
    again = {"resume_errored": True, "param_space": space("made-up-t2")}
    (result,) = tune.Tuner.restore(str(sweep), GRPO, **again).fit()
    assert [result.metrics[key] for key in ("reward", "iterations_since_restore")] == [1, 1]
    assert holding(sweep, "made-up-t2") == []


def test_a_plain_dict_with_a_secret_is_refused_before_tune_stores_it(config, tmp_path):
    space = config.to_dict() | {"rewards": [{"fn": "judge", "args": {"api_key": "made-up-t3"}}]}
    with pytest.raises(InputError, match="rewards in param_space holds a secret"):
        tuner(space, tmp_path).fit()
    assert holding(tmp_path / "sweep", "made-up-t3") == []


def test_a_run_or_trial_that_can_never_start_fails_at_once(config, tmp_path):
    config.learners(num_learners=1, num_gpus_per_learner=1)
    with pytest.raises(InputError, match="needs 1 GPU and the cluster has 0"):
        config.build_algo()
    with pytest.raises(InputError, match="needs 1 GPU and the cluster has 0"):
        tuner(config, tmp_path).fit()
