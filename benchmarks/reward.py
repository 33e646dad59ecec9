"""Counts the tokens and seconds that each way to choose rows takes to reach a held-out score.

Run by `make bench-reward`. Each run has one core. Finished runs are kept in a file, so the
benchmark goes on from where it was stopped.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.reward_tasks import TASKS
from benchmarks.timing import print_table

METHODS: dict[str, dict[str, Any]] = {
    "shuffle": {},
    "dynamic sampling": {"dynamic_sampling_rounds": 4},
    "adaptive": {"prompt_selection": "adaptive"},
}
KEYS: dict[str, Any] = {
    "model_id": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "engine": "transformers",
    "num_cpus_per_env_runner": 1,
    "num_cpus_per_learner": 1,
    "rewards": ["exact_match"],
    "stop": ["\n"],
    "max_completion_length": 10,
    "prompts_per_iteration": 2,
    "num_generations": 8,
    "iterations": 10_000,
    "eval_on_start": False,
}
EVALUATION_TOKENS = 500
TUNED_ON, TUNING_SEED, SEEDS = "skills", 100, range(5)
RATES = (5e-6, 1e-5, 2e-5)  # If the best is the highest so far, twice that is tried too.


class Run(NamedTuple):
    task: str
    method: str
    lr: float
    seed: int


class Point(NamedTuple):
    """A held-out score, and what training had cost until then."""

    score: float
    tokens: float  # sampled, for screens and for replaced groups too
    seconds: float  # without evaluation
    groups: float
    flat: float  # how many of the groups had equal rewards


Curves = Mapping[Run, Sequence[Point]]


def train(run: Run) -> list[Point]:
    """Trains until the held-out score reaches the task's target, or its budget is spent."""
    from learner import GRPOConfig

    task = TASKS[run.task]
    own = {"dataset": task.dataset, "eval_dataset": task.eval_dataset}
    keys = KEYS | own | METHODS[run.method] | {"lr": run.lr, "seed": run.seed}
    algorithm = GRPOConfig().update_from_dict(keys).build_algo()
    curve = [Point(algorithm.evaluate()["reward"], 0, 0, 0, 0)]
    _, tokens, seconds, groups, flat = curve[0]
    while curve[-1].score < task.target and tokens < task.budget:
        while tokens < len(curve) * EVALUATION_TOKENS:
            result = algorithm.train()
            sampled = keys["prompts_per_iteration"] + result["prompts/replaced"]
            tokens += result["completions/tokens"] + result.get("screening/tokens", 0)
            seconds += result["step_time"]
            groups, flat = groups + sampled, flat + sampled * result["frac_reward_zero_std"]
        curve.append(Point(algorithm.evaluate()["reward"], tokens, seconds, groups, flat))
        print(
            *run,
            *(f"{name} {value:.4g}" for name, value in curve[-1]._asdict().items()),
            flush=True,
        )
    algorithm.stop()
    return curve


def curves_of(runs: Iterable[Run], file: Path, jobs: int) -> Curves:
    """Makes the runs that `file` lacks, each in a new process, and adds them to it."""
    wanted = list(runs)
    with file.open("a+") as results:
        results.seek(0)
        done = {Run(*run): [Point(*p) for p in curve] for run, curve in map(json.loads, results)}
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool:
            running = {pool.submit(train, run): run for run in wanted if run not in done}
            for future in as_completed(running):
                done[running[future]] = curve = future.result()
                print(json.dumps([running[future], curve]), file=results, flush=True)
    return {run: done[run] for run in wanted}


def cost(curve: Sequence[Point], target: float) -> Point:
    """Interpolates where a curve reaches the target. One that never does gives its last point."""
    if curve[-1].score < target or len(curve) == 1:
        return curve[-1]
    before, after = np.array(curve[-2:])
    share = (target - before[0]) / (after[0] - before[0])
    return Point(target, *(before + (after - before) * share)[1:])


def summary(curves: Curves, task: str, method: str, lr: float) -> dict[str, Any]:
    target = TASKS[task].target
    own = [curve for run, curve in curves.items() if run[:3] == (task, method, lr)]
    costs = [cost(curve, target) for curve in own]
    mean, tokens = Point(*np.mean(costs, 0)), [one.tokens for one in costs]
    return {
        "Task": task,
        "Method": method,
        "`lr`": lr,
        "Reached": f"{sum(curve[-1].score >= target for curve in own)} of {len(own)}",
        "Sampled tokens": f"{mean.tokens:,.0f} ({min(tokens):,.0f} to {max(tokens):,.0f})",
        "Seconds": f"{mean.seconds:.0f}",
        "Groups": f"{mean.groups:.0f}",
        "With equal rewards": f"{mean.flat / mean.groups:.0%}",
    }


def best_rate(method: str, make: Callable[[Iterable[Run]], Curves]) -> float:
    """Finds the learning rate at which a method takes the fewest tokens, on a seed of its own."""
    rates, target = list(RATES), TASKS[TUNED_ON].target
    while True:
        curves = make(Run(TUNED_ON, method, lr, TUNING_SEED) for lr in rates)
        costs = {run.lr: cost(curve, target) for run, curve in curves.items()}
        best = min(rates, key=lambda lr: (max(0, target - costs[lr].score), costs[lr].tokens))
        if best < rates[-1]:
            print_table(summary(curves, TUNED_ON, method, lr) for lr in rates)
            return best
        rates.append(2 * best)


def plot(curves: Curves, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    colours = dict(zip(METHODS, ("tab:gray", "tab:orange", "tab:blue"), strict=True))
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS), sharey=True), strict=True):
        for run, curve in curves.items():
            if run.task == task:
                scores, tokens, *_ = zip(*curve, strict=True)
                label = run.method if run.seed == SEEDS[0] else None
                axes.plot(tokens, scores, color=colours[run.method], alpha=0.8, label=label)
        axes.axhline(TASKS[task].target, color="black", linestyle=":", label="target")
        axes.set(title=task, xlabel="Sampled tokens", ylabel="Held-out accuracy", ylim=(0, 1.02))
        axes.legend(loc="lower right")
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/bench-reward"))
    parser.add_argument("--jobs", type=int, default=2, help="how many runs go at once")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    make = partial(curves_of, file=arguments.folder / "curves.jsonl", jobs=arguments.jobs)
    rates = {method: best_rate(method, make) for method in METHODS}
    runs = product(TASKS, SEEDS, METHODS)
    curves = make(Run(task, method, rates[method], seed) for task, seed, method in runs)
    print_table(summary(curves, task, m, rates[m]) for task, m in product(TASKS, METHODS))
    plot(curves, arguments.folder / "reward.png")


if __name__ == "__main__":
    main()
