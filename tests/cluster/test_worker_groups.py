"""Several learners, and several runners."""

import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from learner.cli.export import export
from learner.core.update import RankBatch
from tests import tiny
from tests.runs import assert_equal, rollouts, update, weights
from tests.training.test_learner import assert_accessors_work

pytestmark = pytest.mark.cluster

KEYS = {
    "grad_clip": None,
    "adam_beta1": 0.0,
    "sampler_correction": False,
    "max_tokens_per_microbatch": 1,
}


def gradient(algorithm, *hands):
    """With beta1 of 0, Adam's first moment is the last step's gradient."""
    summaries = update(algorithm.learner_group, [RankBatch([hand], [0.0]) for hand in hands])
    moments = [
        t.flatten()
        for name, t in weights(algorithm, "state").items()
        if name.startswith("exp_avg/")
    ]
    return torch.cat(moments), summaries


def each_ranks_weights(algorithm):
    def own(learner):
        tensors = learner.own_module.policy.state_dict()
        return {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in tensors.items()}

    return [answer.get() for answer in algorithm.learner_group.foreach_learner(own)]


@pytest.mark.parametrize(
    ("parallelism", "keys"),
    [
        ("ddp", {}),
        ("fsdp", {"lora_rank": 4}),
        pytest.param("ddp", {"lora_rank": 4}, marks=pytest.mark.thorough),
        pytest.param("fsdp", {}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_two_learners_give_one_learners_gradient(build, tmp_path, parallelism, keys):
    keys = KEYS | keys | {"beta": 0.1, "lr": 1e-2, "gradient_checkpointing": bool(keys)}
    one = build(**keys)
    two = build(num_learners=2, parallelism=parallelism, offload_optimizer=True, **keys)
    # So that both have weights that differ from the reference, and LoRA's aren't zero.
    one.train()
    two.restore_from_path(one.save_to_path(tmp_path / "one"))
    assert_equal(weights(two, "state"), weights(one, "state"))
    assert "lm_head.weight" not in weights(two)  # It is tied.

    samples = [replace(s, weights=2 * s.weights) for s in tiny.random_samples(0, groups=4, size=1)]
    expected, _ = gradient(one, samples)
    actual, summaries = gradient(two, samples[:3], samples[3:])
    # Sharded ranks make the same number of passes, so two are filler.
    assert summaries["tokens"].finite == (6 if parallelism == "fsdp" else 4)
    assert tiny.relative_error(actual, expected) < 1e-5
    # One rank has nothing to train.
    assert tiny.relative_error(gradient(two, [], samples)[0], expected) < 1e-5
    update(two.learner_group, [RankBatch([samples], [1e-2]), RankBatch([[]], [1e-2])])
    assert_equal(*each_ranks_weights(two))

    # A gradient that isn't finite on one rank skips the step on both.
    before = weights(two)
    broken = [replace(samples[0], advantages=samples[0].advantages + float("inf"))]
    summaries = update(
        two.learner_group, [RankBatch([samples], [1e-2]), RankBatch([broken], [1e-2])]
    )
    assert summaries["grad_norm"].non_finite == 1
    assert_equal(weights(two), before)

    one.restore_from_path(two.save_to_path(tmp_path / "two"))
    export(str(tmp_path / "two"), tmp_path / "export", False, {})
    assert_equal(load_file(tmp_path / "export" / "model.safetensors"), before)
    two.restore_from_path(tmp_path / "two")
    results = [[algorithm.train() for _ in range(2)][-1] for algorithm in (one, two)]
    for key in ("reward", "kl", "grad_norm", "sampling/importance_sampling_ratio/max"):
        assert results[1][key] == pytest.approx(results[0][key], rel=1e-3)


def test_sharded_learners_state_can_be_read_and_set(build):
    assert_accessors_work(build(lr=3e-2, num_learners=2, parallelism="fsdp"), build(lr=3e-2))


def test_sharded_learners_compute_in_bf16_and_clip_by_the_whole_norm(build):
    keys = {"precision": "bf16", "grad_clip": 0.01, "adam_beta1": 0.0}
    one, two = build(**keys), build(num_learners=2, parallelism="fsdp", **keys)
    assert two.train()["grad_norm"] == pytest.approx(one.train()["grad_norm"], rel=0.05)
    state = weights(two, "state")
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    clipped = torch.cat([t.flatten() for name, t in state.items() if name.startswith("exp_avg/")])
    assert clipped.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_runners_sample_differently_but_the_same_for_one_seed(build, tmp_path):
    def completions(name, **keys):
        algorithm = build(
            dataset=[{"prompt": "same"}],
            max_completion_length=20,
            output_dir=tmp_path / name,
            **keys,
        )
        algorithm.train()
        algorithm.train()
        algorithm.stop()
        groups = [group for groups in rollouts(tmp_path / name) for group in groups]
        return [
            completion["messages"][0]["content"] for g in groups for completion in g["completions"]
        ]

    two_runners = completions("two", num_env_runners=2)
    assert len(set(two_runners)) == 16
    assert two_runners == completions("one") != completions("other", seed=1)


def test_work_goes_to_whichever_runner_is_free(build, tmp_path):
    def stuck(completions, trainer_state, log_extra):
        """Holds the first group until five others are scored, which the other runner must do."""
        import os

        log_extra("runner", [os.getppid()] * len(completions))
        try:
            (tmp_path / "first").touch(exist_ok=False)
        except FileExistsError:
            (tmp_path / f"scored-{time.time_ns()}").touch()
        else:
            while len(list(tmp_path.glob("scored-*"))) < 5:
                time.sleep(0.05)
        return list(range(len(completions)))

    keys = {"num_env_runners": 2, "max_groups_per_env_runner": 1, "prompts_per_iteration": 6}
    build(rewards=[stuck], output_dir=tmp_path / "run", **keys).train()
    runners = [
        group["completions"][0]["extras"]["runner"] for group in rollouts(tmp_path / "run")[0]
    ]
    assert sorted(runners.count(runner) for runner in set(runners)) == [1, 5]
