"""Estimates a learner's GPU memory, before anything loads.

tests/cuda checks these estimates against the peak of a real update, on fake tensors.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from env_runners.models.loading import ModelSpec
from env_runners.models.nf4 import BYTES_PER_WEIGHT
from learner.core.forward.flex_attention import padded_length
from learner.core.forward.lm_head import TILE_ELEMENTS
from learner.core.objective import top_p_filter
from learner.core.optim import adam
from learner.models.shape import Part, Shape
from learner.settings.validation import Settings

GIB = 1 << 30


class Workload(NamedTuple):
    """What a run's memory and speed depend on."""

    settings: Settings
    model: ModelSpec
    shape: Shape
    context: int  # the most tokens that an engine must take
    prompt: int  # tokens of the longest prompt that was measured
    longest: int  # tokens of the longest sample to expect, with its prompt
    vllm: bool = True  # whether the engine is expected to be vLLM
    teacher: Shape | None = None


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def base_bytes(work: Workload, width: int) -> float:
    """Returns the bytes of the model without its adapter, at `width` for an unquantised weight."""
    shape = work.shape
    packed = shape.quantisable if work.model.four_bit else 0
    adapter = shape.whole.trained if work.model.lora else 0
    return BYTES_PER_WEIGHT * packed + width * (shape.whole.total - adapter - packed)


@dataclass(frozen=True)
class LearnerMemory:
    """One learner's bytes."""

    work: Workload
    width: int  # bytes of its compute dtype
    on_gpu: bool
    shards: int = 1
    recomputes: bool = False
    offloads: bool = False  # Adam's state, to the host between updates
    offloads_frozen: bool = False  # the frozen weights, likewise
    context: int = 1  # the learners that share each micro-batch's tokens

    @property
    def longest(self) -> int:
        """Its share of the longest sample's tokens."""
        return -(-self.work.longest // self.context)

    @property
    def weights(self) -> float:
        return 4 * self.work.shape.whole.trained / self.shards

    @property
    def frozen(self) -> float:
        """The frozen weights: LoRA's base or the reference model, and the teacher."""
        work = self.work
        own = base_bytes(work, self.width) if work.model.lora or work.settings.has_reference else 0
        return (own + (self.width * work.teacher.whole.total if work.teacher else 0)) / self.shards

    @property
    def optimizer(self) -> float:
        eight_bit = self.work.settings.optim == "adamw_8bit"
        return self.weights * (1 / 2 + 2 / adam.BLOCK if eight_bit else 2)

    @property
    def state(self) -> float:
        """Weights, gradients, casts and optimizer state: all of an update but its activations."""
        casts = self.weights / 2 if self.width == 2 and self.shards == 1 else 0
        return 2 * self.weights + casts + self.optimizer + self.frozen

    @property
    def idle(self) -> float:
        """What stays on its GPU between updates."""
        return (
            self.weights
            + self.optimizer * (not self.offloads)
            + self.frozen * (not self.offloads_frozen)
        )

    def peak(self, tokens: int) -> float:
        """Estimates the peak for own `tokens`: at the head, last layer, embedding or teacher."""
        shape, width = self.work.shape, self.width
        tokens = padded_length(tokens) if self.on_gpu else tokens
        residual = tokens * width * shape.hidden  # what goes from one layer to the next
        layer = tokens * width * self._saved_per_layer()
        kept = shape.depth * (residual if self.recomputes else layer)

        # The head's gradient waits for the embedding's, to which it may be tied.
        head_gradient = width * shape.head.trained
        # FSDP's root unit is whole through all of the pass, and held twice while it is gathered.
        root = width * shape.root.total if self.shards > 1 else 0

        tiles = self._logits()
        at_the_head = kept + 6 * residual + root + head_gradient + tiles
        in_the_last_layer = kept + head_gradient + layer * self.recomputes + 2 * residual
        in_the_last_layer += tokens * width * 5 * shape.inner + width * shape.layer.trained
        if self.work.model.four_bit:  # Each matrix is unpacked in its turn.
            in_the_last_layer += width * shape.hidden * shape.inner
        at_the_embedding: float = 3 * head_gradient
        if self.shards > 1:
            in_the_last_layer += 3 * width * shape.layer.total + self._reduce_scatter(shape.layer)
            at_the_embedding = width * shape.root.trained + self._reduce_scatter(shape.root)
        peaks = root + at_the_head, root + in_the_last_layer, at_the_embedding
        return self.state + max(*peaks, self._teacher_peak(tokens, tiles))

    def _logits(self) -> int:
        """Returns the bytes of a logits tile or, under a filter, of a few sorted rows."""
        device = "cuda" if self.on_gpu else "cpu"
        if top_p_filter.TokenFilter.of(self.work.settings) is None:
            return 12 * TILE_ELEMENTS[device]
        rows = top_p_filter.BYTES_PER_ELEMENT * top_p_filter.CHUNK_ELEMENTS[device]
        return max(rows, 20 * TILE_ELEMENTS[device])

    def _teacher_peak(self, tokens: int, tiles: int) -> float:
        """Returns the teacher's peak above `state`. Its pass comes before there are gradients."""
        if (shape := self.work.teacher) is None:
            return 0
        gathered = 2 * shape.root.total + 3 * shape.layer.total if self.shards > 1 else 0
        layer = tokens * (3 * shape.inner + 6 * shape.hidden + 3 * shape.queries + shape.mixed)
        return self.width * (gathered + layer) + tiles - self.weights

    def _reduce_scatter(self, part: Part) -> float:
        """Returns FSDP's buffers for one unit: its whole gradient in fp32, and the own shard."""
        return 4 * part.trained * (1 + 1 / self.shards)

    def _saved_per_layer(self) -> float:
        """Returns how many values a layer saves for the backward pass, for each token."""
        shape = self.work.shape
        copies = self.context // math.gcd(self.context, shape.kv_heads)  # of each key head
        attention = 3 * shape.queries + (0.5 + copies) * shape.cache / shape.depth + shape.mixed
        if self.on_gpu and shape.compiles and self.work.settings.share_prefixes:
            rank = self.work.model.lora["r"] if self.work.model.lora else 0
            return 3 * shape.inner + 5 * shape.hidden + attention + 7 * rank
        uncompiled = 4 * shape.inner + 10 * shape.hidden + attention
        return uncompiled if self.on_gpu else uncompiled / 2  # See `selective_recompute`.
