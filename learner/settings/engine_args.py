"""Which of vLLM's arguments a user may not set."""

from collections.abc import Mapping
from typing import Any

from rewards.errors import InputError

# Cohort's results rest on these, or they are secrets, which a stored config mustn't hold.
FIXED_ENGINE_ARGS = {
    "model": "model_id",
    "dtype": "precision",
    "max_model_len": "max_prompt_length",
    "tensor_parallel_size": "num_gpus_per_env_runner",
    "trust_remote_code": "trust_remote_code",
    "hf_token": "the environment variable HF_TOKEN",
    "mm_processor_kwargs": "processor_kwargs",
    "logprobs_mode": "temperature, top_p, top_k and min_p",
    "enable_sleep_mode": "share_gpus",
}


def check_engine_args(arguments: Mapping[str, Any]) -> None:
    for key in FIXED_ENGINE_ARGS.keys() & arguments:
        raise InputError(f"engine_args can't set {key}. Use {FIXED_ENGINE_ARGS[key]}.")
