"""The start-up probe: which fast paths give this model's own log-probs?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from env_runners.prompts.pictures import Visual
from learner.core.device import to_device
from learner.core.policy import FAST, PLAIN, ComputePath, Policy
from learner.core.samples import Sample

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}

# Mean error, as a share of the spread of the log-probs themselves.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def choose_path(policy: Policy, pictured: Sequence[tuple[list[int], Visual]] = ()) -> str | None:
    """Puts `policy` on its fastest correct path. Unless that is the best, returns a line on why.

    A run with images gives some prompts that have them, as `pictured`.
    """
    samples = _branching_samples(policy.model, pictured)
    expected = _logprobs(policy, PLAIN, samples)

    def fault(path: ComputePath) -> str | None:
        try:
            error = (_logprobs(policy, path, samples) - expected).abs().mean()
        except torch.OutOfMemoryError:
            raise
        except Exception as exception:  # Any model's code runs here, and may raise anything.
            return str(exception).partition("\n")[0] or type(exception).__name__
        if error <= TOLERANCES[policy.dtype] * expected.std():
            return None
        return f"its log-probs came out {error:.2g} off"

    config = policy.model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS:
        tree_fault: str | None = f"it has {', '.join(sorted(others))} layers"
    elif pictured and (
        "token_type_ids" in pictured[0][1].columns
        or getattr(config, "use_bidirectional_attention", None)
    ):
        # In bf16 this could hide within the tolerance.
        tree_fault = "its image tokens attend both ways"
    elif (tree_fault := fault(FAST)) is None:
        return None
    name = type(policy.model).__name__
    if (head_fault := fault(ComputePath(tree=False, tiled_head=True))) is None:
        return f"{name} can't share prefixes ({tree_fault}), so it trains on padded batches."
    policy.use(PLAIN)
    return (
        f"{name} has an output head of its own kind ({head_fault}), so it trains on padded "
        "batches with whole logits, which takes more memory."
    )


def _branching_samples(model: Any, pictured: Sequence[tuple[list[int], Visual]]) -> list[Sample]:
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


@torch.no_grad()
def _logprobs(policy: Policy, path: ComputePath, samples: list[Sample]) -> torch.Tensor:
    policy.use(path)
    return policy(to_device(policy.packer.pack(samples, policy.device), policy.device)).logprobs
