"""Measures the speed of the update and of the whole loop. On a CPU the models are tiny."""

import gc
import tempfile
from collections.abc import Iterator

import ray
import torch

from benchmarks import update
from benchmarks.checks.records import Row
from benchmarks.timing import spread
from benchmarks.workloads import save_with_tokenizer, varied
from learner import GRPOConfig

PHASES = {
    "Sampling": "timing/sampling",
    "Update": "timing/update",
    "Weight sync": "timing/weight_sync",
}


def update_alone(device: str, case: int) -> Iterator[Row]:
    rounds = 1 if device == "cpu" else update.ROUNDS
    return update.case_rows(update.CASES[case], torch.device(device), rounds)


def hybrid(device: str) -> Iterator[Row]:
    share = update.CPU_HYBRID_SHARE if device == "cpu" else 1
    return update.hybrid_rows(torch.device(device), update.ROUNDS, share)


def loop(device: str) -> Iterator[Row]:
    gpu = device != "cpu"
    model = update.random_model("1.5B", torch.device(device), **{} if gpu else update.TINY)
    save_with_tokenizer(model.bfloat16(), folder := tempfile.mkdtemp())
    del model
    gc.collect()
    torch.cuda.empty_cache()

    config = GRPOConfig().training(
        model_id=folder,
        dataset=[{"prompt": str(n)} for n in range(2, 10)],
        rewards=[varied],
        max_prompt_length=64,
        max_completion_length=16,
        iterations=100,
        total_gpus=int(gpu),
    )
    if not gpu:  # vLLM would take most of the time in starting.
        config = config.training(engine="transformers")
    algorithm = config.build_algo()
    _, *results = (algorithm.train() for _ in range(4))
    times = {f"{name}, s": spread([r[key] for r in results]) for name, key in PHASES.items()}
    gap = max(result["sampling/sampling_logp_difference/mean"] for result in results)
    name = {"Model": "1.5B" if gpu else "tiny", "Engine": algorithm.env_runner_group.info.name}
    yield {**name, **times, "Gap to the sampler": f"{gap:.2g}"}
    algorithm.stop()
    ray.shutdown()
