"""How many bytes each sync moves in a real bf16 run, while a runner is killed in the middle of one.

Its replacement gets all the weights, and the other runner only changes. They must end up alike.
"""

import argparse
import asyncio
import hashlib
import os
import pickle
import signal
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.timing import print_table
from env_runners.engines.base import Engine
from env_runners.records import Sampling
from env_runners.runner import GRPOEnvRunner
from learner import GRPOConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _digest(worker: Any) -> str:
    """Hashes the parameters as the engine holds them."""
    digest = hashlib.sha256()
    for parameter in worker.get_model().parameters():
        digest.update(parameter.detach().to_dense().flatten().view(torch.uint8).cpu().numpy())
    return digest.hexdigest()


class Watched(GRPOEnvRunner):
    """Counts the bytes of its latest sync, and can die once it has taken the first of them."""

    dies, moved = False, 0

    def on_engine(self, method: Any, *args: Any) -> Any:
        answer = super().on_engine(method, *args)
        if method is Engine.take_weights:
            self.moved = len(pickle.dumps(args[0])) + (0 if args[1] else self.moved)
            if self.dies:
                os.kill(os.getpid(), signal.SIGKILL)
        return answer

    def bytes_moved(self) -> int:
        return self.moved

    def digest(self) -> str:
        """Hashes the parameters, and some log-probs, which also show weights that vLLM packs."""
        engine: Any = self.engine
        sampling = engine.generate([*range(500, 508)], Sampling(16, temperature=0), 0)
        logprobs = asyncio.run_coroutine_threadsafe(sampling, self._loop).result().logprobs
        parameters = self._on_loop(engine.llm.collective_rpc, _digest)
        return hashlib.sha256(repr([parameters, logprobs]).encode()).hexdigest()


def by_length(completions: list[str]) -> list[float]:
    return [float(len(text)) for text in completions]


def rows(iterations: int, kill_at: int) -> Iterator[dict[str, Any]]:
    config = GRPOConfig().training(
        model_id=MODEL,
        dataset=[{"question": f"What is {n} + 17?"} for n in range(100)],
        rewards=[by_length],
        engine="vllm",
        precision="bf16",
        lr=1e-6,
        prompts_per_iteration=2,
        max_completion_length=16,
        iterations=iterations,
        num_env_runners=2,
        num_learners=1,
        share_gpus=False,
        output_dir=None,
    )
    algorithm = config.env_runners(env_runner_cls=Watched).build_algo()
    runners = algorithm.env_runner_group
    try:
        full = runners.foreach_env_runner(lambda own: own.moved)[0]
        for iteration in range(1, iterations + 1):
            if iteration == kill_at:
                runners.foreach_env_runner(lambda own: setattr(own, "dies", own.worker_index == 2))
            result = algorithm.train()
            while iteration > kill_at and runners.starting:
                algorithm._driver.workers.dispatcher.poll(1)
            seen = runners.call(Watched.digest, dict.fromkeys(runners.working, ()))
            moved = runners.call(Watched.bytes_moved, dict.fromkeys(runners.working, ()))
            yield {
                "Iteration": iteration,
                "Share of a full sync, by runner": ", ".join(
                    f"{n / full:.1%}" for n in moved.values()
                ),
                "Weights' digests": ", ".join(digest[:8] for digest in seen.values()),
                "Recoveries": result["recoveries"],
            }
    finally:
        algorithm.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=12)
    parser.add_argument("--kill-at", type=int, default=6)
    options = parser.parse_args()
    print_table(rows(options.iterations, options.kill_at))


if __name__ == "__main__":
    main()
