"""What a learner will take on its GPU, worked out before anything loads.

tests/cuda holds these sums against the peak of a real update, on fake tensors.
"""

from dataclasses import dataclass
from typing import NamedTuple

from env_runners.models.loading import ModelSpec
from env_runners.models.nf4 import BYTES_PER_WEIGHT
from learner.core.forward.flex_attention import padded_length
from learner.core.forward.lm_head import TILE_ELEMENTS
from learner.core.objective import token_filter
from learner.core.optim import adam
from learner.models.shape import Part, Shape
from learner.settings.validation import Settings

GIB = 1 << 30


class Workload(NamedTuple):
    """All about a run that its memory and its speed depend on."""

    settings: Settings
    model: ModelSpec
    shape: Shape
    context: int  # the most tokens that an engine must take
    prompt: int  # the longest that was measured
    longest: int  # sample to expect, with its prompt
    vllm: bool = True  # whether the engine is expected to be that
    teacher: Shape | None = None


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def base_bytes(work: Workload, width: int) -> float:
    """The model without its adapter, at `width` bytes for each number that isn't quantised."""
    shape = work.shape
    packed = shape.quantisable if work.model.four_bit else 0
    adapter = shape.whole.trained if work.model.lora else 0
    return BYTES_PER_WEIGHT * packed + width * (shape.whole.total - adapter - packed)


@dataclass(frozen=True)
class LearnerMemory:
    """One learner's bytes."""

    work: Workload
    width: int  # of a number that it computes in
    on_gpu: bool
    shards: int = 1
    recomputes: bool = False
    offloads: bool = False  # Adam's state, to the host between updates
    offloads_frozen: bool = False  # the frozen weights, likewise

    @property
    def weights(self) -> float:
        return 4 * self.work.shape.whole.trained / self.shards

    @property
    def frozen(self) -> float:
        """LoRA's base or the reference, and the teacher."""
        work = self.work
        own = base_bytes(work, self.width) if work.model.lora or work.settings.beta else 0
        return (own + (self.width * work.teacher.whole.total if work.teacher else 0)) / self.shards

    @property
    def optimizer(self) -> float:
        eight_bit = self.work.settings.optim == "adamw_8bit"
        return self.weights * (1 / 2 + 2 / adam.BLOCK if eight_bit else 2)

    @property
    def state(self) -> float:
        """What an update holds whatever its micro-batches. Gradients are as large as weights."""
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
        """The highest of three moments of a backward pass, over a micro-batch of `tokens`."""
        shape, width = self.work.shape, self.width
        tokens = padded_length(tokens) if self.on_gpu else tokens
        stream = tokens * width * shape.hidden  # what goes from one layer to the next
        layer = tokens * width * self._kept_in_a_layer()
        kept = shape.depth * (stream if self.recomputes else layer)

        # The head's gradient waits for the embedding's, to which it may be tied.
        waiting = width * shape.head.trained
        # FSDP's root unit is whole through all of the pass, and held twice while it is gathered.
        root = width * shape.root.total if self.shards > 1 else 0

        tiles = self._logits()
        at_the_head = kept + 6 * stream + root + waiting + tiles
        in_the_last_layer = kept + waiting + layer * self.recomputes + 2 * stream
        in_the_last_layer += tokens * width * 5 * shape.inner + width * shape.layer.trained
        if self.work.model.four_bit:  # Each matrix is unpacked in its turn.
            in_the_last_layer += width * shape.hidden * shape.inner
        at_the_embedding: float = 3 * waiting
        if self.shards > 1:
            in_the_last_layer += 3 * width * shape.layer.total + self._to_scatter(shape.layer)
            at_the_embedding = width * shape.root.trained + self._to_scatter(shape.root)
        moments = root + at_the_head, root + in_the_last_layer, at_the_embedding
        return self.state + max(*moments, self._teaching(tokens, tiles))

    def _logits(self) -> int:
        """A tile of the vocabulary or, under a filter, a few whole rows and their sorting."""
        device = "cuda" if self.on_gpu else "cpu"
        if token_filter.TokenFilter.of(self.work.settings) is None:
            return 12 * TILE_ELEMENTS[device]
        rows = token_filter.BYTES_PER_ELEMENT * token_filter.CHUNK_ELEMENTS[device]
        return max(rows, 20 * TILE_ELEMENTS[device])

    def _teaching(self, tokens: int, tiles: int) -> float:
        """The teacher's forward pass keeps nothing, and comes before there are gradients."""
        if (shape := self.work.teacher) is None:
            return 0
        gathered = 2 * shape.root.total + 3 * shape.layer.total if self.shards > 1 else 0
        layer = tokens * (3 * shape.inner + 6 * shape.hidden + 3 * shape.queries + shape.mixed)
        return self.width * (gathered + layer) + tiles - self.weights

    def _to_scatter(self, part: Part) -> float:
        """FSDP copies a unit's whole gradient to fp32, and gets its own share back."""
        return 4 * part.trained * (1 + 1 / self.shards)

    def _kept_in_a_layer(self) -> float:
        """Numbers for each token, for the backward pass."""
        shape = self.work.shape
        attention = 3 * shape.queries + 1.5 * shape.cache / shape.depth + shape.mixed
        if self.on_gpu and shape.compiles and self.work.settings.share_prefixes:
            rank = self.work.model.lora["r"] if self.work.model.lora else 0
            return 3 * shape.inner + 5 * shape.hidden + attention + 7 * rank
        uncompiled = 4 * shape.inner + 10 * shape.hidden + attention
        return uncompiled if self.on_gpu else uncompiled / 2  # See `core.recomputing`.
