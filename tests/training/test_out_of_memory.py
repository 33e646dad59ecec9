import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from learner.core.room import Room
from learner.core.update import Work
from learner.worker.learner import GRPOLearner
from tests import runs, tiny
from tests.runs import weights

GRADIENT_KEYS = ("loss", "entropy", "kl", "grad_norm")


class RunsOut(TorchDispatchMode):
    """At the given ones of the operations that make a new tensor."""

    def __init__(self, points):
        super().__init__()
        self.points, self.count = points, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function._schema.returns
        fresh = any(str(r.type) == "Tensor" and r.alias_info is None for r in results)
        if fresh and function.namespace == "aten":
            self.count += 1
            if self.count in self.points:
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return function(*args, **kwargs or {})


class Starved(GRPOLearner):
    """Starts each update from the planned limits."""

    points = ()

    def update(self, work):
        self._room, self.own_module.policy.recomputes = Room(self.spec.max_tokens), False
        with RunsOut(self.points) as self.seen:
            return super().update(work)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"lora_rank": 4, "share_prefixes": False},
        pytest.param(
            {"num_learners": 2, "parallelism": "ddp"},
            marks=[pytest.mark.cluster, pytest.mark.thorough],
        ),
        pytest.param({"num_learners": 2, "parallelism": "fsdp"}, marks=pytest.mark.cluster),
    ],
    ids=str,
)
def test_running_out_at_a_random_point_gives_an_unbroken_runs_weights(build, keys):
    group = build(learner_class=Starved, beta=0.1, max_tokens_per_microbatch=150, **keys)
    group, ranks = group.learner_group, keys.get("num_learners", 1)
    samples = tiny.random_samples(0, groups=4)
    hands = [[samples[:8], samples[8:12]], [samples[12:14], samples[14:]]]
    work = [Work(hand, [1e-3, 1e-3]) for hand in hands[:ranks]]
    start = [{n: t.clone() for n, t in chunk.items()} for chunk in group.fetch(group.state())]

    def each(function):
        return [answer.get() for answer in group.foreach_learner(function)]

    def update(rank=0, points=()):
        group.load_state(start)
        each(lambda own: setattr(own, "points", points if own._learner_index == rank else ()))
        summaries = runs.update(group, work)
        state = {name: t for chunk in group.fetch(group.state()) for name, t in chunk.items()}
        changes = [(state[n] - t).flatten() for c in start for n, t in c.items() if "weights/" in n]
        return torch.cat(changes), summaries

    update()  # FSDP sets itself up in the first, with operations that no later one has.
    expected, unbroken = update()
    counts, rng = each(lambda own: own.seen.count), random.Random(0)
    for trial in range(8):
        rank = trial % ranks
        point = rng.randint(1, counts[rank]) if trial < 6 else counts[rank]
        actual, summaries = update(rank, [point])
        assert summaries["retry_tokens"].finite == 1
        assert tiny.relative_error(actual, expected) < 1e-3
        for key in GRADIENT_KEYS:  # Nothing of the broken attempt is counted.
            assert summaries[key].total == pytest.approx(unbroken[key].total, rel=1e-3, abs=1e-6)


def test_micro_batches_shrink_then_layers_are_recomputed_and_the_run_says_so(build, said):
    tried = []

    class Cramped(GRPOLearner):
        def _train(self, batch):
            tried.append((self._room.max_tokens, self.own_module.policy.recomputes))
            if not self.own_module.policy.recomputes:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super()._train(batch)

    algorithm, unbroken = build(learner_class=Cramped), build()
    result, _ = algorithm.train(), unbroken.train()
    *failed, _ = attempts = list(dict.fromkeys(tried))
    assert failed == sorted(failed, reverse=True)
    assert attempts[-1] == (4096, True)
    assert result["learner/out_of_memory"] == len(failed) > 2
    assert sum("ran out of memory" in line and "recomputed" in line for line in said()) == 1
    torch.testing.assert_close(weights(algorithm), weights(unbroken), rtol=0, atol=1e-4)
    assert algorithm.train()["learner/out_of_memory"] == 0
