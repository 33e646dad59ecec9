"""Inspects `model_id` without loading weights: its config, tokenizer, template and adapter."""

import copy
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.errors import HFValidationError
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from env_runners.episodes.tool_calls import described
from env_runners.models import nf4
from env_runners.models.introspection import text_layers
from env_runners.models.loading import ModelSpec, sees_images
from env_runners.prompts.chat import Chat, Context, Turn
from env_runners.prompts.image_loading import decode_image
from env_runners.prompts.row_records import MAIN
from env_runners.prompts.vision_processor import Vision
from learner.models import lora
from learner.models.identity import Commits, fingerprint
from learner.models.shape import Shape
from learner.models.tool_schemas import load_tools
from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context, suggestion

GENERATION = "generation_config.json"
DEFAULT_CONTEXT = 8192  # for models that state no limit


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    chat: Chat
    config: Any
    generation_config: Any
    shape: Shape
    skeleton: Any = field(repr=False)  # with any adapter's layers, and no weights
    chats: dict[str, Chat] = field(repr=False)  # by part

    @property
    def context(self) -> int:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return int(limit or DEFAULT_CONTEXT)

    @cached_property
    def base(self) -> str:
        """The fingerprint of the base model's weights."""
        return fingerprint(self.spec.model_id, self.spec.revision)

    def pictured_prompts(self) -> list[Context]:
        """Makes two prompts with the same text and different images, for the start-up probe."""
        assert self.chat.vision is not None
        noise = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), dtype=np.uint8)
        text = f"Look: {self.chat.vision.placeholder}"
        return [self.chat.begin(Turn(text, [decode_image(pixels)])) for pixels in noise]


def inspect_model(settings: Settings, commits: Commits | None = None) -> ModelSource:
    """Reads and checks the model. Adds the Hub commits that it looks up to `commits`."""
    model_id, commits = settings.model_id, Commits() if commits is None else commits
    if model_id is None:
        raise InputError("model_id isn't set. Give a Hub id or a model's folder.")
    if model_id.startswith("/") and not Path(model_id).is_dir():
        raise InputError(f"model_id: there is no folder {model_id}.")
    try:
        keys = settings.precision, settings.trust_remote_code
        base = own = ModelSpec(
            model_id, *keys, revision=commits.of(model_id, settings.model_revision)
        )
        if adapter := _read_json(own, "adapter_config.json"):
            name = adapter["base_model_name_or_path"]
            base = ModelSpec(name, *keys, revision=commits.of(name, adapter.get("revision")))
        base_id = base.model_id
        config = base.config()
        _refuse_quantised(config)
        if not hasattr(config.get_text_config(), "num_attention_heads"):
            raise InputError("models with no attention layers, such as Mamba, aren't supported")
        skeleton = base.skeleton()
        for folder in map(Path, (base_id, model_id)):
            if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
                raise InputError(f"{folder} holds no weights (*.safetensors)")
        own_tokenizer = _find(own, "tokenizer_config.json")
        holder = own if own_tokenizer else base
        tokenizer = AutoTokenizer.from_pretrained(
            holder.model_id, **_loading_options(base) | holder.loading
        )
        vision = _vision(settings, base, own) if sees_images(config) else None
        if vision:
            vision.processor.tokenizer = tokenizer
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError("it has no tokenizer files. Save the tokenizer beside the model")
        generation = _read_json(own, GENERATION) or _read_json(base, GENERATION)
    except (OSError, ValueError, HFValidationError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"model_id: can't use {model_id}: {reason}") from error

    if settings.chat_template is not None:
        tokenizer.chat_template = _template(settings.chat_template)
    else:
        adapters = tokenizer.chat_template if own_tokenizer and adapter else None
        processors = vision and vision.processor.chat_template
        tokenizer.chat_template = (
            _adapter_template(own) or adapters or processors or tokenizer.chat_template
        )
    if vision:
        vision.processor.chat_template = tokenizer.chat_template
    elif settings.processor_kwargs or settings.freeze_vision_tower:
        raise InputError(f"processor_kwargs and freeze_vision_tower don't apply to {model_id}.")
    generation_config = (
        GenerationConfig.from_dict(generation) if generation else skeleton.generation_config
    )
    chat, chats = _chats(settings, tokenizer, vision, generation_config)

    spec = replace(
        base,
        lora=lora.arguments(settings, skeleton, adapter),
        adapter_id=model_id if adapter else None,
        adapter_revision=own.revision if adapter else None,
        four_bit=settings.load_in_4bit,
    )
    if spec.four_bit:
        _check_quantisable(spec, skeleton)
    try:
        if spec.lora:
            spec.with_adapter(skeleton)
    except ValueError as error:  # peft's, for an adapter of layers that this model lacks
        raise InputError(f"model_id: the adapter doesn't fit {base_id}: {error}") from error
    if adapter:
        with error_context("model_id"):
            lora.check_fit(skeleton, spec)
    return ModelSource(spec, chat, config, generation_config, Shape.of(skeleton), skeleton, chats)


def _chats(
    settings: Settings, tokenizer: Any, vision: Vision | None, generation: Any
) -> tuple[Chat, dict[str, Chat]]:
    """Builds the engine's Chat and each part's. A token that ends a reply in one does in all."""
    if not settings.mixture:
        return (chat := _chat(settings, tokenizer, vision, generation)), {MAIN: chat}
    chats = {}
    for name, (_, part) in settings.parts().items():
        with error_context(f"mixture: {name}"):
            own = tokenizer
            if part.chat_template not in (None, settings.chat_template):
                own = copy.copy(tokenizer)
                own.chat_template = _template(str(part.chat_template))
            chats[name] = _chat(part, own, vision, generation)
    whole = _chat(settings.model_copy(update={"tools": []}), tokenizer, vision, generation)
    return whole, {name: replace(chat, eos_ids=whole.eos_ids) for name, chat in chats.items()}


def _chat(settings: Settings, tokenizer: Any, vision: Vision | None, generation: Any) -> Chat:
    """Builds a Chat, and adds its end tokens to `generation`, so that an export stops there."""
    _, schemas = load_tools(settings)
    options = settings.chat_template_kwargs | described(schemas)
    prefills = settings.continue_final_message or bool(options.get("continue_final_message"))
    listed = generation.eos_token_id
    named = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    known = [token for token in dict.fromkeys(named) if token is not None]
    chat = Chat(tokenizer, frozenset(known), settings.system_prompt, options, vision, prefills)
    ids = known + chat.turns.end_of_turn_ids(chat.eos_ids)
    generation.eos_token_id = listed if ids == [listed] else ids or None
    return replace(chat, eos_ids=frozenset(ids))


def _loading_options(spec: ModelSpec) -> dict[str, Any]:
    # Beside Mistral's own files, transformers would pick a tokenizer that has no template.
    own = {"mistral_format": False} if _find(spec, "tekken.json") else {}
    return own | spec.loading


def _adapter_template(model: ModelSpec) -> str | None:
    """Returns the chat template of an adapter that was saved without a tokenizer."""
    if not _find(model, "adapter_config.json") or _find(model, "tokenizer_config.json"):
        return None
    path = _find(model, "chat_template.jinja")
    return path and _template(path)


def _image_options(model: ModelSpec) -> dict[str, Any] | None:
    nested = (_read_json(model, "processor_config.json") or {}).get("image_processor")
    return nested or _read_json(model, "preprocessor_config.json")


def _vision(settings: Settings, spec: ModelSpec, named: ModelSpec) -> Vision:
    def load(options: dict[str, Any]) -> Any:
        return AutoProcessor.from_pretrained(spec.model_id, **_loading_options(spec), **options)

    processor = load(options := settings.processor_kwargs)
    if not isinstance(getattr(processor, "image_token", None), str):
        raise InputError("it has no processor with a placeholder for images")
    known = processor.image_processor.valid_kwargs.__annotations__
    for key in options.keys() - known:
        raise InputError(f"its image processor has no option {key!r}.{suggestion(key, known)}")
    # An adapter's own settings, as options: vLLM loads the base's processor, and takes these too.
    own = _image_options(named) if named != spec else None
    bases = json.loads(processor.image_processor.to_json_string())
    if changed := {k: v for k, v in (own or {}).items() if k in known and v != bases.get(k)}:
        processor = load(options := changed | options)
    return Vision(spec, processor, options)


def _find(model: ModelSpec, name: str) -> str | None:
    path = cached_file(
        model.model_id, name, revision=model.revision, _raise_exceptions_for_missing_entries=False
    )
    return None if path is None else str(path)


def _read_json(model: ModelSpec, name: str) -> dict[str, Any] | None:
    path = _find(model, name)
    return None if path is None else dict(json.loads(Path(path).read_bytes()))


def _refuse_quantised(config: Any) -> None:
    if quantisation := getattr(config, "quantization_config", None):
        raise InputError(
            f"it is quantised ({quantisation.get('quant_method', 'bitsandbytes')}), which isn't "
            "supported. Use the unquantised model, with lora_rank and load_in_4bit to save memory"
        )


def _check_quantisable(spec: ModelSpec, skeleton: Any) -> None:
    if not spec.lora:
        raise InputError("load_in_4bit freezes the base, so it needs lora_rank. Set that too.")
    need_bitsandbytes("load_in_4bit")
    layers = text_layers(skeleton)
    if 2 * nf4.count(skeleton) < sum(p.numel() for one in layers for p in one.parameters()):
        raise InputError(
            f"load_in_4bit: most of {type(skeleton).__name__}'s weights are fused experts or "
            "convolutions, and only linear layers can be quantised. Set it to false."
        )


def need_bitsandbytes(key: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError(f"{key} needs bitsandbytes. Install Cohort's `bitsandbytes` extra.")


def _template(value: str) -> str:
    """Returns Jinja text as it is, or reads a file of it."""
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"chat_template must be Jinja text or a UTF-8 file of it, but {value!r} gave: {error}"
        ) from None
