"""Whole runs with images, on both engines."""

import asyncio
import io
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from env_runners.prompts.chat import Turn
from env_runners.prompts.image_loading import decode_image
from env_runners.records import Sampling
from rewards.base.errors import InputError
from tests.engines.driving import Rig
from tests.runs import assert_equal, reward_function, rollouts, weights
from tests.vision.models import FAMILIES, noise, own_logprobs

GAP = "sampling/sampling_logp_difference/max"


def mixed_rows(folder, templated):
    """Every way to give an image, beside a row with none."""
    noise(0).save(folder / "on disk.png")
    encoded = io.BytesIO()
    noise(1).save(encoded, "PNG")
    parts = [{"type": "text", "text": "In parts"}, {"type": "image", "image": noise(2, 32, 64)}]
    return [
        {"question": "A path", "image": str(folder / "on disk.png")},
        {"prompt": "A plain string", "image": {"bytes": encoded.getvalue(), "path": None}},
        {"prompt": [{"role": "user", "content": parts}]},
        {"prompt": [{"role": "user", "content": "Two"}], "images": [noise(3), noise(4, 16, 16)]},
        {"prompt": templated, "images": [noise(5)]},
        {"question": "None", "image": None},
    ]


def templated(folder, text="Templated"):
    content = [{"type": "image"}, {"type": "text", "text": text}]
    return AutoProcessor.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_row_trains_and_both_sides_agree(
    build, vlm_folder, engine_name, family, tmp_path
):
    folder, run = vlm_folder(family), tmp_path / "run"
    keys = {"prompts_per_iteration": 6, "lr": 0.02, "iterations": 2, "output_dir": run}
    rows = mixed_rows(tmp_path, templated(folder))
    if (engine_name, family) == ("vllm", "gemma3") and not torch.cuda.is_available():
        with pytest.raises(InputError, match=r"attend both ways.*engine: transformers"):
            build(model_id=folder, engine=engine_name, dataset=rows, **keys)
        text_only = build(model_id=folder, engine=engine_name, lr=0.02)
        assert max(text_only.train()[GAP] for _ in range(2)) < 2e-3
        return
    gap, limit = GAP, 2e-3
    if (engine_name, family) == ("vllm", "qwen3_5"):  # vLLM has no fp32 for it.
        keys, gap, limit = keys | {"precision": "bf16"}, GAP.replace("max", "mean"), 0.05
    algorithm = build(model_id=folder, engine=engine_name, dataset=rows, **keys)
    before = weights(algorithm)
    assert max(algorithm.train()[gap] for _ in range(2)) < limit
    after = weights(algorithm)
    assert all((after[name] != before[name]).any() for name in before if "patch_embed" in name)

    assert len(list((run / "rollouts" / "images").iterdir())) == 6
    shown = [json.dumps(group["prompt"]).count("images/") for group in rollouts(run)[0]]
    assert sorted(shown) == [0, 1, 1, 1, 1, 2]
    saved = AutoModelForImageTextToText.from_pretrained(run / "model")
    masters = algorithm.get_module().model.state_dict()
    dtype = torch.bfloat16 if keys.get("precision") == "bf16" else torch.float32
    assert_equal(saved.state_dict(), {name: t.to(dtype) for name, t in masters.items()})
    assert templated(run / "model") == templated(folder)
    names = [load_file(f"{path}/model.safetensors").keys() for path in (folder, run / "model")]
    assert names[0] == names[1]


@pytest.mark.parametrize("keys", [{"freeze_vision_tower": True}, {"lora_rank": 4}], ids=str)
def test_the_tower_can_stay_frozen_and_processor_options_reach_both_sides(
    build, vlm_folder, engine_name, keys
):
    def sees(completions, image):
        return [float(picture.width) for picture in image]

    rows = [{"question": "?", "image": noise(0, 64, 64)}]
    keys = keys | {"model_id": vlm_folder("idefics3"), "dataset": rows, "lr": 0.02}
    whole = {"processor_kwargs": {"do_image_splitting": False}}
    algorithm = build(engine=engine_name, rewards=[reward_function(), sees], **whole, **keys)
    before, results = weights(algorithm), [algorithm.train() for _ in range(2)]
    assert max(result[GAP] for result in results) < 2e-3
    assert results[0]["rewards/sees/mean"] == 64
    assert results[0]["num_tokens"] < 0.7 * build(**keys).train()["num_tokens"]
    moved = {name for name, tensor in weights(algorithm).items() if (tensor != before[name]).any()}
    assert moved
    assert not any("vision_model" in name for name in moved)


@pytest.fixture(scope="module")
def rig(engine_name, vlm_folder):
    rig = Rig(engine_name, vlm_folder("idefics3"))
    yield rig
    rig.engine.close()


def test_the_same_text_with_another_image_scores_as_it_does_alone(rig):
    text = templated(rig.spec.model_id, "Long enough for the prefix cache. " * 5)
    images = [noise(0), noise(1), noise(0)]

    async def generate():
        contexts = (rig.chat.begin(Turn(text, [decode_image(image)])) for image in images)
        calls = (rig.engine.generate(ids, Sampling(6), 0, visual) for ids, visual in contexts)
        return await asyncio.gather(*calls)

    for seed in (0, 1):  # The second time, the encoder's cache is of older weights.
        rig.scramble(seed)
        replies = asyncio.run(generate()) + asyncio.run(generate())
        assert abs(replies[0].logprobs[0] - replies[1].logprobs[0]) > 1e-3
        for image, reply in zip(images * 2, replies, strict=True):
            own = own_logprobs(rig.model, rig.chat.vision.processor, text, [image], reply.ids)
            torch.testing.assert_close(torch.tensor(reply.logprobs), own, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("placeholders", "images"), [(2, 1), (1, 2), (1, 0)])
def test_placeholders_must_match_the_images(build, vlm_folder, placeholders, images):
    odd = {"prompt": "<image>" * placeholders, "images": [noise(0)] * images}
    with pytest.raises(
        InputError, match=f"row 2: the prompt has {placeholders} .* {images} images"
    ):
        build(model_id=vlm_folder("idefics3"), dataset=[{"prompt": "fine"}, odd])


def test_a_text_model_refuses_an_image(build):
    with pytest.raises(InputError, match=r"row 1: .*isn't a vision-language model"):
        build(dataset=[{"question": "?", "image": noise(0)}])


def test_sampling_a_placeholder_or_an_unknown_id_is_harmless(build, vlm_folder, engine_name):
    folder = vlm_folder("qwen2_5_vl")
    processor = AutoProcessor.from_pretrained(folder)

    def odd_ids(completion_ids, log_metric, known, placeholder):
        for ids in completion_ids:
            log_metric("unknown", max(ids) >= known[0])
            log_metric("placeholder", placeholder[0] in ids)
        return [ids[0] for ids in completion_ids]

    row = {
        "question": "?",
        "known": len(processor.tokenizer),
        "placeholder": processor.image_token_id,
    }
    keys = {"num_generations": 48, "max_completion_length": 40, "temperature": 9}
    rows = [row | {"image": noise(0)}, row]
    result = build(
        model_id=folder, engine=engine_name, dataset=rows, rewards=[odd_ids], **keys
    ).train()
    assert min(result["unknown"], result["placeholder"]) > 0
    assert result[GAP] < 1e-3


def test_an_over_long_prompt_with_an_image_is_passed_over_whole(build, vlm_folder):
    rows = [{"question": "?", "image": noise(0)}, {"question": "?", "images": [noise(0)] * 4}]
    algorithm = build(model_id=vlm_folder("idefics3"), dataset=rows, max_prompt_length=80)
    assert sum(algorithm.train()["prompts/too_long"] for _ in range(2)) >= 3


@pytest.mark.cluster
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_one_rank_has_no_images(build, vlm_folder, parallelism):
    rows = [{"question": "With", "image": noise(0)}, {"question": "Without"}]
    keys = {"model_id": vlm_folder("qwen3_vl"), "dataset": rows, "adam_beta1": 0.0}
    one, two = build(**keys), build(num_learners=2, parallelism=parallelism, **keys)
    one.train()
    two.train()
    moments = (
        {name: t for name, t in weights(a, "state").items() if name.startswith("exp_avg/")}
        for a in (two, one)
    )
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-6)
    assert two.train()[GAP] < 1e-3
