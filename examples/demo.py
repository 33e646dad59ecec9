"""Teaches SmolLM2-135M-Instruct to add two numbers. Run by `make demo`; takes a seed."""

import json
import sys
import tempfile
from pathlib import Path

from learner import GRPOConfig

seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0

Path("runs").mkdir(exist_ok=True)
run = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
config = GRPOConfig.from_yaml(Path(__file__).with_name("sums.yaml"))
algo = config.training(output_dir=run, seed=seed).build_algo()


def show_accuracy(when, evaluation):
    accuracy = evaluation["reward"]
    print(f"\nHeld-out accuracy {when}: {accuracy:.2f}")
    rollouts = run / "rollouts" / f"{algo.iteration:06}-evaluation.jsonl"
    for group in map(json.loads, rollouts.read_text().splitlines()[:4]):
        answer = group["completions"][0]["messages"][0]["content"]
        print(f"  {group['prompt'][-1]['content']:18} {answer!r}")
    print()
    return accuracy


before = show_accuracy("before training", algo.evaluate())
while algo.iteration < algo.iterations:
    result = algo.train()
    print(
        f"iteration {algo.iteration}/{algo.iterations}  reward {result['reward']:.2f}  "
        f"length {result['completions/mean_length']:.1f}  {result['step_time']:.1f} s",
        flush=True,
    )
after = show_accuracy("after training", result["evaluation"])
algo.stop()
print(f"Accuracy went from {before:.2f} to {after:.2f}. The model is in {run}/model")
