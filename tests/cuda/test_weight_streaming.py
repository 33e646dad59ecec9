"""The learner's side of the IPC transport, on tensors that know whether they are on the GPU."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from env_runners.models.loading import ModelSpec
from env_runners.weight_sync import ipc
from env_runners.weight_sync.chunks import chunked
from learner.settings.validation import Settings
from learner.worker.runner_fanout import RunnerFanout
from tests import tiny
from tests.cuda.learners import learner_on_gpu

pytestmark = pytest.mark.fake_gpu

LAYERS = 16


class HostBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [one for one in tree_leaves(result) if isinstance(one, torch.Tensor)]
        self.total += sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
        return result


def bytes_of_a_sync(ranks):
    """Returns those exported, those made on the host, the most added on the GPU, and those left."""
    config, exported = tiny.tiny_model("llama", num_hidden_layers=LAYERS).config, []

    def take(fanout, method, handles):
        exported.extend(handles[0]["GPU-0"].rebuild_args)

    with (
        learner_on_gpu(config, Settings(), ModelSpec("", "bf16"), ranks) as (gpu, learner),
        mock.patch("learner.worker.weight_streaming.chunked", partial(chunked, limit=20_000)),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(ipc, "gpu_id", lambda device: "GPU-0"),
        mock.patch.object(ipc, "reduce_tensor", lambda t: (None, (t.nbytes * t.is_cuda,))),
        HostBytes() as host,
    ):
        before = gpu.used
        learner.ranks.host = None  # The other ranks only seem to exist, and can't answer.
        learner.meet_runners({0: None})
        with mock.patch.multiple(RunnerFanout, start=take, finish=mock.DEFAULT):
            learner.push_handles(torch.bfloat16, {0: ["GPU-0"]}, 1, False)
        return exported, host.total, gpu.peak - before, gpu.used - before


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sync_stays_on_the_gpu_and_takes_a_few_chunks_of_it(on_fake_gpu, ranks):
    exported, on_host, peak, left = on_fake_gpu(bytes_of_a_sync, ranks)
    parameters = tiny.tiny_model("llama", num_hidden_layers=LAYERS).parameters()
    assert sum(exported) == sum(p.numel() * (2 if p.ndim > 1 else 4) for p in parameters)
    assert on_host == left == 0
    assert peak < 4 * max(exported) < sum(exported) / 4
