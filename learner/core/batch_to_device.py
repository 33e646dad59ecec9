"""Moves a batch to the learner's device, unless it is there already."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils._pytree import tree_map

from env_runners.weight_sync.pinned_copies import sent_to

Columns = TypeVar("Columns", bound=Mapping[str, Any])


def to_device(batch: Columns, device: torch.device) -> Columns:
    """Moves a whole batch, unless its `rewards` are on `device` already.

    Only that column is looked at: observations nest freely and may hold anything.
    """
    rewards = batch["rewards"]
    if isinstance(rewards, torch.Tensor) and rewards.device == device:
        return batch

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.tensor(leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return sent_to(leaf, device)

    return cast(Columns, tree_map(move, dict(batch)))
