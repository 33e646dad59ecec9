"""Tries learning rates and losses on a config, and stops the weaker trials early."""

import sys
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from learner import GRPO, GRPOConfig

space = GRPOConfig.from_yaml(sys.argv[1]).training(
    lr=tune.loguniform(5e-6, 5e-5), loss_type=tune.grid_search(["dapo", "cispo"])
)
search = tune.TuneConfig(
    metric="reward",
    mode="max",
    num_samples=int(sys.argv[2]) if len(sys.argv) > 2 else 4,
    scheduler=ASHAScheduler(max_t=10_000, grace_period=10),
    max_concurrent_trials=2,
)
run = tune.RunConfig(name="sweep", storage_path=str(Path("runs").absolute()))
best = (
    tune.Tuner(GRPO, param_space=space, tune_config=search, run_config=run).fit().get_best_result()
)
print(f"Best: lr {best.config['lr']:.2g}, {best.config['loss_type']}, in {best.path}")
