"""Chooses a model's compute path at start-up, by comparing each with the model's own log-probs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import Unsupported

from env_runners.models.families import family
from env_runners.models.introspection import head_size, is_recurrent, layer_configs
from learner.core.batch_to_device import to_device
from learner.core.forward import compiling, flex_attention
from learner.core.forward.compiling import KernelError, explain_kernel_errors
from learner.core.forward.policy import FAST, PLAIN, ComputePath, Policy
from learner.core.forward.recurrence import fla_obstacle
from learner.core.forward.recurrent_layers import has_recurrence
from learner.core.forward.tree_attention import CannotShare
from learner.core.forward.weight_casting import cast_once
from learner.core.oom_errors import out_of_memory
from learner.core.samples import Sample

# By their names in a config's `layer_types`.
TREE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
RECURRENT_LAYERS = {"linear_attention", "conv"}

# Mean error, as a share of the spread of the log-probs themselves.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}

Pictured = Sequence[tuple[list[int], Any]]  # prompts with images, as ids and their `ImageInputs`


class ProbeError(KernelError):
    """The model raised an unknown error on the prefix tree."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} failed on the prefix tree: {self.args[1]}\nSet share_prefixes: false "
            "to train on padded batches, which is slower."
        )


def obstacle(model: Any, pictured: Pictured = ()) -> str | None:
    """Why the model can't share prefixes, as far as that shows without its weights."""
    config = model.config.get_text_config()
    known = TREE_LAYERS | (RECURRENT_LAYERS if family(config).mixer else set())
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        return f"it has {', '.join(sorted(others))} layers"
    if not family(config).mixer and is_recurrent(model):
        return "it has recurrent layers of its own kind"
    if not model.get_decoder()._can_set_attn_implementation():
        return "its attention can't be replaced"
    if pictured and (
        "token_type_ids" in pictured[0][1].columns
        or getattr(config, "use_bidirectional_attention", None)
    ):
        return "its image tokens attend both ways"  # In bf16 this could hide within the tolerance.
    return None


def choose_path(policy: Policy, pictured: Pictured = (), share: bool = True) -> str | None:
    """Puts `policy` on its fastest correct path. Unless that is the best, returns a line on why.

    A run with images gives some prompts that have them, as `pictured`.
    """
    samples = _branching_samples(policy.model, pictured)
    with cast_once(policy.model, policy.dtype):
        # Uncompiled first, so that a kernel's fault can't pass for the model's.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            expected = _logprobs(policy, PLAIN, samples)
            note = _choose(policy, pictured, share, samples, expected)
        if policy.compiles:
            notes = _compile(policy, samples, expected), _slow_recurrence(policy)
            note = " ".join(filter(None, notes)) or None
    policy.zero_grad()
    return note


def _choose(
    policy: Policy, pictured: Pictured, share: bool, samples: list[Sample], expected: Tensor
) -> str | None:
    """Leaves a fast path only for a known obstacle or a measured mismatch."""

    def mismatch(path: ComputePath) -> str | None:
        return _mismatch(_logprobs(policy, path, samples), expected, policy.dtype)

    name, reason = type(policy.model).__name__, None
    if share:
        try:
            reason = obstacle(policy.model, pictured) or _too_wide(policy) or mismatch(FAST)
        except CannotShare as known:
            reason = str(known)
        except Exception as error:  # Any model's code runs here, and may raise anything.
            if out_of_memory(error):
                raise
            raise ProbeError(name, f"{type(error).__name__}: {_first_line(error)}") from error
        if reason is None:
            return None
    if (of_head := mismatch(ComputePath(tree=False, tiled_head=True))) is None:
        return reason and f"{name} can't share prefixes ({reason}), so it trains on padded batches."
    policy.use(PLAIN)
    return (
        f"{name} has an output head of its own kind ({of_head}), so it trains on padded "
        "batches with whole logits, which takes more memory."
    )


def _too_wide(policy: Policy) -> str | None:
    size = max(map(head_size, layer_configs(policy.model.config)))
    if compiling.compiles_on(policy.device) and not flex_attention.fits(
        size, policy.dtype, policy.device
    ):
        return f"heads of size {size} don't fit this GPU's shared memory"
    return None


@explain_kernel_errors()
def _compile(policy: Policy, samples: list[Sample], expected: Tensor) -> str | None:
    """Compiles and checks the kernels, forward and backward, before the first update."""
    note = None
    try:
        actual = _logprobs(policy, FAST, samples)
    except Unsupported as error:  # Python that can't be traced
        note = (
            f"{type(policy.model).__name__}'s layers can't be compiled whole "
            f"({_first_line(error)}), so only their attention is, which is slower."
        )
        actual = _logprobs(policy, FAST._replace(whole_layers=False), samples)
    if actual.requires_grad:
        actual.sum().backward()
    if fault := _mismatch(actual.detach(), expected, policy.dtype):
        raise KernelError(fault)
    return note


def _slow_recurrence(policy: Policy) -> str | None:
    if has_recurrence(policy.model.config) and (lack := fla_obstacle(policy.device, policy.dtype)):
        return (
            f"Recurrent layers run without flash-linear-attention's kernels, since {lack}. "
            "That is slower."
        )
    return None


def _mismatch(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    error = (actual - expected).abs().mean()
    close = error <= TOLERANCES[dtype] * expected.std()
    return None if close else f"its log-probs came out {error:.2g} off"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _branching_samples(model: Any, pictured: Pictured) -> list[Sample]:
    """Two stems, each with branches at different depths."""
    vocabulary = model.get_input_embeddings().num_embeddings
    # Both ends of a vocabulary tend to hold special tokens.
    endings = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 3, size=(5, 16))
    for index, shared in ((1, 3), (2, 9), (4, 6)):
        endings[index, :shared] = endings[index - 1, :shared]
    samples = []
    for index, ending in enumerate(endings):
        prompt, visual = pictured[index // 3] if pictured else ([], None)
        samples.append(Sample.untrained(np.array([*prompt, *ending]), len(prompt) + 1, visual))
    return samples


def _logprobs(policy: Policy, path: ComputePath, samples: list[Sample]) -> Tensor:
    policy.use(path)
    return policy(to_device(policy.packer.pack(samples, policy.device), policy.device)).logprobs
