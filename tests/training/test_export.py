import asyncio
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

from env_runners.records import Sampling
from learner.cli.export import export
from learner.core.forward.policy import PLAIN
from rewards.base.errors import InputError
from tests import tiny
from tests.engines.driving import Rig
from tests.folders import save_tiny_model
from tests.runs import assert_equal, cohort, weights
from tests.vision.models import noise

IDS, TRAINED = list(range(5, 25)), list(range(1, 20))


def learners_model(algorithm):
    policy = algorithm.learner_group._learner.own_module.policy
    policy.use(PLAIN)
    return policy.model


@pytest.mark.parametrize(
    ("architecture", "keys"), [("llama", {}), ("llama", {"lora_rank": 4}), ("qwen3_moe", {})]
)
def test_an_export_gives_the_learners_logprobs(build, tmp_path, engine_name, architecture, keys):
    base, run = save_tiny_model(tmp_path / "base", architecture), tmp_path / "run"
    algorithm = build(model_id=base, lr=3e-2, output_dir=run, checkpoint_interval=1, **keys)
    algorithm.train()
    export(str(run), tmp_path / "export", False, {})

    # The engine reads the folder by itself, and is sent no weights.
    engine = Rig(engine_name, str(tmp_path / "export")).engine
    engine.keep_weights()
    reply = asyncio.run(engine.generate(IDS, Sampling(12), 0))
    engine.close()
    sampled = IDS + reply.ids, range(len(IDS), len(IDS + reply.ids))
    expected = tiny.own_logprobs(learners_model(algorithm), *sampled)
    torch.testing.assert_close(torch.tensor(reply.logprobs), expected, rtol=0, atol=2e-4)
    untrained = tiny.own_logprobs(AutoModelForCausalLM.from_pretrained(base), *sampled)
    assert (untrained - expected).abs().max() > 0.05


def test_the_command_exports_an_earlier_adapter_from_a_base_that_moved(build, tmp_path):
    base, run = save_tiny_model(tmp_path / "base"), tmp_path / "run"
    keys = {"lora_rank": 4, "chat_template": "{{ messages[0].content }}!", "checkpoint_interval": 1}
    algorithm = build(model_id=base, lr=3e-2, output_dir=run, **keys)
    algorithm.train()
    first = weights(algorithm, "adapter")
    algorithm.train()
    moved = shutil.move(base, tmp_path / "moved")

    arguments = run / "checkpoints" / "000001", "adapter", "--adapter", "model_id=moved"
    result = cohort("export", *arguments, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("Wrote iteration 1 to adapter\n", "")
    assert_equal(load_file(tmp_path / "adapter" / "adapter_model.safetensors"), first)
    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(moved), tmp_path / "adapter")
    assert AutoTokenizer.from_pretrained(tmp_path / "adapter").chat_template.endswith("!")


def test_a_frozen_tower_and_the_processor_come_from_the_base(build, vlm_folder, tmp_path):
    rows = [{"question": "?", "image": noise(0)}]
    algorithm = build(model_id=vlm_folder("idefics3"), dataset=rows, freeze_vision_tower=True)
    algorithm.train()
    export(algorithm.save_to_path(tmp_path / "saved"), tmp_path / "export", False, {})
    assert_equal(load_file(tmp_path / "export" / "model.safetensors"), weights(algorithm))
    assert AutoProcessor.from_pretrained(tmp_path / "export").chat_template


def test_mistakes_are_named_and_write_nothing(build, tmp_path):
    saved, new = build().save_to_path(tmp_path / "saved"), tmp_path / "new"
    other = save_tiny_model(tmp_path / "other", hidden_size=32)
    for arguments, message in [
        ((str(tmp_path / "absent"), new, False, {}), "holds no checkpoint"),
        ((f"{saved}/checkpoint.json", new, False, {}), "holds no checkpoint"),
        ((saved, tmp_path, False, {}), "isn't an empty folder"),
        ((saved, new, True, {}), "has no adapter"),
        ((saved, new, False, {"lr": 1}), "lr doesn't affect an export"),
        ((saved, new, False, {"model_id": other}), "is of another model"),
    ]:
        with pytest.raises(InputError, match=message):
            export(*arguments)
    assert not new.exists()
