"""The settings that an engine starts with."""

from dataclasses import dataclass, field
from typing import Any

import torch

from env_runners.models.loading import ModelSpec
from env_runners.prompts.chat import Chat


@dataclass(frozen=True)
class EngineSpec:
    model: ModelSpec
    chat: Chat
    context: int  # the longest prompt plus completion
    name: str = "auto"
    gpus: int = 0
    shares_gpu: bool = False  # with a learner, so it must be able to sleep
    memory_share: float = 0.9  # of each GPU
    cache_tokens: int | None = None  # that fit in this share
    max_sequences: int | None = None  # that vLLM may run at once
    args: dict[str, Any] = field(default_factory=dict)  # for vLLM
    images: bool = False  # whether any prompt may have one
    in_driver: bool = False  # rather than in an actor
    probe_temperature: float | None = None  # if it is to sample a probe from all new weights

    @property
    def device(self) -> torch.device:
        return torch.device("cuda:0" if self.gpus else "cpu")
