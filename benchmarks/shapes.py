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
# Three layers of Gated DeltaNet to each one of attention.
HYBRID: dict[str, Any] = {"vocab_size": 248_320, "head_dim": 256, "linear_num_key_heads": 16}
HYBRID |= {"mamba_ssm_dtype": "float32"}
SIZES["3.5-0.8B"] = ("qwen3_5_text", 1024, 3584, 24, 8, 2, True)
SIZES["3.5-2B"] = ("qwen3_5_text", 2048, 6144, 24, 8, 2, True)
SIZES["3.5-4B"] = ("qwen3_5_text", 2560, 9216, 32, 16, 4, True)
SIZES["3.5-9B"] = ("qwen3_5_text", 4096, 12_288, 32, 16, 4, False)
SIZES["30B-A3B"] = ("qwen3_moe", 2048, 6144, 48, 32, 4, False)
FURTHER: dict[str, dict[str, Any]] = {
    "3.5-0.8B": HYBRID | {"linear_num_value_heads": 16},
    "3.5-2B": HYBRID | {"linear_num_value_heads": 16},
    "3.5-9B": HYBRID | {"linear_num_value_heads": 32},
    "3.5-4B": HYBRID | {"linear_num_value_heads": 32},
    "30B-A3B": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


def config_of(size: str, **changes: Any) -> Any:
    family, *values = SIZES[size]
    common = {"vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 32_768}
    common |= FURTHER.get(size, {})
    return AutoConfig.for_model(family, **common | dict(zip(FIELDS, values, strict=True)) | changes)
