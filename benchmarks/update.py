"""Checks the update against a padded loop, then times both. Needs only torch and transformers.

With a GPU the model has the shape of Qwen2.5-1.5B. Without one it is tiny, to show that this runs.
"""

import argparse
import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.figures import in_turns, print_table, seconds, spread
from benchmarks.padded import padded_update
from learner.core import tree
from learner.core.device import to_device
from learner.core.losses import Objective
from learner.core.policy import Policy
from learner.core.probe import choose_path
from learner.core.samples import Likelihoods, MicroBatch, Sample
from learner.core.tally import Tally
from learner.core.update import Passes, Work, make_optimizer, update

GROUP_SIZE, LR = 8, 1e-6
QWEN = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
TINY = QWEN | {"vocab_size": 2000, "hidden_size": 192, "intermediate_size": 256}
SHAPES = ((128, 512), (2048, 256), (512, 4096))  # prompt and completion
MAX_ERRORS = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def random_model(sizes: dict[str, Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(Qwen2Config(**sizes), dtype=torch.float32).eval()


def groups_for(prompts: Sequence[Sequence[int]], length: int, vocabulary: int) -> list[Sample]:
    """Random completions, none with an advantage of zero."""
    rng, weight = np.random.default_rng(0), 1 / (len(prompts) * GROUP_SIZE * length)
    return [
        replace(
            Sample.untrained(
                np.array([*prompt, *rng.integers(vocabulary, size=length)]), len(prompt)
            ),
            group=group,
            advantages=np.full(length, rng.normal()),
            weights=np.full(length, weight),
        )
        for group, prompt in enumerate(prompts)
        for _ in range(GROUP_SIZE)
    ]


def random_groups(groups: int, prompt: int, length: int, vocabulary: int) -> list[Sample]:
    prompts = np.random.default_rng(1).integers(vocabulary, size=(groups, prompt))
    return groups_for(prompts.tolist(), length, vocabulary)


def plain_passes(policy: Policy, objective: Callable[..., torch.Tensor], tally: Tally) -> Passes:
    """What the Learner does, without RLlib."""

    def train(batch: MicroBatch) -> tuple[Likelihoods, torch.Tensor]:
        likelihoods = policy(batch)
        return likelihoods, objective(likelihoods, batch, tally)

    return Passes(partial(to_device, device=policy.device), train)


def tree_update(
    model: Any, dtype: torch.dtype, max_tokens: int, optimizer: torch.optim.Optimizer | None = None
) -> Callable[[Sequence[Sample]], object]:
    policy = Policy(model, dtype=dtype)
    if note := choose_path(policy):
        raise RuntimeError(note)
    optimizer = optimizer or make_optimizer(policy)

    def step(samples: Sequence[Sample]) -> None:
        tally = Tally()
        passes = plain_passes(policy, Objective(sampler_cap=None), tally)
        update(policy, optimizer, Work([samples], [LR]), passes, tally, max_tokens)

    return step


def gradient_error(model: Any, samples: Sequence[Sample], dtype: torch.dtype) -> float:
    """Relative to the padded loop's gradient in fp32."""
    twins = copy.deepcopy(model), copy.deepcopy(model)
    # After one step, SGD's momentum is the gradient.
    ours, theirs = (torch.optim.SGD(twin.parameters(), lr=0.0, momentum=0.9) for twin in twins)
    tree_update(twins[0], dtype, 1024, ours)(samples)
    padded_update(twins[1], theirs, samples, 1024, torch.float32)
    actual, expected = (
        torch.cat([o.state[p]["momentum_buffer"].flatten() for p in twin.parameters()])
        for o, twin in zip((ours, theirs), twins, strict=True)
    )
    return float((actual - expected).norm() / expected.norm())


def useful_flops(model: Any, samples: Sequence[Sample]) -> float:
    """Forward and backward, for each token of the whole batch's tree once."""
    config, depths = model.config, tree.lay_out([s.keys for s in samples]).positions + 1
    layers = sum(p.numel() for p in model.base_model.layers.parameters() if p.ndim > 1)
    head = model.lm_head.weight.numel() * sum(len(sample.trained) for sample in samples)
    attention = 2 * config.num_hidden_layers * config.hidden_size * int(depths.sum())
    return 6.0 * (layers * len(depths) + head + attention)


def _timed(device: torch.device, function: Callable[[], object]) -> float:
    return seconds(lambda: (function(), torch.get_device_module(device).synchronize()))


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s: the best of ten large products."""
    size = 8192 if device.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(_timed(device, lambda: a @ b) for _ in range(10))


def compare(
    model: Any, samples: Sequence[Sample], dtype: torch.dtype, budgets: tuple[int, int], rounds: int
) -> dict[str, str]:
    """Both train the same weights, or a large model wouldn't fit twice. `budgets`: ours, theirs."""
    device, own = model.device, model.config._attn_implementation
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    ours = partial(tree_update(model, dtype, budgets[0], optimizer), samples)
    theirs = partial(padded_update, model, optimizer, samples, budgets[1], dtype)

    def turn(attention: str, function: Callable[[], object]) -> float:
        model.set_attn_implementation(attention)
        return _timed(device, function)

    contestants = {
        "padded": partial(turn, own, theirs),
        "tree": partial(turn, model.config._attn_implementation, ours),
        "rate": partial(matmul_rate, device, dtype),
    }
    taken = in_turns(contestants, rounds)
    model.set_attn_implementation(own)
    rate, peak = useful_flops(model, samples) / median(taken["tree"]), median(taken["rate"])
    return {
        "Tree tokens": f"{tree.tree_size([sample.keys for sample in samples]):,}",
        "Padded, s": spread(taken["padded"]),
        "Cohort, s": spread(taken["tree"]),
        "Speed-up": f"{median(taken['padded']) / median(taken['tree']):.2f}",
        "Useful TFLOP/s": f"{rate / 1e12:.3g}",
        "Of the matrix-multiply rate": f"{rate / peak:.0%} of {peak / 1e12:.3g}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, gpu = parser.parse_args().rounds, torch.cuda.is_available()
    device = torch.device("cuda:0" if gpu else "cpu")
    sizes, shrink = (QWEN, 1) if gpu else (TINY | {"num_hidden_layers": 2}, 32)
    print(torch.cuda.get_device_name() if gpu else "CPU, with a tiny model and short sequences")

    shallow = random_model(sizes | {"num_hidden_layers": 2}, device)
    for dtype, limit in MAX_ERRORS.items():
        error = gradient_error(shallow, random_groups(2, 200, 70, sizes["vocab_size"]), dtype)
        torch.compiler.reset()
        print(f"Relative error of the gradient in {dtype}: {error:.2g}")
        if not error < limit:
            raise SystemExit(f"That is over {limit}.")

    model = random_model(sizes, device)
    # On a CPU without AVX-512, timing in bf16 would take a quarter of an hour.
    precision = torch.bfloat16 if gpu else torch.float32

    def row(prompt: int, length: int) -> dict[str, str]:
        samples = random_groups(4, prompt // shrink, length // shrink, sizes["vocab_size"])
        shape = {"Prompt/completion": f"{prompt // shrink}/{length // shrink}"}
        return shape | compare(model, samples, precision, (9216, 9216), rounds)

    print_table(row(*shape) for shape in SHAPES)


if __name__ == "__main__":
    main()
