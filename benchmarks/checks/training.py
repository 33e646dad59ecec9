"""Whole runs of a tiny model, through Ray: weight sync, an engine's sleep, and two learners."""

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks import update
from benchmarks.checks.catalogue import layout
from benchmarks.checks.differences import worst_error
from benchmarks.checks.records import Difference
from benchmarks.padded import padded_update
from benchmarks.workloads import save_with_tokenizer, varied
from env_runners.engines.base import Engine
from env_runners.engines.requests import Completion
from env_runners.records import Sampling
from learner import GRPOConfig
from learner.core.update import RankBatch
from learner.worker.learner import GRPOLearner

# Tied embeddings, heads that two GPUs can divide, and weights large enough for each to count.
MODEL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
MODEL |= {"initializer_range": 0.05}
ITERATIONS = 2  # The second is the first to run on all that the first left behind.
LR, LORA_LR = 5e-3, 2e-2  # so large that an update moves log-probs far more than rounding does
# Longer than a block of vLLM's cache, and the same after each update, so that a stale one shows.
PROMPTS = np.random.default_rng(0).integers(1, 256, size=(8, 70)).tolist()
REPLY = Sampling(16, 1.0)
ENGINE_SHARE = 0.5  # of the GPU. A tiny model's cache would take long to fill more.

# An engine's distance from the new weights' log-probs, as a share of the old weights' distance.
# On a CPU, bf16's rounding gives about 0.015, one stale matrix 0.07, and no new weights 1.
SYNC_TOLERANCE = 0.05
# Of the engine's share of the GPU. Sleep keeps its CUDA context and graphs: a GiB or two.
KEPT_ASLEEP = 0.5


def config_for(device: str, model_id: str, keys: dict[str, Any]) -> GRPOConfig:
    """A check's config. On a CPU, all that needn't be an actor runs in this process."""
    if device == "cpu":
        actors = {"num_learners": keys["num_learners"]} if keys["num_learners"] > 1 else {}
        keys = {key: keys[key] for key in keys.keys() - layout().keys()} | actors
    elif keys["engine"] == "vllm":  # With few sequences, it captures few CUDA graphs.
        keys = keys | {"engine_args": {"gpu_memory_utilization": ENGINE_SHARE, "max_num_seqs": 32}}
    return GRPOConfig().training(
        model_id=model_id,
        dataset=[{"prompt": f"{n} + {n} ="} for n in range(8)],
        rewards=[varied],
        reward_workers=1,
        precision="bf16" if device == "cpu" else "auto",
        save_precision="fp32",
        prompts_per_iteration=4,
        max_prompt_length=128,
        max_completion_length=REPLY.max_tokens,
        lr=LORA_LR if "lora_rank" in keys else LR,
        iterations=100,
        max_failures=0,  # A recovery would hide a crash.
        **keys,
    )


def tiny_model() -> Any:
    return update.random_model("0.6B", torch.device("cpu"), **MODEL).bfloat16()


@contextmanager
def _started(device: str, keys: dict[str, Any]) -> Iterator[Any]:
    save_with_tokenizer(tiny_model(), folder := tempfile.mkdtemp())
    algorithm = config_for(device, folder, keys).build_algo()
    # Not after an error, when a stuck actor could keep that from ever being reported.
    yield algorithm
    algorithm.stop()
    ray.shutdown()


def _saved_model(algorithm: Any) -> Any:
    """The learners' policy as a plain transformers model, in fp32 on the host."""
    algorithm.save_model(folder := Path(tempfile.mkdtemp()) / "model")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _sample(runner: Any) -> list[tuple[list[int], Completion]]:
    async def replies() -> list[Completion]:
        requests = (runner.engine.generate(ids, REPLY, seed) for seed, ids in enumerate(PROMPTS))
        return await asyncio.gather(*requests)

    completions = asyncio.run_coroutine_threadsafe(replies(), runner._loop).result()
    return list(zip(PROMPTS, completions, strict=True))


@torch.no_grad()
def _logprobs(model: Any, samples: Sequence[tuple[list[int], Completion]]) -> Tensor:
    parts = []
    for prompt, reply in samples:
        logits = model(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
        parts.append(logits.log_softmax(-1)[range(len(reply.ids)), reply.ids])
    return torch.cat(parts)


def sync_difference(algorithm: Any) -> Difference:
    """Trains, and after each update compares every engine with the model that would be saved."""
    runners, shares = algorithm.env_runner_group, []
    new = _saved_model(algorithm)
    runners.foreach_env_runner(_sample)  # fills the cache
    for _ in range(ITERATIONS):
        algorithm.train()
        old, new = new, _saved_model(algorithm)
        for samples in runners.foreach_env_runner(_sample):
            sampled = torch.tensor([value for _, reply in samples for value in reply.logprobs])
            expected = _logprobs(new, samples)
            gap, moved = ((x - expected).abs().mean() for x in (sampled, _logprobs(old, samples)))
            print(f"The engine is {gap:.3g} off in log-probs, which the update moved {moved:.3g}.")
            shares.append(gap / moved)
    return Difference("engine's log-probs", float(torch.stack(shares).max()), SYNC_TOLERANCE)


def weight_sync(device: str, keys: dict[str, Any]) -> Iterator[Difference]:
    with _started(device, keys) as algorithm:
        yield sync_difference(algorithm)


def _freed_by_sleep(runner: Any) -> float:
    """The share of the GPU's memory that the engine frees by sleeping."""
    before, total = torch.cuda.mem_get_info()
    runner.on_engine(Engine.sleep)
    return (torch.cuda.mem_get_info()[0] - before) / total


def sleep(device: str, keys: dict[str, Any]) -> Iterator[Difference]:
    """Checks the weights and memory of an engine that sleeps through updates (on a GPU only)."""
    with _started(device, keys) as algorithm:
        yield sync_difference(algorithm)
        if device != "cpu":
            (freed,) = algorithm.env_runner_group.foreach_env_runner(_freed_by_sleep)
            yield Difference("memory kept asleep", 1 - freed / ENGINE_SHARE, KEPT_ASLEEP)


def two_learners(device: str, keys: dict[str, Any]) -> Iterator[Difference]:
    """Compares the gradient of two learners on two groups with the padded loop's."""
    samples = update.random_groups(2, 40, 20, MODEL["vocab_size"])
    # Small enough not to be clipped, which would hide a wrong scale.
    samples = [replace(sample, weights=sample.weights / 100) for sample in samples]
    twin = tiny_model().float()
    recorder = torch.optim.SGD(twin.parameters(), lr=0.0, momentum=0.9)
    padded_update(twin, recorder, samples, 1024, torch.float32)
    expected = {n: recorder.state[p]["momentum_buffer"] for n, p in twin.named_parameters()}

    # With no momentum, Adam's mean is the gradient. These samples come from no engine.
    with _started(device, keys | {"adam_beta1": 0.0, "sampler_correction": False}) as algorithm:
        learners = algorithm.learner_group
        parts = learners.data_ranks
        shares = ([s for s in samples if s.group % parts == rank % parts] for rank in range(2))
        each = [(RankBatch([share], [0.0]),) for share in shares]
        learners._begin(GRPOLearner.update, each, {})()
        state = {n: x for chunk in learners.fetch(learners.state()) for n, x in chunk.items()}
        error = worst_error((state[f"exp_avg/{name}"] for name in expected), expected.values())
        yield Difference("gradient", error, update.MAX_ERRORS[learners.info.dtype])
        yield sync_difference(algorithm)
