"""Real gloo ranks without Ray, and the update on one of them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.update import plain_passes
from learner.core.forward.token_split import TokenSplit
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.micro_batch_runner import MicroBatchRunner
from learner.core.oom_backoff import OomBackoff
from learner.core.parallel.context_parallel import ContextGroup
from learner.core.parallel.data_parallel import DataParallel
from learner.core.parallel.fsdp import FullySharded, shard
from learner.core.update import RankBatch, Update
from tests import tiny
from tests.cuda.process import patched_process


def _join(file, rank, size):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=size)


@contextmanager
def gloo_ranks(size, file):
    """Yields a way to call a function on all ranks at once, which returns their results."""
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(size))
        calls = [stack.enter_context(patched_process(int)) for _ in range(size)]
        list(threads.map(lambda rank: calls[rank](_join, file, rank, size), range(size)))

        def on_each(function, *args, **kwargs):
            return list(threads.map(lambda call: call(function, *args, **kwargs), calls))

        yield on_each


def updater(policy, objective, context=None, sharded=False, max_tokens=4096, **others):
    """Returns a function from samples to gradient and statistics. Alone, without `context`."""
    policies, ranks = [policy, *others.values()], DataParallel(context and dist.group.WORLD)
    if sharded:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (part for one in policies for part in [*one.layers(), one]):
            shard(part, mesh, policy.dtype)
        ranks = FullySharded(dist.group.WORLD, policies)
    ranks.context = ContextGroup(context or 1)
    for one in policies:
        one.split = TokenSplit(ranks.context.rank, ranks.context.size)

    def update(samples):
        if context:
            samples = samples[dist.get_rank() // context :: dist.get_world_size() // context]
        accumulator, recorder = MetricAccumulator(), tiny.Recorder(policy)
        passes = plain_passes(policy, objective, accumulator)
        passes = passes._replace(stop_tokens=objective.stop_tokens, **others)
        runner = MicroBatchRunner(policy, passes, accumulator, OomBackoff(max_tokens), ranks)
        Update(runner, recorder, grad_clip=None).run(RankBatch([samples], [0.0]))
        return recorder.gradients[0], accumulator.summaries()

    return update
