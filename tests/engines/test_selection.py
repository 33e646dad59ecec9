import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from env_runners.engines import selection
from env_runners.engines.spec import EngineSpec
from env_runners.models.loading import ModelSpec
from learner.models.model_info import inspect_model
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from tests.folders import save_tiny_model


def spec_of(folder, **fields):
    source = inspect_model(Settings(model_id=folder, precision="bf16"))
    return EngineSpec(source.spec, source.chat, 100, **fields)


def test_without_vllm_auto_says_why_and_vllm_is_refused(model_folder, monkeypatch):
    monkeypatch.setattr(
        selection, "find_spec", lambda name: None if name == "vllm" else find_spec(name)
    )
    spec = spec_of(model_folder)
    name, reason = selection.choose_engine(spec)
    assert (name, "isn't installed" in reason) == ("transformers", True)
    with pytest.raises(InputError, match=r"isn't installed.*engine: transformers"):
        selection.choose_engine(replace(spec, name="vllm"))
    with pytest.raises(InputError, match="engine_args needs vLLM"):
        selection.choose_engine(replace(spec, args={"max_num_seqs": 4}))


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (["avx512_bf16", "amx_bf16"], torch.bfloat16),
        (["avx512_bf16", "sse4a"], torch.bfloat16),
        (["avx512_bf16"], torch.float32),
        (["sse4a"], torch.float32),
    ],
)
def test_auto_precision_is_bf16_on_cpus_where_it_is_faster(features, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert ModelSpec("", "auto").dtype(torch.device("cpu")) == expected
    assert ModelSpec("", "bf16").dtype(torch.device("cpu")) == torch.bfloat16


@pytest.mark.vllm
def test_auto_takes_vllm_where_it_can_run(model_folder, tmp_path):
    assert selection.choose_engine(spec_of(model_folder))[0] == "vllm"
    name, reason = selection.choose_engine(spec_of(save_tiny_model(tmp_path, head_dim=16)))
    assert (name, "size 16" in reason) == ("transformers", True)


@pytest.mark.vllm
def test_a_vllm_that_cannot_use_the_gpu_is_an_error_and_not_a_slow_run(model_folder, monkeypatch):
    selection.choose_engine(spec_of(model_folder))
    # What is left of vLLM when its CUDA libraries don't load.
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", "")
    with pytest.raises(RuntimeError, match=r"can't use this runner's GPU.*engine: transformers"):
        selection.choose_engine(spec_of(model_folder, gpus=1))
    monkeypatch.setitem(sys.modules, "vllm.platforms", None)
    with pytest.raises(ImportError):
        selection.choose_engine(spec_of(model_folder, gpus=1))


@pytest.mark.vllm
def test_a_misspelled_engine_argument_is_a_mistake(model_folder):
    spec = spec_of(model_folder, args={"max_num_seq": 7})
    with pytest.raises(InputError, match="Did you mean 'max_num_seqs'"):
        selection.ENGINES[selection.choose_engine(spec)[0]](spec)
