"""A step on demonstrations, beside TRL's `SFTTrainer`. Run by `make bench-warm-up`."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.timing import GIB, print_table, spread
from benchmarks.trainers import Step, race
from benchmarks.workloads import LR, Workload, demonstration_workloads

EPOCHS = 100  # of the one batch


def cohort(pipe: Connection, workload: Workload) -> None:
    from learner import GRPOConfig

    config = GRPOConfig().training(
        model_id=workload.model,
        demonstrations=workload.rows,
        demonstration_batch_size=len(workload.rows),
        demonstration_epochs=EPOCHS,
        demonstration_lr=LR,
        precision=workload.precision,
        iterations=0,
    )
    algorithm = config.build_algo()
    while pipe.recv():
        start = time.perf_counter()
        result = algorithm.train()
        tokens = result["demonstrations/tokens"], result["learner/computed_tokens"]
        pipe.send(Step(time.perf_counter() - start, 0.0, result["compute/learner_s"], *tokens))
    algorithm.stop()


def trl(pipe: Connection, workload: Workload, rows: int) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Trainer(SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            turns.trained += int((inputs["labels"] >= 0).sum())
            turns.computed += inputs["input_ids"].numel()
            return super().training_step(model, inputs, *args, **kwargs)

    class Turns(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            if not pipe.recv():
                raise SystemExit
            self.start, self.trained, self.computed = time.perf_counter(), 0, 0

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            total = time.perf_counter() - self.start
            pipe.send(Step(total, 0.0, total, self.trained, self.computed))

    config = SFTConfig(
        output_dir=f"{workload.model}-trl",
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=len(workload.rows) // rows,
        num_train_epochs=EPOCHS,
        learning_rate=LR,
        max_length=None,
        bf16=workload.precision == "bf16",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    turns, dataset = Turns(), Dataset.from_list(workload.rows)
    Trainer(workload.model, config, train_dataset=dataset, callbacks=[turns]).train()


def steps(loads: dict[str, Workload], sizes: list[int], rounds: int) -> Iterator[dict[str, Any]]:
    theirs = {f"TRL, {rows} rows at once": partial(trl, rows=rows) for rows in sizes}
    for name, workload in loads.items():
        trainers: dict[str, Any] = theirs | {"Cohort": cohort}
        raced = race({who: (trainer, workload) for who, trainer in trainers.items()}, rounds)
        fastest = min(median(step.total for step in raced[who]) for who in theirs)
        for who, own in raced.items():
            yield {
                "Workload": name,
                "Trainer": who,
                "Step, s": spread([step.total for step in own]),
                "Speed-up": f"{fastest / median(step.total for step in own):.1f}",
                "Tokens trained": f"{own[0].generated:,}",
                "Tokens computed": f"{own[0].computed:,}",
                "Peak, GiB": f"{max(step.peak for step in own) / GIB:.1f}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a Hub id, or its train.jsonl")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="fp32")
    parser.add_argument("--rows", type=int, nargs="+", choices=[1, 2, 4, 8], default=[2, 8])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        loads = demonstration_workloads(arguments.gsm8k, Path(scratch), arguments.precision)
        print_table(steps(loads, arguments.rows, arguments.rounds))


if __name__ == "__main__":
    main()
