"""Loads a model the same way for an engine and for a learner."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from env_runners.models import experts
from env_runners.models.nf4 import SCALES
from rewards.base.errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class ModelSpec:
    model_id: str  # the base model, where there is an adapter
    precision: str = "fp32"
    trust_remote_code: bool = False
    lora: dict[str, Any] | None = None  # arguments of peft's LoraConfig
    adapter_id: str | None = None  # an existing adapter to start from
    four_bit: bool = False  # whether the base is to be quantised to NF4
    revision: str | None = None  # the commit of `model_id`, unless that is a folder
    adapter_revision: str | None = None

    @property
    def loading(self) -> dict[str, Any]:
        """The keyword arguments of every `from_pretrained` on `model_id`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def config(self) -> Any:
        return AutoConfig.from_pretrained(self.model_id, **self.loading)

    def dtype(self, device: torch.device) -> torch.dtype:
        """Return the compute dtype. `auto` takes bf16 only where that is the faster."""
        if self.precision != "auto":
            return DTYPES[self.precision]
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has = torch.cpu.get_capabilities().get
            # Only AMD has SSE4a. Intel's AVX-512 multiplies in bf16 at half its rate in fp32.
            native = bool(has("amx_bf16") or (has("avx512_bf16") and has("sse4a")))
        return torch.bfloat16 if native else torch.float32

    def load(self, dtype: torch.dtype | str) -> Any:
        """Load the base model on the CPU."""
        config = self.config()
        # The default attention ignores a cap on the scores, which vLLM applies.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        model, report = _auto_class(config).from_pretrained(
            self.model_id,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            output_loading_info=True,
            **self.loading,
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"model_id: {self.model_id} has no weights for {', '.join(missing[:5])}, which "
                "would start out random. Give a complete causal language model."
            )
        return model.eval()

    def skeleton(self) -> Any:
        """Build the base model on the meta device, without weights."""
        config = self.config()
        with torch.device("meta"):
            return _auto_class(config).from_config(config, trust_remote_code=self.trust_remote_code)

    def with_adapter(self, model: Any) -> Any:
        """Add new LoRA layers to `model` in place, and return peft's wrapper around it."""
        import peft  # Takes seconds, which runs without LoRA needn't pay.

        assert self.lora is not None
        wrapper = peft.get_peft_model(model, peft.LoraConfig(**self.lora)).eval()
        experts.use_adapters(model)
        return wrapper


def cast_parameters(part: torch.nn.Module, dtype: torch.dtype) -> None:
    """Cast frozen parameters to `dtype`, and trained ones and adapters to fp32."""
    for name, parameter in part.named_parameters():
        exact = parameter.requires_grad or "lora_" in name or name.endswith(SCALES)
        wanted = torch.float32 if exact else dtype
        if parameter.is_floating_point() and parameter.dtype != wanted:
            parameter.data = parameter.data.to(wanted)


def sees_images(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "vision_config")


def _auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM
