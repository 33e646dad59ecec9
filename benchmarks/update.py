"""Checks the update against a padded loop, then times it beside the ways of other trainers.

Needs only torch and transformers. Without a GPU, all models but the hybrid are tiny.
"""

import argparse
import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.padded import padded_update
from benchmarks.shapes import config_of
from benchmarks.timing import GIB, in_turns, print_table, seconds, spread
from env_runners.models.cpu_matmul import matmul
from learner.core.batch_to_device import to_device
from learner.core.forward import prefix_tree, tree_attention
from learner.core.forward.policy import FAST, Policy
from learner.core.forward.startup_probe import choose_path
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.micro_batch_runner import ForwardPasses, MicroBatchRunner
from learner.core.objective.losses import Objective
from learner.core.oom_backoff import OomBackoff
from learner.core.optim.adam import Adam
from learner.core.samples import Likelihoods, MicroBatch, Sample
from learner.core.update import RankBatch, Update

GROUP_SIZE, LR = 8, 1e-6
TINY = {"vocab_size": 2000, "hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
ROUNDS, CPU_HYBRID_SHARE = 2, 6
# Of a whole gradient, which has passed through dozens of roundings in each layer.
MAX_ERRORS = {torch.float32: 1e-3, torch.bfloat16: 0.1}
WAYS = ("Padded", "Padded, whole logits", "Packed, nothing shared", "Cohort")
# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the GPU's name.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class Case(NamedTuple):
    size: str
    prompt: int
    completion: int
    samples: int = 4 * GROUP_SIZE
    max_tokens: int = 9216
    recomputes: bool = False


CASES = (
    Case("1.5B", 128, 512),
    Case("1.5B", 2048, 256),
    Case("1.5B", 512, 4096, samples=2 * GROUP_SIZE),
    # One sequence to a micro-batch, and so nothing to share.
    Case("0.6B", 1, 16_384, samples=2, max_tokens=16_384, recomputes=True),
)
HYBRID = Case("3.5-0.8B", 800, 64)


def random_model(size: str, device: torch.device, **changes: Any) -> Any:
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(
            config_of(size, **changes), dtype=torch.float32
        ).eval()


def shallow_model(device: torch.device) -> Any:
    """Makes two layers: of a real model's width on a GPU, and tiny on a CPU."""
    changes = {"num_hidden_layers": 2} if device.type == "cuda" else TINY
    return random_model("1.5B", device, **changes)


def groups_for(prompts: Sequence[Sequence[int]], length: int, vocabulary: int) -> list[Sample]:
    """Makes a group of random completions for each prompt, none with an advantage of zero."""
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


def plain_passes(
    policy: Policy, objective: Callable[..., torch.Tensor], accumulator: MetricAccumulator
) -> ForwardPasses:
    """Makes the Learner's passes, without RLlib."""

    def train(batch: MicroBatch) -> tuple[Likelihoods, torch.Tensor]:
        likelihoods = policy(batch)
        return likelihoods, objective(likelihoods, batch, accumulator)

    return ForwardPasses(partial(to_device, device=policy.device), train)


def tree_update(
    model: Any,
    dtype: torch.dtype,
    max_tokens: int,
    optimizer: torch.optim.Optimizer | None = None,
    recomputes: bool = False,
) -> Callable[[Sequence[Sample]], object]:
    policy = Policy(model, dtype=dtype)
    policy.recomputes = recomputes
    note = choose_path(policy)
    if policy.path != FAST:
        raise RuntimeError(note)
    if note:
        print(note)
    optimizer = optimizer or Adam(policy)

    def step(samples: Sequence[Sample]) -> None:
        accumulator = MetricAccumulator()
        passes = plain_passes(policy, Objective(sampler_cap=None), accumulator)
        runner = MicroBatchRunner(policy, passes, accumulator, OomBackoff(max_tokens))
        Update(runner, optimizer).run(RankBatch([samples], [LR]))

    return step


def gradient_error(model: Any, samples: Sequence[Sample], dtype: torch.dtype) -> float:
    """Measures the gradient's error, relative to the padded loop's in fp32."""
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
    """Counts forward and backward FLOPs, once for each token of the whole batch's tree."""
    config, depths = model.config, prefix_tree.lay_out([s.keys for s in samples]).positions + 1
    layers = sum(p.numel() for p in model.base_model.layers.parameters() if p.ndim > 1)
    head = model.lm_head.weight.numel() * sum(len(sample.trained) for sample in samples)
    queries = config.num_attention_heads * config.head_dim
    attending = sum(hasattr(layer, "self_attn") for layer in model.base_model.layers)
    scores = 2 * attending * queries * int(depths.sum())
    return 6.0 * (layers * len(depths) + head + scores)


def _timed(device: torch.device, function: Callable[[], object]) -> float:
    return seconds(lambda: (function(), torch.get_device_module(device).synchronize()))


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s: the best of ten large products, by the fastest library."""
    size = 8192 if device.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(_timed(device, lambda: matmul(a, b.T)) for _ in range(10))


def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    listed = next((1e12 * rate for part, rate in PEAKS.items() if part in name), None)
    return listed or matmul_rate(device, dtype)


def unshared(samples: Sequence[Sample]) -> list[Sample]:
    """Makes the first tokens differ, so that a tree is just sequences laid end to end."""
    return [replace(s, ids=np.array([n, *s.ids[1:]]), group=n) for n, s in enumerate(samples)]


def compare(
    model: Any,
    samples: Sequence[Sample],
    dtype: torch.dtype,
    budgets: tuple[int, int],  # of tokens: for trees, and for padded batches
    rounds: int,
    ways: Sequence[str] = WAYS,
    recomputes: bool = False,
) -> Iterator[dict[str, str]]:
    """Times each way, as a table's rows. All train the same weights, to fit in memory."""
    device, own = model.device, model.config._attn_implementation
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    ours = tree_update(model, dtype, budgets[0], optimizer, recomputes)
    padded = partial(padded_update, model, optimizer, samples, dtype=dtype)
    steps = (
        (own, partial(padded, budgets[1])),
        (own, partial(padded, budgets[1] // 2, whole_logits=True)),
        (tree_attention.NAME, partial(ours, unshared(samples))),
        (tree_attention.NAME, partial(ours, samples)),
    )
    memory: dict[str, str] = {}

    def turn(way: str) -> float:
        implementation, step = steps[WAYS.index(way)]
        model.set_attn_implementation(implementation)
        if device.type == "cpu":
            return seconds(step)
        torch.cuda.reset_peak_memory_stats()
        taken = _timed(device, step)
        memory[way] = f"{torch.cuda.max_memory_allocated() / GIB:.1f}"
        return taken

    contestants = {way: partial(turn, way) for way in ways}
    taken = in_turns(contestants | {"peak": partial(peak_rate, device, dtype)}, rounds)
    flops, peak = useful_flops(model, samples), median(taken["peak"])
    for way in ways:
        time = median(taken[way])
        yield {
            "Way": way,
            "Seconds": spread(taken[way]),
            "Speed-up": f"{median(taken['Padded']) / time:.2f}",
            "Tokens a second": f"{sum(len(sample.inputs) for sample in samples) / time:,.0f}",
            "Useful share of the peak": f"{flops / time / peak:.0%} of {peak / 1e12:.3g} TFLOP/s",
            "GiB": memory.get(way, ""),
        }


def case_rows(case: Case, device: torch.device, rounds: int) -> Iterator[dict[str, str]]:
    # On a CPU without AVX-512, timing in bf16 would take a quarter of an hour.
    gpu = device.type == "cuda"
    changes, shrink, dtype = ({}, 1, torch.bfloat16) if gpu else (TINY, 64, torch.float32)
    gc.collect()  # the model before this one
    model = random_model(case.size, device, **changes)
    prompt, length = -(-case.prompt // shrink), case.completion // shrink
    samples = random_groups(4, prompt, length, model.config.vocab_size)[: case.samples]
    name = {"Model": case.size if gpu else "tiny", "Prompt/completion": f"{prompt}/{length}"}
    budgets = case.max_tokens, case.max_tokens
    for row in compare(model, samples, dtype, budgets, rounds, recomputes=case.recomputes):
        yield name | row


def hybrid_rows(device: torch.device, rounds: int, share: int) -> Iterator[dict[str, str]]:
    """Times a hybrid model, cut to one in `share` of its layers and of its vocabulary."""
    whole, gpu = config_of(HYBRID.size), device.type == "cuda"
    sizes = {key: getattr(whole, key) // share for key in ("num_hidden_layers", "vocab_size")}
    model = random_model(HYBRID.size, device, **sizes)
    groups = (HYBRID.samples if gpu else GROUP_SIZE) // GROUP_SIZE
    samples = random_groups(groups, HYBRID.prompt, HYBRID.completion, sizes["vocab_size"])
    name = {"Model": f"Qwen{HYBRID.size}, {sizes['num_hidden_layers']} layers"}
    name["Prompt/completion"] = f"{HYBRID.prompt}/{HYBRID.completion}"
    # On a CPU the padded loop is fastest with one sequence at a time.
    budgets = HYBRID.max_tokens, HYBRID.max_tokens if gpu else 1
    dtype = torch.bfloat16 if gpu else torch.float32
    for row in compare(model, samples, dtype, budgets, rounds, ways=(WAYS[0], WAYS[-1])):
        yield name | row


def main() -> None:
    parser, gpu = argparse.ArgumentParser(description=__doc__), torch.cuda.is_available()
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    share = 1 if gpu else CPU_HYBRID_SHARE
    parser.add_argument("--hybrid-share", type=int, choices=(1, 2, 3, 6), default=share)
    rounds = (arguments := parser.parse_args()).rounds
    device = torch.device("cuda:0" if gpu else "cpu")
    print(torch.cuda.get_device_name() if gpu else "CPU, with a tiny model and short sequences")

    shallow = shallow_model(device)
    for dtype, limit in MAX_ERRORS.items():
        error = gradient_error(shallow, random_groups(2, 200, 70, shallow.config.vocab_size), dtype)
        print(f"Relative error of the gradient in {dtype}: {error:.2g}")
        if not error < limit:
            raise SystemExit(f"That is over {limit}.")
    del shallow
    print_table(row for case in CASES for row in case_rows(case, device, rounds))
    print_table(hybrid_rows(device, rounds, arguments.hybrid_share))


if __name__ == "__main__":
    main()
