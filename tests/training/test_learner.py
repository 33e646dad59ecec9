"""RLlib's part in a real run: the Learner's hooks, its metrics and the accessors."""

import inspect
import math
from collections import Counter

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.policy.sample_batch import SampleBatch
from torch.utils._pytree import tree_leaves, tree_map_only

from learner import GRPO, InputError
from learner.checkpointable import CheckpointableAlgorithm
from learner.core import metrics
from learner.core.metric_accumulator import merge_stats
from learner.worker.learner import GRPOLearner
from tests.core.test_losses import INF, NAN, RATIOS, stats_for
from tests.episodes.test_envs import NO_DATA, Gallery
from tests.runs import ROWS, assert_equal, lines, weights


class Tripwire(SampleBatch):
    """Once armed, gives out `rewards` and nothing else."""

    armed = False

    def __getitem__(self, key):
        assert not self.armed or key == "rewards", f"The device check read {key}."
        return super().__getitem__(key)

    def _walked(self, *args):
        assert not self.armed, "The device check walked the batch."

    def __iter__(self):
        return self._walked() or super().__iter__()

    def items(self):
        return self._walked() or super().items()

    def values(self):
        return self._walked() or super().values()

    def keys(self):
        return self._walked() or super().keys()

    def get(self, key, default=None):
        return self._walked() if key != "rewards" and self.armed else super().get(key, default)


class Watched(GRPOLearner):
    """Its micro-batches arrive in NumPy, which no model runs on unless the device check moves it.

    What the check gives is then checked again behind a tripwire, and marked for the later hooks.
    """

    def build(self):
        super().build()
        self.calls, module = Counter(), self.own_module
        self.mark, forward = torch.zeros(1), module._forward_train

        def watched_forward(batch):
            assert batch["mark"] is self.mark
            self.calls["forward_train"] += 1
            self.calls["nested"] += len(tree_leaves(batch["obs"])) > len(batch["obs"])
            self.calls["with images"] += "pixel_values" in batch["obs"]
            return forward(batch)

        module._forward_train = watched_forward

    def _place(self, batch):
        self.calls["packed"] += 1
        return super()._place(tree_map_only(torch.Tensor, torch.Tensor.numpy, batch))

    def _make_batch_if_necessary(self, training_data):
        self.calls["device check"] += 1
        placed = Tripwire(super()._make_batch_if_necessary(training_data)[DEFAULT_MODULE_ID])
        placed["mark"] = self.mark
        whole, placed.armed = placed.as_multi_agent(), True
        assert super()._make_batch_if_necessary(TrainingData(batch=whole)) is whole
        placed.armed = False
        return whole

    def compute_loss_for_module(self, *, batch, **others):
        assert batch["mark"] is self.mark
        self.calls["loss"] += 1
        self.metrics.log_value("losses_computed", 1, reduce="sum")
        return super().compute_loss_for_module(batch=batch, **others)


@pytest.mark.parametrize("learners", [0, pytest.param(2, marks=pytest.mark.cluster)])
def test_each_microbatch_passes_a_device_check_that_reads_only_rewards(build, vlm_folder, learners):
    keys = {"model_id": vlm_folder("qwen2_5_vl"), "env": Gallery, "max_turns": 2, **NO_DATA}
    keys |= {"max_tokens_per_microbatch": 200, "beta": 0.1}
    algorithm = build(learner_class=Watched, num_learners=learners, **keys)
    result = algorithm.train()
    ranks = algorithm.learner_group.foreach_learner(lambda learner: learner.calls)
    calls, passes = sum((rank.get() for rank in ranks), Counter()), result["learner/microbatches"]
    assert calls["forward_train"] == calls["loss"] == calls["nested"] == passes > 2
    assert calls["device check"] == calls["packed"] == 2 * passes  # The reference has its own.
    assert calls["with images"] > 1
    assert result["learners"]["losses_computed"] == passes
    assert result["grad_norm"] == pytest.approx(build(**keys).train()["grad_norm"], rel=1e-4)


def test_the_device_check_keeps_dtypes_and_leaves_text_alone(build):
    obs = {"pair": (torch.ones(2, dtype=torch.bfloat16), np.arange(2)), "text": ["a", "b"]}
    batch = SampleBatch({"obs": obs, "rewards": np.zeros(2, np.float32)}).as_multi_agent()
    learner = build().learner_group._learner
    moved = learner._make_batch_if_necessary(TrainingData(batch=batch))[DEFAULT_MODULE_ID]
    assert [part.dtype for part in moved["obs"]["pair"]] == [torch.bfloat16, torch.int64]
    assert (type(moved["rewards"]), moved["obs"]["text"]) == (torch.Tensor, ["a", "b"])


@pytest.mark.parametrize("name", RATIOS)
@pytest.mark.parametrize("ranks", [[[NAN, INF], [0.5, 2]], [[], [2, INF, NAN, 0.5]]])
def test_ratio_metrics_cover_the_finite_ratios_of_all_ranks(name, ranks):
    report = metrics.report(merge_stats(stats_for(name, ratios) for ratios in ranks), steps=1)
    values = [report[f"{name}/{stat}"] for stat in ("min", "max", "mean", "non_finite")]
    assert values == pytest.approx([0.5, 2, 1.25, 2])


def test_the_metrics_logger_holds_the_latest_iteration_and_what_callbacks_log(build, tmp_path):
    def on_evaluate_end(*, metrics_logger, **others):
        metrics_logger.log_value("seen", metrics_logger.peek("grad_norm"), reduce="sum")

    keys = {"eval_dataset": ROWS[:2], "evaluation_interval": 2, "output_dir": tmp_path}
    algorithm = build(callbacks_on_evaluate_end=on_evaluate_end, eval_on_start=False, **keys)
    for iteration in (1, 2, 3):
        result, peeked = algorithm.train(), algorithm.metrics.peek()
        for key in ("reward", "loss", "timing/update", "env_runners"):
            assert peeked[key] == result[key]
        assert ("evaluation" in result) == (("evaluation", "reward") in algorithm.metrics)
        assert ("evaluation" in result) == (iteration == 2)
        assert (result.get("seen") == result["grad_norm"]) == (iteration == 2)
        assert result["learners"][DEFAULT_MODULE_ID] == {"default_optimizer_learning_rate": 1e-3}
        line = lines(tmp_path / "metrics.jsonl")[-1]
        assert all(result[key] == line[key] for key in line.keys() & result.keys())
        assert all(math.isfinite(value) for value in line.values())


def test_a_reward_function_cannot_replace_a_built_in_metric(build):
    names = ["reward", "kl", "num_tokens", "done", "training_iteration", "rewards/loud/std"]

    def loud(completions, log_metric):
        for name in [*names, "rewards/mine"]:
            log_metric(name, 99)
        return [1.0] * len(completions)

    algorithm = build(rewards=[loud], eval_dataset=ROWS[:1])
    result, evaluated = algorithm.train(), algorithm.evaluate()
    assert (result["reward"], evaluated["reward"], result["done"]) == (1, 1, False)
    assert [key for key, value in result.items() if value == 99] == [
        *(f"logged/{name}" for name in names),
        "rewards/mine",
    ]
    assert (evaluated["logged/reward"], "rewards/loud/std" in evaluated) == (99, False)


def assert_accessors_work(algorithm, other):
    algorithm.train()
    state, expected = algorithm.get_state(), weights(algorithm, "state")
    trained = {n.removeprefix("weights/"): t for n, t in expected.items() if "weights/" in n}
    arrays = algorithm.get_weights()[DEFAULT_MODULE_ID]
    assert_equal({name: torch.from_numpy(array) for name, array in arrays.items()}, trained)
    model = algorithm.get_module().model
    assert_equal({name: model.get_parameter(name).detach() for name in trained}, trained)

    other.set_state(state)
    assert other.iteration == 1
    assert_equal(weights(other, "state"), expected)
    assert other.train()["reward"] == algorithm.train()["reward"]

    algorithm.set_weights({DEFAULT_MODULE_ID: arrays})
    assert_equal(weights(algorithm, "state")[f"weights/{min(trained)}"], trained[min(trained)])
    result = algorithm.train()  # The engines got them too.
    assert result["training_iteration"] == 3
    assert result["sampling/sampling_logp_difference/mean"] < 0.05


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4, "precision": "bf16"}], ids=["full", "lora"])
def test_state_weights_and_the_module_can_be_read_and_set(build, keys):
    assert_accessors_work(build(lr=3e-2, **keys), build(lr=3e-2, **keys))


def test_a_learners_own_state_goes_back_into_it(build):
    algorithm = build()
    algorithm.train()
    state, expected = algorithm.learner_group.get_state(), weights(algorithm, "state")
    algorithm.train()
    for other in (build(), algorithm):  # one that is behind the state, and one that is ahead
        other.learner_group.set_state(state)
        assert_equal(weights(other, "state"), expected)
    with pytest.raises(InputError, match="of another model"):
        build(lora_rank=2).set_state(algorithm.get_state())


def test_an_inherited_method_works_or_says_why_not(build):
    algorithm, own = build(), vars(CheckpointableAlgorithm) | vars(GRPO)
    inherited = {
        name
        for name, member in vars(Algorithm).items()
        if name[0] != "_" and name not in own and not isinstance(member, property)
    }
    # Pure functions of their arguments, and what RLlib itself refuses as deprecated.
    harmless = {"merge_algorithm_configs", "resource_help", "validate_env"}
    harmless |= {"restore_workers", "workers", "evaluation_workers"}
    harmless |= {"get_default_policy_class", "log_result", "get_ctor_args_and_kwargs"}
    assert {name for name in inherited if callable(getattr(Algorithm, name))} == harmless
    refused = [name for name, member in own.items() if inspect.isfunction(member)]
    refused = [name for name in refused if getattr(GRPO, name).__name__ == "refuse"]
    assert {"add_module", "get_policy", "compute_single_action"} <= set(refused)
    for name in refused:
        with pytest.raises(NotImplementedError, match=r"doesn't apply to Cohort: \w+"):
            getattr(algorithm, name)()
