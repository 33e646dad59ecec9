"""Prefix trees with images, against each model's own forward pass."""

import copy

import numpy as np
import pytest
import torch

from env_runners.prompts.chat import Turn
from env_runners.prompts.image_inputs import ImageInputs, ProcessedImage
from env_runners.prompts.image_loading import decode_image
from learner.core.batch_to_device import to_device
from learner.core.forward.packing import trees
from learner.core.forward.policy import Policy
from learner.core.forward.startup_probe import choose_path
from learner.models.model_info import inspect_model
from learner.settings.validation import Settings
from tests import tiny
from tests.vision.models import FAMILIES, noise, own_logprobs


def asking(*parts):
    """A turn of strings and images."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    images = [decode_image(part) for part in parts if not isinstance(part, str)]
    return Turn([{"role": "user", "content": content}], images)


def prepared(folder, device="cpu"):
    source = inspect_model(Settings(model_id=folder))
    model = source.spec.load(torch.float32).to(device)
    policy = Policy(copy.deepcopy(model))
    return source.chat, model, policy, choose_path(policy, source.pictured_prompts())


def replies_to(chat, turn, seed, count=3):
    ids, visual = chat.begin(turn)
    rng = np.random.default_rng(seed)
    replies = (rng.integers(4, 260, rng.integers(1, 12)).tolist() for _ in range(count))
    return [tiny.sample(ids + reply, len(ids), visual=visual, group=seed) for reply in replies]


def score(policy, samples):
    batch = policy.packer.pack(samples, policy.device)
    return policy(to_device(batch, policy.device)).logprobs


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_logprobs_and_gradients_are_the_models_own(vlm_folder, family, device):
    chat, model, policy, note = prepared(vlm_folder(family), device)
    assert "attend both ways" in note if family == "gemma3" else note is None
    turns = [
        asking("Look: ", noise(0), "What is it?"),
        asking("Look: ", noise(1), "What is it?"),  # Only the image differs.
        asking("Look: ", noise(0), "And now?"),
        asking("Look: no image."),
        asking("Look: ", noise(0), " and ", noise(2, 32, 64), noise(0), "Which?"),
        asking(noise(3, 16, 16)),
    ]
    samples, expected = [], []
    for seed, turn in enumerate(turns):
        text, images = chat.render(turn.content), [decoded.image for decoded in turn.images]
        for sample in replies_to(chat, turn, seed):
            reply = sample.ids[sample.trained].tolist()
            expected.append(own_logprobs(model, chat.vision.processor, text, images, reply))
            samples.append(sample)
    expected, actual = torch.cat(expected), score(policy, samples)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    actual.backward(upstream)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    towers = [m.get_encoder("image") for m in (policy.model, model)]
    assert tiny.relative_error(*map(tiny.gradient, towers)) < 1e-4
    assert tiny.relative_error(tiny.gradient(policy), tiny.gradient(model)) < 1e-4


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_a_groups_image_is_encoded_once_and_its_tokens_are_shared(vlm_folder, family):
    chat, _, policy, _ = prepared(vlm_folder(family))
    encoded, seen = [], []
    first = next(
        m for m in policy.model.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Conv3d)
    )
    first.register_forward_pre_hook(lambda _, args: encoded.append(args[0].numel()))
    policy.layers()[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    group = replies_to(chat, asking(noise(0), "What is it?"), 0, count=8)
    score(policy, group)
    assert encoded == [group[0].visual.pictures[0].inputs["pixel_values"].numel()]
    assert seen == [len({tuple(s.ids[:n]) for s in group for n in range(1, len(s.ids))})]


def test_whatever_a_processor_returns_reaches_the_model_by_name():
    class Tagged(torch.Tensor):
        pass

    def pictured(key):
        inputs = {"odd_name": torch.full((1, key), key).as_subclass(Tagged), "notes": [f"n{key}"]}
        columns = {"per_token": np.array([0, 1, 1])}
        visual = ImageInputs(
            3, (ProcessedImage(key, inputs | {"flag": None}, 2),), (1,), columns, [5, 9]
        )
        return tiny.sample([5, 9, 9, 7, 8], 3, visual=visual)

    cpu = torch.device("cpu")
    batch = trees().pack([pictured(1), pictured(2)], cpu)
    obs = to_device(batch | {"rewards": np.zeros(2)}, cpu)["obs"]
    assert type(obs["odd_name"]) is Tagged
    rows = dict(zip(obs["notes"], obs["odd_name"].tolist(), strict=True))
    assert rows == {"n1": [1, 0], "n2": [2, 2]}
    assert (obs["flag"], obs["per_token"].tolist()) == (None, [[0, 1, 1, 0, 1, 1, 0]])
