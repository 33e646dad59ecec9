"""Trains on a config until evaluation stops improving, with one more reward from Python."""

import sys

from learner import GRPOConfig


def brevity(completions):
    return [-len(text) / 1000 for text in completions]


config = GRPOConfig.from_yaml(sys.argv[1]).evaluation(evaluation_interval=10)
algo = config.training(rewards=[*config.rewards, brevity], output_dir="runs/loop").build_algo()
best = algo.evaluate()["reward"]
while algo.iteration < algo.iterations:
    result = algo.train()
    if "evaluation" in result:
        reward = result["evaluation"]["reward"]
        print(f"iteration {algo.iteration}: held-out reward {reward:.3f}")
        if reward <= best:
            break
        best = reward
algo.stop()
