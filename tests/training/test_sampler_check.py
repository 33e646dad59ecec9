"""Sampler and learner score one distribution, and a run stops if they don't."""

import pytest
import torch

from tests.runs import KEYS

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
