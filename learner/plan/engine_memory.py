"""Estimates an engine's memory on each of its GPUs, and how many sequences its cache holds.

tests/cuda checks these estimates against vLLM's own, on its real config and model.
"""

import math
from dataclasses import dataclass

from learner.plan.memory_estimate import GIB, Workload, base_bytes

CUDA_GRAPHS = GIB // 2
BLOCK_TOKENS = 16  # vLLM hands out its cache in pages of a multiple of this.
LOGITS_BYTES = 12  # for each sequence and vocabulary entry: three copies in fp32, while it samples

# vLLM's defaults for the sequences and tokens of one step, by the size of the GPU.
LARGE_GPU = 70 * GIB
SMALL_BATCH, LARGE_BATCH = (256, 8192), (1024, 16_384)


@dataclass(frozen=True)
class EngineFootprint:
    """An engine's bytes on one of its GPUs."""

    work: Workload
    width: int  # bytes of its compute dtype
    gpus: int  # 1 on a CPU
    gpu_memory: int | None  # None on a CPU or an unknown GPU
    share: float  # of that memory, as vLLM's gpu_memory_utilization

    @property
    def is_vllm(self) -> bool:
        """Whether the engine will be vLLM, which runs neither LoRA nor Gated DeltaNet in fp32."""
        needs_bf16 = self.work.model.lora or self.work.shape.recurrent_layers
        return self.work.vllm and not (self.width == 4 and needs_bf16)

    @property
    def weights(self) -> float:
        adapter = self.work.shape.whole.trained if self.work.model.lora else 0
        return (base_bytes(self.work, self.width) + self.width * adapter) / self.gpus

    @property
    def workspace(self) -> float:
        """CUDA graphs, and the larger of a layer's activations and the sampler's logits."""
        shape, (sequences, tokens) = self.work.shape, self._batch_limits
        layer = tokens * self.width * (3 * shape.inner / self.gpus + 4 * shape.hidden)
        logits = sequences * LOGITS_BYTES * shape.head.total / shape.hidden
        return CUDA_GRAPHS + max(layer, logits) if self.is_vllm else GIB

    @property
    def cache(self) -> float:
        """The KV cache: what its share leaves, negative if weights and workspace don't fit."""
        if self.gpu_memory is None:
            return math.inf
        left = self.share * self.gpu_memory - self.weights - self.workspace
        return self.work.settings.engine_args.get("kv_cache_memory_bytes") or left

    @property
    def cache_tokens(self) -> int | None:
        """The transformers engine's cache size. It counts recurrent layers as attention."""
        per_token = self.width * self.work.shape.cache
        return None if self.gpu_memory is None else int(self.cache / per_token)

    def sequence_bytes(self, tokens: float) -> float:
        """Returns the most cache that a sequence with so many unshared tokens takes."""
        shape = self.work.shape
        if not self.is_vllm:
            return tokens * self.width * shape.cache
        # The last page of each attention layer is part empty, and a recurrent layer holds two
        # states as it passes from one page to the next.
        pages = shape.attention_layers + 2 * shape.recurrent_layers
        return tokens * shape.attention_layers * self._token_bytes + pages * self._page_bytes

    @property
    def least_cache(self) -> float:
        """The cache for one full-length sequence, and vLLM's one unused page for each layer."""
        return self.sequence_bytes(self.work.context) + self.work.shape.depth * self._page_bytes

    @property
    def max_sequences(self) -> int:
        """vLLM's `max_num_seqs`. vLLM won't start unless the cache holds each one's state."""
        if self.gpu_memory is None or self.work.settings.engine_args.get("max_num_seqs"):
            return self._batch_limits[0]
        shape = self.work.shape
        pages = shape.attention_layers + shape.recurrent_layers  # of the shortest sequence
        return max(1, min(self._batch_limits[0], int(self.cache / (pages * self._page_bytes))))

    @property
    def concurrency(self) -> int:
        """How many of the longest samples run at once. A group's prompt is cached once."""
        work = self.work
        own = work.longest - work.prompt + work.prompt / work.settings.num_generations
        return max(1, int(min(self.max_sequences, self.cache / self.sequence_bytes(own))))

    @property
    def offloaded(self) -> float:
        """The bytes that it moves to the host to sleep. vLLM drops weights that will be resent."""
        if not self.is_vllm:
            return self.weights
        return CUDA_GRAPHS + (self.weights if self.work.model.lora else 0)

    @property
    def _batch_limits(self) -> tuple[int, int]:
        given, small = self.work.settings.engine_args, (self.gpu_memory or LARGE_GPU) < LARGE_GPU
        sequences, tokens = SMALL_BATCH if small else LARGE_BATCH
        return given.get("max_num_seqs") or sequences, given.get("max_num_batched_tokens") or tokens

    @property
    def _token_bytes(self) -> float:
        """A token's cache in one attention layer. More GPUs than KV heads replicate the heads."""
        shape = self.work.shape
        return self.width * shape.cache / shape.depth / min(self.gpus, shape.kv_heads)

    @property
    def _page_bytes(self) -> float:
        """The page size of all layers, which must hold a recurrent layer's state in fp32."""
        state, step = 4 * self.work.shape.state / self.gpus, BLOCK_TOKENS * self._token_bytes
        return step * max(1, math.ceil(state / step))
