"""The CPU benchmarks of docs/speed.md. Run by `make bench`."""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.timing import GIB, print_table, seconds, spread
from benchmarks.trainers import cohort, race, trl
from benchmarks.workloads import Workload, workloads

Rows = Iterator[dict[str, Any]]

ACTORS = {"num_env_runners": 1, "num_learners": 1}
TRAINERS = {
    "TRL": trl,
    "Cohort, vLLM": partial(cohort, engine="vllm", **ACTORS),
    "Cohort, transformers": partial(cohort, engine="transformers"),
}
EIGHT_BIT = {
    "Cohort, transformers, 8-bit Adam": partial(cohort, engine="transformers", optim="adamw_8bit")
}
PADDED_TOKENS = 2048  # the padded loop's fastest micro-batch


def _dtype(precision: str) -> Any:
    import torch

    from env_runners.models.loading import ModelSpec

    return ModelSpec("", precision).dtype(torch.device("cpu"))


def steps(loads: dict[str, Workload], rounds: int) -> Rows:
    """A whole step, beside TRL's."""
    for name, workload in loads.items():
        trainers = TRAINERS | (EIGHT_BIT if name == "short" else {})
        raced = race({who: (trainer, workload) for who, trainer in trainers.items()}, rounds)
        baseline = median(step.total for step in raced["TRL"])
        for who, own in raced.items():
            totals, sampling, update, generated, computed, peaks, _ = zip(*own, strict=True)
            rest = median(1 - (step.sampling + step.update) / step.total for step in own)
            yield {
                "Workload": name,
                "Trainer": who,
                "Step, s": spread(totals),
                "Speed-up": f"{baseline / median(totals):.1f}",
                "Sampling, s": f"{median(sampling):.1f}",
                "Update, s": f"{median(update):.1f}",
                "All else": f"{rest:.1%}" if who != "TRL" else "",
                "Tokens sampled and trained": f"{median(generated):,.0f}",
                "Tokens computed in the update": f"{median(computed):,.0f}",
                "Peak, GiB": f"{max(peaks) / GIB:.1f}",
            }


def updates(loads: dict[str, Workload], rounds: int) -> Rows:
    """The update alone. Both sides run in one process, and so on one allocator."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.update import compare, groups_for
    from learner.plan.memory_budget import DEFAULT_TOKENS
    from learner.worker.cpu_heap import keep_freed_memory

    keep_freed_memory()
    for name in [name for name in loads if name != "vision"]:
        workload = loads[name]
        model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
        chats, tokenizer = (
            [r["prompt"] for r in workload.rows],
            AutoTokenizer.from_pretrained(workload.model),
        )
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        samples = groups_for(prompts, workload.length, model.config.vocab_size)
        budgets = DEFAULT_TOKENS["cpu"], PADDED_TOKENS
        dtype, ways = _dtype(workload.precision), ("Padded", "Cohort")
        for row in compare(model, samples, dtype, budgets, rounds, ways):
            yield {"Workload": name} | row


def prompts(loads: dict[str, Workload], rounds: int) -> Rows:
    """Ten times the prompts in an iteration."""
    many, trainer = loads["many"], TRAINERS["Cohort, vLLM"]
    entries = {str(n): (trainer, replace(many, rows=many.rows[:n])) for n in (4, len(many.rows))}
    for count, taken in race(entries, rounds).items():
        yield {
            "Prompts": count,
            "Step, s": spread([step.total for step in taken]),
            "Tokens computed in the update": f"{median(step.computed for step in taken):,.0f}",
            "Learner's peak, GiB": f"{max(step.learner_peak for step in taken) / GIB:.2f}",
        }


def _peak_for(length: int, precision: str) -> int:
    import torch

    from benchmarks.update import TINY, random_groups, random_model, tree_update

    sizes = TINY | {"vocab_size": 152_000, "num_hidden_layers": 4}
    model = random_model("1.5B", torch.device("cpu"), **sizes)
    step = tree_update(model, _dtype(precision), max_tokens=2**20)
    for own in (1, length):  # The first makes Adam's state.
        step(random_groups(1, 64, own, sizes["vocab_size"]))
    # Not `getrusage`, whose peak a new process inherits from its parent.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def lengths(loads: dict[str, Workload], rounds: int) -> Rows:
    """Ten times the completion length, in one micro-batch, with a vocabulary of 152,000."""
    for length in (128, 704, 1280):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(_peak_for, length, loads["short"].precision).result()
        yield {
            "Completion length": length,
            "Learner's peak, GiB": f"{peak / GIB:.2f}",
            "Whole fp32 logits would add, GiB": f"{8 * length * 152_000 * 4 / GIB:.2f}",
        }


def commands(loads: dict[str, Workload], rounds: int) -> Rows:
    """How soon the command line answers."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        print("num_generatons: 4", file=config, flush=True)
        lines = {"`cohort --help`": ["--help"], "A misspelled key refused": ["train", config.name]}
        program = Path(sys.executable).with_name("cohort")
        for name, arguments in lines.items():
            run = partial(subprocess.run, [program, *arguments], capture_output=True)
            yield {"Command": name, "Seconds": spread([seconds(run) for _ in range(rounds)])}


PARTS = {part.__name__: part for part in (steps, updates, prompts, lengths, commands)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    names = ["short", "few-shot", "vision"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a Hub id, or its train.jsonl")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    arguments = parser.parse_args()
    precision = "bf16" if _dtype(arguments.precision).itemsize == 2 else "fp32"
    print(f"All compute in {precision}.")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            count = 40 if part == "prompts" else 4
            loads = workloads(arguments.gsm8k, Path(scratch), precision, count)
            chosen = {name: loads[name] for name in arguments.workloads}
            loads = {"many": loads["short"]} if part == "prompts" else chosen
            print_table(PARTS[part](loads, arguments.rounds))


if __name__ == "__main__":
    main()
