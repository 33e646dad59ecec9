"""Run folders, written without training."""

import json
import math
import random

from PIL import Image

from learner.settings.config_files import to_yaml
from learner.settings.validation import Settings


def healthy(iteration, length=100):
    """A line of a run that learns, with the noise of small batches."""
    noise, progress = random.Random(iteration), 1 - math.exp(-3 * iteration / length)
    correct = 0.2 + 0.5 * progress + noise.gauss(0, 0.05)
    line = {
        "training_iteration": iteration,
        "reward": correct + 0.1 * progress,
        "rewards/correct/mean": correct,
        "rewards/correct/failures": int(iteration % 40 == 0),
        "rewards/format/mean": progress,
        "frac_reward_zero_std": noise.choice([0.125, 0.25, 0.5, 0.625]) if iteration % 17 else 1.0,
        "completions/mean_length": noise.gauss(180 + 60 * progress, 15),
        "completions/clipped_ratio": noise.uniform(0, 0.3),
        "entropy": 1.1 - 0.8 * progress + noise.gauss(0, 0.02),
        "kl": 0.03 * progress * noise.uniform(0.8, 1.2),
        "grad_norm": noise.uniform(0.8, 1.3),
        "sampling/sampling_logp_difference/mean": noise.uniform(0.02, 0.035),
        "idle/learners": noise.uniform(0.4, 0.6),
        "idle/runners": noise.uniform(0.4, 0.6),
        "timing/sampling": 6.0,
        "timing/update": 3.0,
        "timing/weight_sync": 0.5,
        "step_time": 10.0,
    }
    for name in ("policy_ratio", "sampling/importance_sampling_ratio"):
        ends = {"min": noise.uniform(0.6, 0.8), "mean": 1.0, "max": noise.uniform(1.2, 1.5)}
        line |= {f"{name}/{end}": value for end, value in ends.items()}
    if iteration % 10 == 0:
        line |= {"evaluation/reward": correct, "evaluation/reward_stderr": 0.03}
        line |= {"evaluation/pass@1": correct, "evaluation/pass@4": correct + 0.15}
    return line


def completion(text="It is 4.", reward=1.0, **changes):
    return {
        "messages": [{"role": "assistant", "content": text}],
        "reward": reward,
        "rewards": {"correct": reward, "format": None},
        "advantage": reward and reward - 0.5,
        "length": len(text) // 4,
        "cut": False,
        "ending": "terminated",
        "versions": [0],
        "extras": {},
    } | changes


def group(prompt="What is 2 + 2?", completions=None, task=0):
    completions = completions or [completion("It is 5.", 0.25), completion()]
    return {"task": task, "row": "train.jsonl line 1", "prompt": prompt, "completions": completions}


def picture(run, name="images/a.jpg"):
    path = run / "rollouts" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.linear_gradient("L").resize((96, 64)).save(path)
    return {"type": "image", "file": name}


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_run(folder, lines=(), rollouts=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    values = dict(Settings()) | {"model_id": "org/model", "output_dir": str(folder)} | settings
    (folder / "config.yaml").write_text(to_yaml(values))
    if lines:
        write_lines(folder / "metrics.jsonl", lines)
    for name, groups in (rollouts or {}).items():
        write_lines(folder / "rollouts" / f"{name}.jsonl", groups)
    return folder


def evaluation(*rewards, **labels):
    return [
        group(f"Question {task}", [completion(f"Scores {reward}", reward)], task) | labels
        for task, reward in enumerate(rewards)
    ]
