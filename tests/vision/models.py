"""Tiny random vision-language models on disk, with their real processors."""

from functools import partial

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.folders import END, EOS, tiny_tokenizer

TEXT = {key: value for key, value in tiny.COMMON.items() if key != "pad_token_id"}
SIGLIP = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
QWEN_TOKENS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}


def _tokenizer(image_text, specials):
    """Its template, like real ones, takes a string or a list of parts."""
    tokenizer = tiny_tokenizer(
        "{{ bos_token }}{% for m in messages %}{{ m.role }}:"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{% if p.type == 'image' %}}{image_text}{{% else %}}{{{{ p.text }}}}{{% endif %}}"
        "{% endfor %}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.add_tokens(specials, special_tokens=True)
    return tokenizer


def _idefics3():
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = ["<fake_token_around_image>", "<image>", "<global-img>", *grid]
    tokenizer = _tokenizer("<image>", specials)
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = hf.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    ids = {"image_token_id": processor.image_token_id, "pad_token_id": EOS}
    return processor, hf.Idefics3Config(text_config=dict(TEXT), vision_config=SIGLIP, **ids)


def _qwen(config_class, processor_class, videos, vision, rope, text=()):
    tokenizer = _tokenizer(
        "<|vision_start|><|image_pad|><|vision_end|>", list(QWEN_TOKENS.values())
    )
    sizes = {"patch_size": 8, "size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}}
    processor = processor_class(
        hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos(**sizes), tokenizer.chat_template
    )
    ids = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(v) for k, v in QWEN_TOKENS.items()}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], **rope}
    vision |= {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    vision |= {"patch_size": 8, "out_hidden_size": 64}
    # Qwen2.5-VL takes a head's size from their number, whatever `head_dim` says.
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    text = TEXT | heads | {"rope_parameters": rope} | dict(text)
    return processor, config_class(text_config=text, vision_config=vision, **ids)


def _qwen2_5_vl():
    vision = {"window_size": 32, "fullatt_block_indexes": [1]}
    return _qwen(hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, vision, {})


def _qwen3_vl():
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    rope = {"mrope_interleaved": True}
    return _qwen(hf.Qwen3VLConfig, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, vision, rope)


def _qwen3_5(config_class, text):
    rope = {"mrope_interleaved": True, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    vision, videos = {"num_position_embeddings": 16}, hf.Qwen3VLVideoProcessor
    tied = partial(config_class, tie_word_embeddings="moe" not in text)  # as the small ones are
    return _qwen(tied, hf.Qwen3VLProcessor, videos, vision, rope, tiny.ARCHITECTURES[text])


def _gemma4():
    names = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    names |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer = _tokenizer(names["image"], list(names.values()))
    tokenizer._set_model_specific_special_tokens({f"{k}_token": v for k, v in names.items()})
    sizes = {"patch_size": 8, "max_soft_tokens": 70, "pooling_kernel_size": 2}
    parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(**sizes), tokenizer
    processor = hf.Gemma4Processor(
        *parts, hf.Gemma4VideoProcessor(**sizes), tokenizer.chat_template
    )
    names["video"] = processor.video_token
    ids = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(v) for k, v in names.items()}
    vision = SIGLIP | {"num_key_value_heads": 2, "head_dim": 32, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 80, "default_output_length": 70}
    text = (
        TEXT | tiny.ARCHITECTURES["gemma4_text"] | {"enable_moe_block": False, "num_experts": None}
    )
    return processor, hf.Gemma4Config(text_config=text, vision_config=vision, **ids)


def _gemma3():
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    tokenizer = _tokenizer(names["boi"], list(names.values()))
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up.
    tokenizer._set_model_specific_special_tokens({f"{k}_token": v for k, v in names.items()})
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = hf.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 4)
    ids = {f"{k}_token_index": tokenizer.convert_tokens_to_ids(v) for k, v in names.items()}
    vision = SIGLIP | {"vision_use_head": False}
    return processor, hf.Gemma3Config(
        text_config=TEXT | tiny.WINDOWED, vision_config=vision, mm_tokens_per_image=4, **ids
    )


MAKERS = {
    "idefics3": _idefics3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "gemma3": _gemma3,
    "qwen3_5": lambda: _qwen3_5(hf.Qwen3_5Config, "qwen3_5_text"),
    "qwen3_5_moe": lambda: _qwen3_5(hf.Qwen3_5MoeConfig, "qwen3_5_moe_text"),
    "gemma4": _gemma4,
}
FAMILIES = [name for name in MAKERS if name != "qwen3_5_moe"]  # whose tower is qwen3_5's


def save_tiny_vlm(folder, family):
    processor, config = MAKERS[family]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim > 1:  # Large enough that an image matters, and some start at zero.
            torch.nn.init.normal_(parameter, std=0.1)
    tiny.telling(model).generation_config.update(eos_token_id=[EOS, END])
    model.save_pretrained(folder)
    if family == "gemma3":  # Published ones have this level in their names, and vLLM needs it.
        file = f"{folder}/model.safetensors"
        old, new = "vision_tower.", "vision_tower.vision_model."
        save_file({name.replace(old, new): t for name, t in load_file(file).items()}, file)
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed, width=48, height=32):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def own_logprobs(model, processor, text, images, reply):
    """The oracle: the processor's own outputs through the model's own forward pass."""
    inputs = processor(
        text=[text], images=[images] if images else None, add_special_tokens=False
    ).convert_to_tensors("pt")
    shape, reply = inputs["input_ids"].shape, torch.tensor(reply)
    for name, value in inputs.items():
        if value.shape == shape:
            tail = {"input_ids": reply, "attention_mask": 1}.get(name, 0)
            inputs[name] = torch.cat([value, (torch.zeros_like(reply) + tail)[None]], dim=1)
    # The last token is only a target, and may be a placeholder.
    length = inputs["input_ids"].shape
    inputs = {name: v[:, :-1] if v.shape == length else v for name, v in inputs.items()}
    logits = model(**{n: v.to(model.device) for n, v in inputs.items()}).logits[0, shape[1] - 1 :]
    return logits.log_softmax(-1)[torch.arange(len(reply)), reply]
