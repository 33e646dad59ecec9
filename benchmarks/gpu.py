"""All the figures of a GPU: the update's, and then the whole loop's, with its weight sync.

Downloads nothing, and does without vLLM if that is missing. On a CPU the models are tiny.
"""

import gc
import tempfile
from collections.abc import Iterator

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from benchmarks import update
from benchmarks.figures import print_table, spread
from benchmarks.workloads import varied
from learner import GRPOConfig

PHASES = {
    "Sampling": "timing/sampling",
    "Update": "timing/update",
    "Weight sync": "timing/weight_sync",
}


def loop(folder: str, gpu: bool) -> Iterator[dict[str, str]]:
    model = update.random_model(
        "1.5B", torch.device("cuda" if gpu else "cpu"), **{} if gpu else update.TINY
    )
    model.bfloat16().save_pretrained(folder)
    words = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    Qwen2Tokenizer({word: n for n, word in enumerate(words)}, merges=[]).save_pretrained(folder)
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
    algorithm = config.build_algo()
    try:
        _, *results = (algorithm.train() for _ in range(4))
    finally:
        algorithm.stop()
    times = {f"{name}, s": spread([r[key] for r in results]) for name, key in PHASES.items()}
    gap = max(result["sampling/sampling_logp_difference/mean"] for result in results)
    yield {"Model": "1.5B" if gpu else "tiny", **times, "Gap to the sampler": f"{gap:.2g}"}


if __name__ == "__main__":
    update.main(hybrid=torch.cuda.is_available())
    with tempfile.TemporaryDirectory() as scratch:
        print_table(loop(scratch, torch.cuda.is_available()))
