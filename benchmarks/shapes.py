"""The sizes of some of Qwen's public models, for work that needs no weights."""

from typing import Any

from transformers import AutoConfig

FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
SIZES = {
    "0.6B": ("qwen3", 1024, 3072, 28, 16, 8, True),
    "1.5B": ("qwen2", 1536, 8960, 28, 12, 2, True),
    "3B": ("qwen2", 2048, 11_008, 36, 16, 2, True),
    "4B": ("qwen3", 2560, 9728, 36, 32, 8, True),
    "8B": ("qwen3", 4096, 12_288, 36, 32, 8, False),
    "14B": ("qwen3", 5120, 17_408, 40, 40, 8, False),
    "32B": ("qwen3", 5120, 25_600, 64, 64, 8, False),
}


def config_of(size: str, **changes: Any) -> Any:
    family, *values = SIZES[size]
    common = {"vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 32_768}
    return AutoConfig.for_model(family, **common | dict(zip(FIELDS, values, strict=True)) | changes)
