import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from learner.core.forward.policy import PLAIN
from rewards.base.errors import InputError
from tests import tiny
from tests.folders import save_tiny_model
from tests.runs import assert_equal, weights

IDS, TRAINED = list(range(5, 25)), list(range(1, 20))


def model_of(algorithm):
    return algorithm.learner_group._learner.own_module.policy.model


def test_the_base_stays_bit_identical(build, model_folder):
    algorithm = build(lora_rank=4, lr=1e-2, weight_decay=0.1, beta=0.1)
    results = [algorithm.train() for _ in range(3)]
    stored = load_file(f"{model_folder}/model.safetensors")
    base = {n.replace(".base_layer", ""): p for n, p in model_of(algorithm).named_parameters()}
    assert_equal({name: base[name] for name in stored}, stored)
    assert (results[0]["kl"], results[-1]["kl"] > 1e-4) == (0, True)
    assert algorithm.learner_group._learner.own_module.frozen is None
    assert len(weights(algorithm, "adapter")) == 2 * 7 * 2


def test_in_bf16_only_the_adapter_has_fp32_masters(build):
    algorithm = build(lora_rank=4, precision="bf16", lora_target_modules=["q_proj"])
    assert algorithm.train()["grad_norm"] > 0
    kinds = {(p.requires_grad, p.dtype) for p in model_of(algorithm).parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert len(weights(algorithm, "adapter")) == 2 * 1 * 2


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_adapter_and_the_merged_model_give_the_learners_logprobs(build, tmp_path, architecture):
    base = save_tiny_model(tmp_path / "base", architecture)
    run = tmp_path / "run"
    algorithm = build(
        model_id=base, lora_rank=4, lora_alpha=8, lr=3e-2, output_dir=run, iterations=1
    )
    algorithm.train()
    algorithm.learner_group._learner.own_module.policy.use(PLAIN)
    expected = tiny.own_logprobs(model_of(algorithm), IDS, TRAINED)
    untrained = AutoModelForCausalLM.from_pretrained(base)
    assert (tiny.own_logprobs(untrained, IDS, TRAINED) - expected).abs().max() > 0.05
    adapted = PeftModel.from_pretrained(untrained, run / "adapter")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(run / "model")):
        torch.testing.assert_close(tiny.own_logprobs(model, IDS, TRAINED), expected)


def test_an_existing_adapter_is_the_start_and_the_reference(build, tmp_path, engine_name):
    first = build(lora_rank=4, lr=3e-2, output_dir=tmp_path, iterations=1)
    first.train()
    start = weights(first, "adapter")

    second = build(model_id=tmp_path / "adapter", beta=0.1, lr=1e-2, engine=engine_name)
    assert_equal(weights(second, "adapter"), start)
    result = second.train()
    assert result["kl"] == 0
    assert result["sampling/sampling_logp_difference/max"] < 1e-3
    assert all(
        not torch.equal(tensor, start[n]) for n, tensor in weights(second, "adapter").items()
    )
    assert second.train()["kl"] > 1e-4


def test_an_adapter_that_cannot_be_continued_is_refused(build, tmp_path):
    build(lora_rank=4, output_dir=tmp_path, iterations=1).train()
    with pytest.raises(InputError, match=r"lora_rank is 8, but the adapter .* has 4"):
        build(model_id=tmp_path / "adapter", lora_rank=8)
    config = tmp_path / "adapter" / "adapter_config.json"
    stored = json.loads(config.read_text())
    for change, message in [({"use_dora": True}, "use_dora"), ({"target_modules": ["x"]}, "fit")]:
        config.write_text(json.dumps(stored | change))
        with pytest.raises(InputError, match=message):
            build(model_id=tmp_path / "adapter")
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match="adapter holds no weights"):
        build(model_id=tmp_path / "adapter")


def test_an_adapter_trains_further_under_the_names_that_it_was_made_with(build, tmp_path):
    names = [f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down")]
    first = build(lora_rank=2, lora_target_modules=names, output_dir=tmp_path)
    first.train()
    expected = weights(first, "adapter")
    first.stop()
    second = build(model_id=tmp_path / "adapter", lora_rank=2, lora_target_modules=names)
    assert_equal(weights(second, "adapter"), expected)
    with pytest.raises(InputError, match="but the adapter in model_id has"):
        build(model_id=tmp_path / "adapter", lora_target_modules=names[1:])
