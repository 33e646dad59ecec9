import mmap
import random
from functools import partial

import pytest
import torch
from ray.exceptions import OutOfMemoryError, RayTaskError
from torch.utils._python_dispatch import TorchDispatchMode

from learner.core.oom_backoff import OomBackoff
from learner.core.oom_errors import out_of_memory
from learner.core.parallel.data_parallel import DataParallel
from learner.core.update import RankBatch
from learner.driver.faults import raise_if_final
from learner.worker.learner import GRPOLearner
from rewards.base.errors import InputError
from tests import runs, tiny
from tests.runs import assert_equal, weights

GRADIENT_KEYS = ("loss", "entropy", "kl", "grad_norm")


class RunsOut(TorchDispatchMode):
    """Runs out of memory at chosen operations, counting those that make a new tensor."""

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
        self._backoff, self.own_module.policy.recomputes = OomBackoff(self.spec.max_tokens), False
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
    group = build(learner_class=Starved, beta=0.1, max_tokens_per_microbatch=100, **keys)
    group, ranks = group.learner_group, keys.get("num_learners", 1)
    samples = tiny.random_samples(0, groups=4, longest=20)
    shares = [[samples[:8], samples[8:12]], [samples[12:14], samples[14:]]]
    work = [RankBatch(share, [1e-3, 1e-3]) for share in shares[:ranks]]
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
    for trial in range(4 * ranks):
        rank = trial % ranks
        point = rng.randint(1, counts[rank]) if trial < 3 * ranks else counts[rank]
        actual, summaries = update(rank, [point])
        assert summaries["retry_tokens"].finite == 1
        assert tiny.relative_error(actual, expected) < 1e-3
        for key in GRADIENT_KEYS:  # Nothing of the broken attempt is counted.
            assert summaries[key].total == pytest.approx(unbroken[key].total, rel=1e-3, abs=1e-6)


def test_micro_batches_shrink_then_layers_are_recomputed_and_the_run_says_so(build, said):
    tried = []

    class Cramped(GRPOLearner):
        def _train(self, batch):
            tried.append((self._backoff.max_tokens, self.own_module.policy.recomputes))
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


def test_a_sample_that_cannot_fit_in_a_later_step_is_found_before_the_first(build):
    def cramped(policy, arguments):
        if torch.is_grad_enabled() and arguments[0]["obs"]["input_ids"].numel() > 50:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    algorithm = build()
    algorithm.get_module().policy.register_forward_pre_hook(cramped)
    before = weights(algorithm, "state")
    steps = [[tiny.sample(range(length), advantage=1.0, weight=1.0)] for length in (20, 30, 60)]
    with pytest.raises(MemoryError, match="Lower max_prompt_length"):
        runs.update(algorithm.learner_group, [RankBatch(steps, [1e-3] * 3)])
    assert_equal(weights(algorithm, "state"), before)


@pytest.mark.cluster
@pytest.mark.parametrize("parallelism", ["fsdp", pytest.param("ddp", marks=pytest.mark.thorough)])
def test_two_learners_that_stop_the_run_save_its_last_good_iteration(build, tmp_path, parallelism):
    trouble = tmp_path / "trouble"
    trouble.write_text("")

    class Troubled(GRPOLearner):
        def _train(self, batch):
            if self._learner_index and len(batch["targets"]) and trouble.read_text() == "memory":
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super()._train(batch)

    def loss(ratio, advantages):
        if trouble.read_text() == "loss" and torch.distributed.get_rank():
            raise KeyError("a bug")
        return -ratio * advantages

    keys = {"output_dir": tmp_path / "run", "loss_type": loss}
    algorithm = build(learner_class=Troubled, num_learners=2, parallelism=parallelism, **keys)
    stops = {"gap": "log-probs differ", "loss": "a bug", "memory": "ran out of memory"}
    for iteration, (cause, message) in enumerate(stops.items(), 1):
        assert algorithm.train()["training_iteration"] == iteration
        good = weights(algorithm, "state")
        trouble.write_text(cause)
        if cause == "gap":
            algorithm.env_runner.engine.model.model.norm.weight.data.mul_(2)
        with pytest.raises(Exception, match=message):
            algorithm.train()
        trouble.write_text("")
        assert (tmp_path / "run" / "checkpoints" / f"{iteration:06}").exists()
    algorithm.stop()
    resumed = build(**keys)
    assert resumed.iteration == 3
    assert_equal(weights(resumed, "state"), good)


def raised_by(function, *args):
    with pytest.raises((MemoryError, OSError, RuntimeError)) as caught:
        function(*args)
    return caught.value


def from_an_actor(error):
    return RayTaskError("update", "its traceback", error, "an actor", 1, "127.0.0.1")


@pytest.mark.parametrize("role", ["learner", "runner"])
def test_a_lack_of_host_memory_gets_no_advice_about_the_gpu(role):
    allocations = [partial(torch.empty, 1 << 50), partial(bytearray, 1 << 60)]
    errors = [*map(raised_by, allocations), raised_by(mmap.mmap, -1, 1 << 60)]
    in_an_update = DataParallel().agree_on_oom
    errors += [raised_by(in_an_update, allocation) for allocation in allocations]
    for error in [*errors, *map(from_an_actor, errors), OutOfMemoryError("Ray killed it.")]:
        with pytest.raises(MemoryError, match=r"host memory \(RAM\). Give the machine") as caught:
            raise_if_final(error, role)
        assert "gpu_memory_utilization" not in str(caught.value)
        assert "more learners" not in str(caught.value)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB."),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:139"),
        RuntimeError("Worker failed with error 'CUDA out of memory. Tried to allocate 2.00 GiB.'"),
    ],
    ids=lambda error: str(error)[:30],
)
def test_each_of_a_gpus_allocators_is_understood(error):
    assert out_of_memory(error)
    with pytest.raises(MemoryError, match="gpu_memory_utilization"):
        raise_if_final(from_an_actor(error), "runner")


def test_an_error_that_only_speaks_of_memory_stays_what_it_is():
    words = "the judge answered: CUDA out of memory, and is low on memory"
    for error in (RuntimeError(words), ValueError("CUDA out of memory."), OSError(words)):
        assert not out_of_memory(error)
        assert raise_if_final(from_an_actor(error), "runner") is None
    with pytest.raises(InputError, match="the judge answered"):
        raise_if_final(from_an_actor(InputError(words)), "runner")
