"""Learner actors that share each micro-batch's tokens, through whole runs."""

import pytest
import torch

from learner.worker.learner import GRPOLearner
from tests.runs import weights

pytestmark = pytest.mark.cluster

SAME = ("loss", "entropy", "kl", "grad_norm", "sampling/importance_sampling_ratio/mean")


def assert_same_step(algorithm, alone):
    result, expected = algorithm.train(), alone.train()
    assert [result[key] for key in SAME] == pytest.approx([expected[key] for key in SAME], abs=1e-4)
    torch.testing.assert_close(weights(algorithm), weights(alone), rtol=0, atol=2e-4)
    return result, expected


def test_a_run_is_one_learners_and_its_checkpoint_resumes_under_another_size(build, tmp_path, said):
    keys = {"beta": 0.1, "minibatch_size": 4, "importance_sampling_level": "sequence"}
    alone, shared = build(**keys), build(**keys, context_parallel_size=2, parallelism="fsdp")
    assert any("2 learners sharing each micro-batch" in line for line in said())
    result, expected = assert_same_step(shared, alone)
    assert 0 <= result["learner/computed_tokens"] - expected["learner/computed_tokens"] <= 2
    saved = shared.save_to_path(tmp_path / "saved")
    resumed = build(**keys, context_parallel_size=1)
    resumed.restore_from_path(saved)
    assert_same_step(resumed, alone)
    shared.restore_from_path(alone.save_to_path(tmp_path / "alone"))
    assert_same_step(shared, alone)


def test_a_sample_that_one_learner_cannot_fit_is_shared_in_the_redo(build, said):
    class Cramped(GRPOLearner):
        def _train(self, batch):
            if self._learner_index and self.ranks.context.size == 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super()._train(batch)

    alone, cramped = (
        build(beta=0.1, **k) for k in ({}, {"num_learners": 2, "learner_class": Cramped})
    )
    for _ in range(2):
        assert assert_same_step(cramped, alone)[0]["recoveries"] == 0
    assert sum("from now on 2 learners share" in line for line in said()) == 1
