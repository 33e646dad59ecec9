"""Trainers that take one step each time they are asked, each in a process of its own."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.workloads import GROUP_SIZE, LR, Workload, varied

LEARNER = "ray::_Wrapped"  # how the name of a learner actor's process starts


class Step(NamedTuple):
    total: float
    sampling: float
    update: float
    generated: int
    computed: int  # the tokens that went through the model in the update
    peak: int = 0  # bytes so far, in the whole process tree
    learner_peak: int = 0


def cohort(pipe: Connection, workload: Workload, **keys: Any) -> None:
    from learner import GRPOConfig

    config = GRPOConfig().training(
        model_id=workload.model,
        dataset=workload.rows,
        rewards=[varied],
        prompts_per_iteration=len(workload.rows),
        num_generations=GROUP_SIZE,
        max_completion_length=workload.length,
        precision=workload.precision,
        lr=LR,
        iterations=1000,
        **keys,
    )
    algorithm = config.build_algo()
    while pipe.recv():
        start = time.perf_counter()
        result = algorithm.train()
        phases = result["compute/engine_s"], result["compute/learner_s"]
        tokens = result["completions/tokens"], result["learner/computed_tokens"]
        pipe.send(Step(time.perf_counter() - start, *phases, *tokens))
    algorithm.stop()


def trl(pipe: Connection, workload: Workload, rows: int = 4) -> None:
    """Trains with TRL. The defaults are its fastest settings: see docs/speed.md."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Trainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = time.perf_counter()
            batch = super()._generate_and_score_completions(inputs)
            turns.sampling = time.perf_counter() - start
            turns.generated = int(batch["completion_mask"].sum())
            turns.computed = batch["prompt_ids"].numel() + batch["completion_ids"].numel()
            return batch

    class Turns(TrainerCallback):
        sampling, generated, computed = 0.0, 0, 0

        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            if not pipe.recv():
                raise SystemExit
            self.start = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            total = time.perf_counter() - self.start
            phases = self.sampling, total - self.sampling
            pipe.send(Step(total, *phases, self.generated, self.computed))

    config = GRPOConfig(
        output_dir=f"{workload.model}-trl",
        model_init_kwargs={"dtype": "bfloat16" if workload.precision == "bf16" else "float32"},
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=len(workload.rows) * GROUP_SIZE // rows,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.length,
        learning_rate=LR,
        bf16=workload.precision == "bf16",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        use_cpu=True,
        shuffle_dataset=False,
        save_strategy="no",
        report_to=[],
    )
    turns, dataset = Turns(), Dataset.from_list(workload.warm_up + workload.rows * 20)
    Trainer(workload.model, varied, config, dataset, callbacks=[turns]).train()


def _serve(log: Path, trainer: Callable[..., None], *arguments: Any) -> None:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ["RAY_ADDRESS"] = "local"  # so that all of Ray counts as this process's memory
    trainer(*arguments)


class _TrainerProcess:
    def __init__(self, trainer: Callable[..., None], workload: Workload) -> None:
        self._pipe, self._theirs = multiprocessing.Pipe()
        self._log = Path(f"{workload.model}-{id(self)}.log")
        arguments = self._log, trainer, self._theirs, workload
        self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        self._process.start()
        self.peak = self.learner_peak = 0

    def step(self) -> Step:
        self._pipe.send(True)
        root, listed = psutil.Process(self._process.pid), 0.0
        while not self._pipe.poll(0.1):
            if not self._process.is_alive():
                raise RuntimeError(f"A trainer failed:\n{self._log.read_text()[-4000:]}")
            if time.monotonic() > listed + 2:
                tree, listed = [root, *root.children(recursive=True)], time.monotonic()
            with suppress(psutil.NoSuchProcess):
                self._measure(tree)
        return self._pipe.recv()._replace(peak=self.peak, learner_peak=self.learner_peak)

    def _measure(self, tree: list[psutil.Process]) -> None:
        """Updates the peaks. Shared pages count once, as those of the process that maps most."""
        usage = {process: process.memory_info() for process in tree}
        own = sum(info.rss - info.shared for info in usage.values())
        self.peak = max(self.peak, own + max(info.shared for info in usage.values()))
        learners = (info.rss for process, info in usage.items() if LEARNER in process.name())
        self.learner_peak = max([self.learner_peak, *learners])

    def close(self) -> None:
        if self._process.is_alive():
            self._pipe.send(False)
            self._process.join()


def race(
    entries: Mapping[str, tuple[Callable[..., None], Workload]], rounds: int
) -> dict[str, list[Step]]:
    """Times one step of each trainer in each round, in a new process and after a warm-up.

    Side by side they wouldn't fit in memory, and an idle Ray would take time from the others.
    """
    taken: dict[str, list[Step]] = {who: [] for who in entries}
    for _, (who, entry) in product(range(rounds), entries.items()):
        with closing(_TrainerProcess(*entry)) as process:
            process.step()
            taken[who].append(process.step())
        print(who, taken[who][-1], file=sys.stderr, flush=True)
    return taken
