"""Sampler and learner score one distribution, and a run stops if they don't."""

import pytest
import torch

from env_runners.runner import GRPOEnvRunner
from learner import InputError
from tests.folders import save_tiny_model
from tests.runs import KEYS, assert_equal, tiny_config, weights

GAP, RATIO = "sampling/sampling_logp_difference", "sampling/importance_sampling_ratio"
ALL_FILTERS = {"top_p": 0.8, "top_k": 30, "min_p": 0.2, "temperature": 0.7}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_ratio_is_one_under_filters(build, engine_name, precision):
    keys = {"engine": engine_name, "precision": precision, "num_generations": 32}
    result = build(**keys, **ALL_FILTERS).train()
    exact = precision == KEYS["precision"]
    assert result[f"{RATIO}/mean"] == pytest.approx(1, abs=1e-4 if exact else 0.01)
    assert result[f"{GAP}/mean"] < (1e-4 if exact else 0.04)


@pytest.mark.parametrize("keys", [{"top_p": 0.5}, {"top_k": 3}, {"min_p": 0.3}], ids=str)
def test_a_filter_narrows_every_model_and_leaves_the_check_on(build, model_folder, keys):
    algorithm = build(beta=0.1, teacher_model_id=model_folder, **keys)
    result = algorithm.train()
    assert result[f"{GAP}/max"] < 1e-3
    assert (result["kl"], result["teacher_kl"]) == pytest.approx((0, 0), abs=1e-6)
    with torch.no_grad():
        algorithm.env_runner.engine.model.model.norm.weight.mul_(2)
    with pytest.raises(RuntimeError, match="log-probs differ by"):
        algorithm.train()


def discard_updates(runner):
    """The engine reports each new version, and keeps the weights that it has."""
    runner.engine._begin_weights = lambda: None
    runner.engine.load_weights = lambda chunk: None
    runner.engine._finish_weights = set


@pytest.mark.parametrize(
    "keys",
    [{"top_p": 0.9}, {"precision": "bf16", "lr": 0.03}, {"lora_rank": 4, "lr": 0.03}],
    ids=str,
)
def test_under_staleness_an_engine_that_discards_updates_stops_the_run(build, engine_name, keys):
    algorithm = build(**{"engine": engine_name, "max_staleness": 2, "lr": 0.01} | keys)
    for _ in range(4):  # until no sample is fresh, and only the probe can be checked
        result = algorithm.train()
    discard_updates(algorithm.env_runner)
    with pytest.raises(RuntimeError, match=r"log-probs differ by .* on runner 1"):
        for _ in range(3):
            algorithm.train()
    assert result["sampling/fresh_logp_difference/mean"] < (0.05 if "precision" in keys else 1e-4)


@pytest.mark.parametrize("kind", ["experts", "images"])
def test_a_probe_agrees_on_a_model_with(build, tmp_path, vlm_folder, kind):
    from tests.episodes.test_envs import NO_DATA, Gallery

    if kind == "experts":
        keys = {"model_id": save_tiny_model(tmp_path, "qwen3_moe")}
    else:
        keys = {"model_id": vlm_folder("qwen2_5_vl"), "env": Gallery, "max_turns": 2, **NO_DATA}
    algorithm = build(max_staleness=1, lr=0.01, **keys)
    assert max(algorithm.train()["sampling/fresh_logp_difference/max"] for _ in range(3)) < 1e-3


@pytest.mark.cluster
def test_one_runner_with_old_weights_is_found_among_others(build):
    class SecondDiscards(GRPOEnvRunner):
        def start(self, spec):
            info = super().start(spec)
            if self.worker_index == 2:
                discard_updates(self)
            return info

    keys = {"num_env_runners": 2, "prompts_per_iteration": 1, "lr": 0.01}  # The first has the task.
    algorithm = build(env_runner_cls=SecondDiscards, **keys)
    algorithm.train()
    with pytest.raises(RuntimeError, match=r"log-probs differ by .* on runner 2"):
        algorithm.train()


@pytest.mark.parametrize("keys", [{}, {"minibatch_size": 4, "num_epochs": 2}], ids=str)
def test_a_gap_stops_the_run_before_any_weight_changes(build, keys):
    algorithm = build(**keys)
    algorithm.train()
    before, engine = weights(algorithm, "state"), algorithm.env_runner.engine
    step = engine._step

    def wrong_in_the_last_group():
        drawn = list(step())
        last = list(engine._running.values())[-1].prompt
        return [(k, token, p - (engine._running[k].prompt == last)) for k, token, p in drawn]

    engine._step = wrong_in_the_last_group
    with pytest.raises(RuntimeError, match="log-probs differ by"):
        algorithm.train()
    assert_equal(weights(algorithm, "state"), before)
    engine._step = step
    assert algorithm.train()["training_iteration"] == 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"spec_method": "ngram"},
        {"logits_processors": ["my.module:Processor"]},
        {"watermark_config": {"key": 1}},
        {"generation_config": "auto"},
        {"override_generation_config": {"repetition_penalty": 1.2}},
        {"hf_overrides": {"rope_theta": 5e5}},
        {"revision": "another"},
        {"quantization": "fp8"},
        {"kv_cache_dtype": "fp8"},
        {"mamba_config": {"enable_stochastic_rounding": True}},
        {"kv_offloading_size": 4},
        {"load_format": "dummy"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_engine_args_that_change_the_distribution_are_refused(arguments):
    with pytest.raises(InputError, match=f"engine_args can't set {next(iter(arguments))}"):
        tiny_config(model_id="any", engine_args=arguments).validate()


def test_engine_args_that_change_nothing_are_taken():
    arguments = {"kv_cache_dtype": "auto", "speculative_config": None, "max_num_seqs": 8}
    arguments |= {"mamba_ssm_cache_dtype": "float32", "attention_config": {"backend": "FLASH_ATTN"}}
    assert tiny_config(model_id="any", engine_args=arguments).settings().engine_args == arguments


@pytest.mark.vllm
def test_vllm_has_every_argument_that_is_refused():
    from dataclasses import fields

    from env_runners.engines.vllm_config import prepare_environment
    from learner.settings.engine_args import CHANGING_ENGINE_ARGS

    prepare_environment()
    from vllm import EngineArgs

    refused = {key.split(".")[0] for keys in CHANGING_ENGINE_ARGS.values() for key in keys.split()}
    assert refused <= {field.name for field in fields(EngineArgs)}
