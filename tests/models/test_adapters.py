"""LoRA on experts, and adapters that others made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from env_runners.models import experts
from env_runners.models.loading import ModelSpec
from env_runners.prompts.chat import Turn
from env_runners.prompts.image_loading import decode_image
from learner.cli.check import findings
from learner.cli.export import export
from learner.core.forward.policy import FAST, Policy
from learner.models.model_info import inspect_model
from learner.settings.validation import Settings
from learner.storage.migration import EXPERT_ADAPTER
from rewards.base.errors import InputError
from tests import tiny
from tests.engines import interpreted
from tests.engines.driving import Rig, random_prompts
from tests.folders import save_tiny_model
from tests.runs import KEYS, ROWS, assert_equal, weights
from tests.vision.models import noise

# Gated, transposed and biased, without a gate, and dense.
LAYOUTS = ["qwen3_5_moe_text", "gpt_oss", "nemotron_h", "llama4_text"]


@pytest.mark.parametrize("architecture", LAYOUTS)
def test_adapters_on_experts_give_pefts_own_values_and_gradients(tmp_path, architecture):
    folder = save_tiny_model(tmp_path, architecture)
    spec = inspect_model(Settings(model_id=folder, lora_rank=3, lora_alpha=6)).spec
    ours, theirs = spec.load(torch.float32), spec.load(torch.float32)
    spec.with_adapter(ours)
    get_peft_model(theirs, LoraConfig(**spec.lora))
    for (name, one), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if "lora_" in name:
            other.data.copy_(one.data.normal_(0, 0.05))
    assert len([*filter(EXPERT_ADAPTER.search, dict(ours.named_parameters()))]) >= 4
    policy = Policy(ours)
    policy.use(FAST)
    tiny.assert_matches(policy, theirs, tiny.random_samples(0, groups=1))


@pytest.mark.parametrize(
    ("targets", "left_out"),
    [
        (None, "mlp.gate"),
        (["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], "mlp.gate"),
        (["k_proj", "v_proj", "o_proj", "experts"], "mlp.gate, self_attn.q_proj"),
        (
            ["q_proj", "k_proj", "v_proj", "o_proj"],
            "mlp.experts.down_proj, mlp.experts.gate_up_proj, mlp.gate",
        ),
    ],
)
def test_what_lora_leaves_out_is_named(build, said, tmp_path, targets, left_out):
    folder = save_tiny_model(tmp_path, "qwen3_moe")
    algorithm = build(model_id=folder, lora_rank=4, lora_target_modules=targets)
    assert f"LoRA leaves out {left_out}." in said()
    before = weights(algorithm)
    algorithm.train()
    moved = [name for name, tensor in weights(algorithm).items() if (tensor != before[name]).any()]
    assert any(".experts." in name for name in moved) == ("experts" not in left_out)


def test_an_adapter_on_experts_trains_further_from_itself(build, tmp_path):
    keys = {"model_id": save_tiny_model(tmp_path / "base", "qwen3_moe"), "lora_rank": 4}
    first = build(lr=3e-2, output_dir=tmp_path / "run", iterations=1, **keys)
    first.train()
    second = build(model_id=tmp_path / "run" / "adapter", beta=0.1, lr=1e-2)
    assert_equal(weights(second, "adapter"), weights(first, "adapter"))
    assert (second.train()["kl"], second.train()["kl"] > 1e-4) == (0, True)


def test_a_checkpoint_from_before_lora_reached_experts_opens_whole(build, tmp_path, monkeypatch):
    keys = {"model_id": save_tiny_model(tmp_path / "base", "qwen3_moe"), "lora_rank": 4, "lr": 0.02}
    with monkeypatch.context() as patch:
        patch.setattr(experts, "fused_weights", lambda model: {})
        older = build(**keys)
        older.train()
        older.save_to_path(tmp_path / "saved")
    newer = build(**keys)
    newer.train()
    newer.restore_from_path(tmp_path / "saved")
    assert len(weights(newer, "adapter")) > len(weights(older, "adapter"))
    assert_equal(weights(newer), weights(older))
    assert newer.train()["sampling/sampling_logp_difference/max"] < 1e-3
    export(str(tmp_path / "saved"), tmp_path / "exported", False, {})
    older.save_model(tmp_path / "model")
    assert_equal(
        *(ModelSpec(str(tmp_path / n)).load("auto").state_dict() for n in ("exported", "model"))
    )


def gap_with_vllms_lora_kernels(folder, targets):
    # The interpreter has no bf16, and takes seconds for each block of tokens.
    limits = {
        "dtype": "float16",
        "max_num_seqs": 1,
        "max_num_batched_tokens": 8,
        "max_model_len": 8,
    }
    rig = Rig(
        "vllm",
        folder,
        args=limits,
        precision="bf16",
        lora_rank=4,
        lora_alpha=8,
        lora_target_modules=targets,
    )
    rig.scramble(0)
    for name, parameter in rig.model.named_parameters():
        if "shared_expert_gate.lora" in name:  # It has one output, and would hardly show.
            parameter.data *= 4
    rig.send()
    return rig.gap(random_prompts(4), max_tokens=1)


@pytest.mark.vllm
@pytest.mark.thorough
def test_vllms_own_kernels_apply_the_adapters_of_a_mixture_of_experts(tmp_path):
    small = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "no_rope_layers": [1]}
    folders = [save_tiny_model(tmp_path / name, name, **small) for name in LAYOUTS[::3]]
    with interpreted.process() as process:
        assert (
            max(process.map(gap_with_vllms_lora_kernels, folders, [None, ["q_proj", "k_proj"]]))
            < 0.01
        )


@pytest.mark.vllm
def test_an_adapter_that_vllm_would_pass_over_is_an_error(model_folder):
    rig = Rig("vllm", model_folder, lora_rank=4)
    try:
        moved = {n.replace("layers.1.", "layers.7."): t for n, t in rig.tensors().items()}
        with pytest.raises(InputError, match=r"would ignore the adapter on model\.layers\.7"):
            rig.send(moved)
    finally:
        rig.engine.close()


def save_adapter(folder, base, **options):
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | options)
    get_peft_model(ModelSpec(base).load(torch.float32), config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "q_proj"),
        ({"bias": "all"}, "bias"),
    ],
)
def test_check_refuses_by_name_an_adapter_that_would_train_as_another_model(
    model_folder, tmp_path, options, named
):
    folder = save_adapter(tmp_path, model_folder, **options)
    with pytest.raises(InputError, match=f"model_id: .*{named}.*Merge it"):
        list(findings(KEYS | {"model_id": folder, "dataset": ROWS, "rewards": ["math_answer"]}))


@pytest.mark.parametrize("zero", ["lora_alpha: 0", "weights are all 0"])
def test_an_adapter_whose_gradient_would_be_0_is_refused(build, model_folder, tmp_path, zero):
    folder = save_adapter(tmp_path, model_folder, lora_alpha=0 if "alpha" in zero else 8)
    if "weights" in zero:
        file = tmp_path / "adapter_model.safetensors"
        save_file({name: tensor * 0 for name, tensor in load_file(file).items()}, file)
    with pytest.raises(InputError, match=zero):
        build(model_id=folder)


@pytest.mark.parametrize("saved", ["tokenizer", "template"])
@pytest.mark.parametrize("sees", [False, True], ids=["text", "vision"])
def test_an_adapters_own_template_wins(model_folder, vlm_folder, tmp_path, sees, saved):
    base = vlm_folder("idefics3") if sees else model_folder
    folder, template = save_adapter(tmp_path, base), "own:{{ messages[0].content }}"
    if saved == "template":
        Path(folder, "chat_template.jinja").write_text(template)
    else:
        tokenizer = inspect_model(Settings(model_id=base)).chat.tokenizer
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
    chat = inspect_model(Settings(model_id=folder)).chat
    assert chat.render([{"role": "user", "content": "hi"}]) == "own:hi"


def test_an_adapters_own_processor_wins_on_both_sides(build, vlm_folder, tmp_path, engine_name):
    base = vlm_folder("idefics3")
    folder = save_adapter(tmp_path, base, target_modules=r".*text_model.*q_proj")
    AutoProcessor.from_pretrained(base, do_image_splitting=False).save_pretrained(folder)
    turn = Turn("<image>", [decode_image(noise(0, 64, 64))])
    own, bases = (inspect_model(Settings(model_id=m)).chat.begin(turn).ids for m in (folder, base))
    assert len(own) < len(bases) / 2
    rows = [{"question": "?", "image": noise(0, 64, 64)}]
    result = build(model_id=folder, dataset=rows, engine=engine_name).train()
    assert result["sampling/sampling_logp_difference/max"] < 2e-3


@pytest.mark.vllm
def test_mistrals_own_files_beside_the_usual_ones_are_left_alone(tmp_path):
    folder = Path(save_tiny_model(tmp_path / "model", "mistral"))
    other = save_tiny_model(tmp_path / "other", "mistral", seed=1)
    shutil.copy(f"{other}/model.safetensors", folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps({"dim": 32, "n_layers": 1, "n_heads": 1}))
    (folder / "tekken.json").write_text("{}")
    # A published repository lists its shards.
    names = ModelSpec(other).skeleton().state_dict()
    index = {"metadata": {}, "weight_map": dict.fromkeys(names, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    rig = Rig("vllm", str(folder))
    try:
        rig.engine.keep_weights()
        assert rig.gap(random_prompts(20)) < 1e-3
        rig.scramble(0)
        assert rig.gap(random_prompts(20)) < 1e-3
    finally:
        rig.engine.close()
