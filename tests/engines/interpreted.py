"""vLLM's Triton code on a CPU, through Triton's interpreter. It needs a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.functional import linear

from env_runners.engines import vllm_config


@contextmanager
def process():
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), interpret_triton) as pool,
    ):
        yield pool


def admit_triton():
    """vLLM's CPU build turns Triton off, unless that has a backend of this name."""
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))


def interpret_triton():
    vllm_config.prepare_environment()
    admit_triton()
    from vllm import _custom_ops
    from vllm.model_executor.layers import utils
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_punica_wrapper = lambda *_: (
        "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    )
    # As on a GPU, a layer multiplies by its weight, not by a packed copy.
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", linear)
    # These three are CUDA kernels, which only sort and add.
    _custom_ops.moe_sum = lambda parts, output, *_: torch.sum(parts, 1, out=output)
    _custom_ops.moe_align_block_size = _align
    _custom_ops.moe_lora_align_block_size = _align_by_adapter


def _align(chosen, experts, block, tokens, owners, total, *_):
    """Lists the tokens of each expert in turn, in whole blocks."""
    tokens.fill_(chosen.numel()), owners.fill_(-1)
    end = 0
    for expert in range(experts):
        (own,) = torch.where(chosen.flatten() == expert)
        tokens[end : end + len(own)] = own
        blocks = -(-len(own) // block)
        owners[end // block : end // block + blocks] = expert
        end += blocks * block
    total.fill_(end)


def _align_by_adapter(chosen, adapters, experts, block, slots, width, blocks, *outputs):
    tokens, owners, totals = outputs[:3]
    for slot in range(slots):
        own = chosen.where((adapters[: len(chosen)] == slot)[:, None], -1)
        lists = tokens[slot * width :][:width], owners[slot * blocks :][:blocks]
        _align(own, experts, block, *lists, totals[slot])
