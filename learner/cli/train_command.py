"""`cohort train`: runs the iterations, prints a line for each, and saves on a signal."""

import math
import signal
import sys
from collections import deque
from statistics import fmean
from typing import Any

from tqdm import tqdm

from learner.algorithm import GRPO
from learner.cli.terminal import Terminal
from learner.config import GRPOConfig
from learner.core.metrics import DEMONSTRATION_LOSS
from learner.driver.faults import Interrupted
from learner.monitoring.health_checks import CHOSEN, FAILED, is_warm_up
from rewards.base.errors import InputError

LIBRARY_LOGS = {"log_level": "INFO"}  # What libraries print goes to the log.
SCORES = ("reward", "teacher_kl")
CAVEATS = (FAILED, "prompts/unscored", "prompts/overlap", "prompts/trained_on")


def train(terminal: Terminal, values: dict[str, Any]) -> None:
    try:
        with terminal.bar():
            algorithm: GRPO = GRPOConfig().update_from_dict(values | LIBRARY_LOGS).build_algo()
    except InputError:
        terminal.discard_log()  # A run that was refused leaves nothing behind.
        raise
    received: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        algorithm.interrupt()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    try:
        _iterate(terminal, algorithm)
    except Interrupted:
        terminal.write(f"Saving iteration {algorithm.iteration}. The same command goes on from it.")
        sys.exit(128 + received[0])
    finally:
        algorithm.stop()
    folder = values["output_dir"]
    terminal.write(f"Finished {algorithm.iteration} iterations. The model is in {folder}/model")


def _iterate(terminal: Terminal, algorithm: GRPO) -> None:
    total, times = algorithm.iterations, deque[float](maxlen=20)
    with terminal.bar(total, algorithm.iteration) as bar:
        while algorithm.iteration < total:
            result = algorithm.train()
            times.append(result["step_time"])
            if start := result.get("evaluation_on_start"):
                terminal.write("  ".join([f"iteration 0/{total}", *_evaluation_summary(start)]))
            terminal.write(
                progress_line(result, total, fmean(times) * (total - algorithm.iteration))
            )
            bar.update(algorithm.iteration - bar.n)


def _evaluation_summary(evaluated: dict[str, float]) -> list[str]:
    """Formats an evaluation's scores, and any failures or overlap that qualify them."""
    metrics = {key: value for key, value in evaluated.items() if "data_source/" not in key}
    scores = [key for key in metrics if key.rpartition("/")[2] in SCORES]
    caveats = [key for key in metrics if key.endswith(CAVEATS) and metrics[key]]
    return [
        f"eval {key} {metrics[key]:{'.3f' if key in scores else '.3g'}}" for key in scores + caveats
    ]


def _iteration_summary(result: dict[str, Any]) -> list[str]:
    if is_warm_up(result):
        return [
            f"warm-up loss {result.get(DEMONSTRATION_LOSS, math.nan):.3f}",
            f"{result['demonstrations/tokens'] / result['step_time']:.0f} tokens/s",
        ]
    return [
        *([f"{key} {result[key]:.3f}" for key in SCORES if key in result] or ["no reward"]),
        *([f"on the {result[CHOSEN]:.0%} of rows chosen"] if CHOSEN in result else []),
        *([f"failed {result[FAILED]:.0%}"] if result[FAILED] else []),
        f"length {result['completions/mean_length']:.1f}",
        f"{result['tokens_per_second']:.0f} tokens/s",
    ]


def progress_line(result: dict[str, Any], total: int, seconds_left: float) -> str:
    parts = [
        f"iteration {result['training_iteration']}/{total}",
        *_iteration_summary(result),
        f"{tqdm.format_interval(seconds_left)} left",
        *_evaluation_summary(result.get("evaluation", {})),
    ]
    return "  ".join(parts)
