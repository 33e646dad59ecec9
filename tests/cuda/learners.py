"""The real Learner on the fake GPU."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from env_runners.models.loading import ModelSpec
from learner import GRPOConfig
from learner.core.forward.policy import FAST
from learner.core.objective.losses import Objective
from learner.learner_spec import LearnerSpec
from learner.worker.learner import GRPOLearner
from tests import tiny
from tests.cuda import fake


@contextmanager
def learner_on_gpu(config, settings, model, ranks=1, backend=fake.INDUCTORS_PARTITION, **planned):
    """Yields the GPU and the first of `ranks` sharded learners. The others only seem to exist."""
    plain = {"max_tokens": 4096, "recomputes": False, "offloads": False, "offloads_frozen": False}
    fixed = {"pictured": (), "sharded": ranks > 1, "shares_gpu": False, "threads": 1}
    spec = LearnerSpec(settings, model, Objective(beta=settings.beta), **plain | fixed | planned)
    rllibs = GRPOConfig().replaced(num_learners=ranks, learner_config_dict={"spec": spec})
    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
            stack.callback(dist.destroy_process_group)
        for patch in (
            mock.patch(
                "ray.rllib.core.learner.torch.torch_learner.get_device", lambda *_: fake.CUDA
            ),
            mock.patch.object(
                ModelSpec, "load", lambda *_: fake.fake_model(config, torch.bfloat16)
            ),
            # The probe compares values, which fake tensors don't have.
            mock.patch("learner.worker.module.choose_path", lambda policy, *_: policy.use(FAST)),
            mock.patch.object(dist, "new_group", lambda **_: dist.group.WORLD),
            # Its table goes straight to the driver, and only the kernels would read it.
            mock.patch("bitsandbytes.functional.get_4bit_type"),
            fake.compiling_with(backend),
        ):
            stack.enter_context(patch)
        gpu = stack.enter_context(fake.Gpu())
        learner = GRPOLearner(config=rllibs, module_spec=rllibs.get_default_rl_module_spec())
        learner.build()
        gpu.waits, gpu.peak = 0, gpu.used  # A real model would have come from the host.
        yield gpu, learner


def long_samples(count, tokens):
    """Makes samples that share nothing and train every token, which takes the most memory."""
    ids = np.arange(tokens + 1) % tiny.VOCABULARY
    return [tiny.sample(ids + n, advantage=1.0, weight=1.0, group=n) for n in range(count)]
