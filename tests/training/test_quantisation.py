"""`load_in_4bit`, `optim: adamw_8bit` and `save_precision`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from learner.cli.export import export
from rewards.base.errors import InputError
from tests import tiny
from tests.folders import save_tiny_model
from tests.runs import assert_equal, weights
from tests.training.test_export import IDS, TRAINED, learners_model
from tests.vision.models import noise

FOUR_BIT = {"load_in_4bit": True, "lora_rank": 4}
GAP = "sampling/sampling_logp_difference/mean"


@pytest.mark.parametrize("images", [False, True], ids=["text", "images"])
def test_the_engine_samples_from_the_learners_4_bit_base(build, engine_name, vlm_folder, images):
    """vLLM computes it in bf16 only. The base as stored is at least twice as far off as that."""
    precision, limit = ("bf16", 0.03) if engine_name == "vllm" else ("fp32", 1e-4)
    keys = {"engine": engine_name, "precision": precision, "lr": 1e-2, **FOUR_BIT}
    if images:
        keys |= {
            "model_id": vlm_folder("qwen2_5_vl"),
            "dataset": [{"question": "?", "image": noise(0)}],
        }
    algorithm = build(**keys)
    assert max(algorithm.train()[GAP] for _ in range(3)) < limit
    packed = {n for n, p in learners_model(algorithm).named_parameters() if p.dtype == torch.uint8}
    assert len(packed) == 2 * 7


def test_a_merged_export_is_the_4_bit_base_that_was_trained_on(build, model_folder, tmp_path):
    algorithm = build(lr=3e-2, output_dir=tmp_path / "run", iterations=1, **FOUR_BIT)
    model, stored = learners_model(algorithm), AutoModelForCausalLM.from_pretrained(model_folder)
    rounding = tiny.own_logprobs(model, IDS, TRAINED) - tiny.own_logprobs(stored, IDS, TRAINED)
    assert 0.06 < rounding.abs().mean() < 0.5
    algorithm.train()
    export(str(tmp_path / "run"), tmp_path / "export", False, {})
    for folder in (tmp_path / "run" / "model", tmp_path / "export"):
        merged = tiny.own_logprobs(AutoModelForCausalLM.from_pretrained(folder), IDS, TRAINED)
        torch.testing.assert_close(merged, tiny.own_logprobs(model, IDS, TRAINED))


@pytest.mark.cluster
@pytest.mark.parametrize(
    "keys", [FOUR_BIT | {"lora_rank": 16, "lr": 5e-2}, {"optim": "adamw_8bit", "lr": 2e-2}], ids=str
)
def test_reward_rises_and_a_resumed_run_matches_an_unbroken_one(build, tmp_path, keys):
    keys = keys | {"num_generations": 16, "iterations": 20}
    unbroken = build(**keys)
    rewards = [unbroken.train()["reward"] for _ in range(5)]
    after_five = weights(unbroken)
    rewards += [unbroken.train()["reward"] for _ in range(15)]
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.1
    for count in (3, 2):
        resumed = build(output_dir=tmp_path, **keys)
        for _ in range(count):
            resumed.train()
        final = weights(resumed)
        resumed.stop()
    torch.testing.assert_close(final, after_five)


def test_save_precision_rounds_the_model_and_not_the_checkpoint(build, tmp_path):
    run = tmp_path / "run"
    algorithm = build(save_precision="bf16", output_dir=run, iterations=1)
    algorithm.train()
    exact = weights(algorithm)
    export(str(run), tmp_path / "half", False, {})
    export(str(run), tmp_path / "whole", False, {"save_precision": "fp32"})
    model, half, whole = (
        load_file(folder / "model.safetensors")
        for folder in (run / "model", tmp_path / "half", tmp_path / "whole")
    )
    assert_equal((half, whole), (model, exact))
    # Each is one of the two nearest values.
    torch.testing.assert_close(model, exact, rtol=2**-7, atol=0, check_dtype=False)
    assert AutoModelForCausalLM.from_pretrained(run / "model").dtype == torch.bfloat16
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "whole").dtype == torch.float32


def test_what_cannot_be_quantised_is_refused(build, tmp_path):
    experts = save_tiny_model(tmp_path / "experts", "qwen3_moe", num_experts=16)
    for keys, message in [
        ({"lora_rank": None}, "needs lora_rank"),
        ({"parallelism": "fsdp"}, "can't go with parallelism"),
        ({"model_id": experts}, "fused experts"),
    ]:
        with pytest.raises(InputError, match=message):
            build(**FOUR_BIT | keys)
