"""Small real runs, and ways to look at them."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from ruamel.yaml import YAML

ROWS = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(10)]

KEYS = {
    "engine": "transformers",
    "precision": "fp32",
    "prompts_per_iteration": 2,
    "num_generations": 4,
    "max_completion_length": 6,
    "lr": 1e-3,
    "iterations": 100,
    "reward_workers": 1,
    "num_gpus_per_learner": 0,
    "num_gpus_per_env_runner": 0,
}

SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 26}  # On a CPU, vLLM would fill 1 GiB with zeros.

REWARD_FILE = """
def low_ids(completion_ids, **kwargs):
    return [sum(1 - token / 600 for token in ids) / len(ids) for ids in completion_ids]
"""


def reward_function():
    """Pays for small token ids, which a tiny model learns within a few steps."""
    names = {"__name__": "__main__"}  # or cloudpickle would search every module for it
    exec(REWARD_FILE, names)
    return names["low_ids"]


def tiny_config(**keys):
    from learner.config import RLLIB_KEYS, GRPOConfig

    rllibs = {key: keys.pop(key) for key in list(keys) if key in RLLIB_KEYS}
    own = {"dataset": ROWS, "rewards": [reward_function()]}
    return GRPOConfig().training(**KEYS | own | keys).update_from_dict(rllibs)


def write_project(folder, model_id, **keys):
    """A config file, with data and a reward function beside it under relative paths."""
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (folder / "scoring.py").write_text(REWARD_FILE)
    own = {"dataset": "rows.jsonl", "rewards": ["scoring.py:low_ids"], "output_dir": "out"}
    YAML().dump(KEYS | own | {"model_id": model_id, "iterations": 2} | keys, folder / "run.yaml")
    return folder / "run.yaml"


def command(*arguments):
    return [str(Path(sys.executable).with_name("cohort")), *map(str, arguments)]


def cohort(*arguments, cwd=None):
    return _run(command(*arguments), cwd=cwd)


def python(code, *arguments, **options):
    """Runs code in a process of its own, which finds the libraries imported already."""
    return _run([sys.executable, "-X", "preloaded", "-c", code, *arguments], **options)


def _run(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, check=False, **options)


def lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} isn't strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def rollouts(run):
    """The groups of each training iteration."""
    return [lines(path) for path in sorted(Path(run, "rollouts").glob("??????.jsonl"))]


def weights(algorithm, kind="merged"):
    """The learners' weights as they would be exported, or another of their streams."""
    chunks = algorithm.learner_group.fetch(getattr(algorithm.learner_group, kind)())
    return {name: tensor.clone() for chunk in chunks for name, tensor in chunk.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def update(group, work):
    """Has each rank of a learner group do its own `RankBatch`. Returns their merged stats."""
    from learner.core.metric_accumulator import merge_stats
    from learner.worker.learner import STATS, GRPOLearner

    logged = group._begin(GRPOLearner.update, [(own,) for own in work], {})()
    return merge_stats(own[STATS] for own in logged)
