"""Prints docs/fit.md, by asking the plan about each model on each GPU. `make docs` runs this."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from benchmarks.shapes import SIZES, config_of
from env_runners.models.loading import ModelSpec
from learner.models import lora
from learner.models.shape import Shape
from learner.plan.layout_search import lay_out
from learner.plan.memory_budget import DoesNotFit, GpuInfo, MemoryBudget, budget
from learner.plan.memory_estimate import GIB, Workload
from learner.settings.validation import Settings

# A little less than is on the box, as the driver reports it.
CARDS = {
    "T4, 16 GB": (1, GpuInfo(int(14.5 * GIB), has_bf16=False)),
    "L4 or 4090, 24 GB": (1, GpuInfo(22 * GIB)),
    "L40S, 48 GB": (1, GpuInfo(44 * GIB)),
    "H100, 80 GB": (1, GpuInfo(79 * GIB)),
    "8 H100s": (8, GpuInfo(79 * GIB)),
}
WAYS: dict[str, dict[str, Any]] = {
    "full": {},
    "full, 8-bit Adam": {"optim": "adamw_8bit"},
    "LoRA": {"lora_rank": 16},
    "LoRA, 4-bit": {"lora_rank": 16, "load_in_4bit": True},
}
PROMPT, COMPLETION = 512, 1024

INTRODUCTION = f"""\
# Which model fits which card

<!-- Written by `make docs`, from the plan. -->

An 8B model on one 24 GB card trains with LoRA, but not in full. Each cell names the first of these
ways that the plan accepts, and those after it need less of the GPU still:

| Way | Keys |
|---|---|
| full | None |
| full, 8-bit Adam | `optim: adamw_8bit` |
| LoRA | `lora_rank: 16` |
| LoRA, 4-bit | `lora_rank: 16` and `load_in_4bit: true` |

The models have the shapes of Qwen2.5 (1.5B and 3B) and Qwen3, of which 30B-A3B is a mixture of
experts. Those marked 3.5 have Qwen3.5's. Prompts have up to {PROMPT} tokens,
as `max_prompt_length` says, and completions {COMPLETION:,}. The same cards hold the engine. A T4
has no bf16, so it computes in fp32.

In brackets is the [host memory](gpus.md#host-memory) that the fastest layout takes, in GiB.
On a smaller host the plan offloads less where it can, and otherwise refuses the run.

These are [estimates](gpus.md#memory), and none has been tried on a real card. Where the engine
is vLLM, a test runs vLLM's own start-up checks on each cell. For your own model and lengths, run
`cohort check`.
"""

LONGEST = """
## The longest sample

These are the most tokens in a sample, as a power of two, with which eight H100s train a model in
full. In brackets is how many learners [share it](gpus.md#long-samples). A model's own context may
be shorter.

| Model | One learner for each sample | With `context_parallel_size: auto` |
|---|---|---|"""
LONG_SIZES = ("1.5B", "8B", "14B", "32B")


@cache
def _model(size: str, rank: int | None) -> tuple[ModelSpec, Shape]:
    with torch.device("meta"), no_init_weights():
        skeleton = AutoModelForCausalLM.from_config(config_of(size))
        skeleton.tie_weights()
        adapter = lora.arguments(Settings(lora_rank=rank), skeleton, None)
        spec = ModelSpec(size, "auto", lora=adapter)
        if adapter:
            spec.with_adapter(skeleton)
    return spec, Shape.of(skeleton)


def workload(size: str, **keys: Any) -> Workload:
    settings = Settings(**{"max_completion_length": COMPLETION} | keys)
    longest = PROMPT + settings.max_completion_length
    spec, shape = _model(size, settings.lora_rank)
    spec = replace(spec, four_bit=settings.load_in_4bit)
    return Workload(settings, spec, shape, longest, PROMPT, longest)


def planned(work: Workload, gpus: int, gpu_info: GpuInfo) -> MemoryBudget:
    nodes = [{"CPU": 64, "GPU": min(gpus, 8)}] * math.ceil(gpus / 8)
    return budget(work, lay_out(work, gpus, nodes, gpu_info), gpu_info, gpu_info)


def first_way(size: str, gpus: int, gpu_info: GpuInfo) -> tuple[str, MemoryBudget] | None:
    for way, keys in WAYS.items():
        with suppress(DoesNotFit):
            return way, planned(workload(size, **keys), gpus, gpu_info)
    return None


def _cell(size: str, gpus: int, gpu_info: GpuInfo) -> str:
    if (found := first_way(size, gpus, gpu_info)) is None:
        return "no"
    way, fitted = found
    return f"{way} ({math.ceil(fitted.host.total / GIB)})"


def _longest(size: str, **keys: Any) -> str:
    for power in range(20, 10, -1):
        work = workload(size, max_completion_length=(1 << power) - PROMPT, **keys)
        with suppress(DoesNotFit):
            sharing = planned(work, *CARDS["8 H100s"]).learner.context
            return f"{1 << (power - 10):,}K" + f" ({sharing})" * (sharing > 1)
    return "no"


def page() -> str:
    rows = [[size, *(_cell(size, *gpu_infos) for gpu_infos in CARDS.values())] for size in SIZES]
    head, *body = (f"| {' | '.join(row)} |" for row in [["Model", *CARDS], *rows])
    long = (f"| {s} | {_longest(s, context_parallel_size=1)} | {_longest(s)} |" for s in LONG_SIZES)
    return "\n".join([INTRODUCTION, head, "|" + "---|" * len(rows[0]), *body, LONGEST, *long])


if __name__ == "__main__":
    print(page())
