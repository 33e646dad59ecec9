"""Runners and learners on logical GPUs, with shared memory in place of a CUDA IPC handle.

A handle here has the real one's rules: it is opened once, by another process on the same GPU, and
its memory is overwritten as soon as the sender lets go of it.
"""

import os
import pickle
import tempfile
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from env_runners.runner import GRPOEnvRunner
from env_runners.weight_sync import chunks, ipc
from learner import GRPO
from learner.worker import weight_streaming
from tests.cluster.logical_gpus import CpuLearner, gloo

CHUNK_BYTES = 20_000  # less than the tiny models' embedding
counts = Counter()  # of bytes, in this process
faults = set()  # that a test has planted in this process
_live = weakref.WeakValueDictionary()


def _show_gpu(index):
    uuid = f"GPU-{os.environ['CUDA_VISIBLE_DEVICES'].split(',')[index]}"
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=uuid)


def _export(buffer):
    if "export" in faults:
        raise RuntimeError("CUDA error: operation not supported\nSome advice on debugging.")
    descriptor, path = tempfile.mkstemp(prefix="cohort-test-ipc-", dir="/dev/shm")
    os.close(descriptor)
    shared = np.memmap(path, np.uint8, "w+", shape=len(buffer))
    with torch._C.DisableTorchFunction():
        shared[:] = buffer.numpy()
    _live[path] = buffer
    counts["exported"] += len(buffer)
    counts["most at once"] = max(counts["most at once"], sum(map(len, _live.values())))
    weakref.finalize(buffer, _free, shared, Path(path))
    return None, (path, os.getpid(), ipc.gpu_id(buffer.device), None, None, None, "the device")


def _free(shared, path):
    shared[:] = 0xFF
    if path.exists():
        counts["never opened"] += len(shared)
        path.unlink()


def _open(path, pid, gpu, *_):
    if "open" in faults:
        raise RuntimeError("pidfd_getfd: Operation not permitted")
    assert pid != os.getpid()
    assert gpu == ipc.gpu_id(torch.device("cpu"))
    shared = torch.from_numpy(np.memmap(path, np.uint8, "r+"))
    Path(path).unlink()
    counts["opened"] += len(shared)
    if len(shared) > CHUNK_BYTES:  # so not the trial
        if "flip" in faults:
            shared[len(shared) // 2] ^= 1
        if "die" in faults:
            os._exit(1)
    return shared


def _install(worker):
    _show_gpu(worker.rank)
    torch.multiprocessing.reductions.rebuild_cuda_tensor = _open


class HostCopies(TorchFunctionMode):
    """Counts the calls that would take a tensor off a GPU, or stage one on the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, given = function.__name__, [*args[1:], *(kwargs or {}).values()]
        to_host = name == "to" and any(isinstance(one, str) and one == "cpu" for one in given)
        if to_host or name in ("cpu", "numpy", "tolist", "pin_memory", "__reduce_ex__"):
            counts["through the host"] += args[0].nbytes
        return function(*args, **(kwargs or {}))


class IpcRunner(GRPOEnvRunner):
    def start(self, spec):
        wide = {"tensor_parallel_size": spec.engine.gpus, "distributed_executor_backend": "mp"}
        engine = replace(spec.engine, gpus=0, args=wide if spec.engine.gpus > 1 else {})
        info = super().start(spec._replace(engine=engine))
        self._on_loop(self.engine.llm.collective_rpc, _install)
        return info

    def on_engine(self, method, *args):
        counts[method.__name__] += len(pickle.dumps(args))

        def call():
            with HostCopies() if method.__name__ == "take_handles" else nullcontext():
                return getattr(self.engine, method.__name__)(*args)

        return self._on_loop(call)


class IpcLearner(CpuLearner):
    def build(self):
        super().build()
        _show_gpu(0)
        ipc.reduce_tensor = _export
        weight_streaming.chunked = partial(chunks.chunked, limit=CHUNK_BYTES)

    def next_handle(self, *args, **kwargs):
        with HostCopies():
            return super().next_handle(*args, **kwargs)

    def push_weights(self, *args):
        with HostCopies():
            return super().push_weights(*args)


class IpcGRPO(GRPO):
    def setup(self, config):
        super().setup(config.replaced(env_runner_cls=IpcRunner, _learner_class=IpcLearner))


@contextmanager
def running(config):
    with mock.patch("ray.rllib.core.learner.learner_group._get_backend_config", gloo):
        algorithm = IpcGRPO(config)
        try:
            yield algorithm
        finally:
            algorithm.stop()


def take_counts(_):
    taken = counts.copy()
    counts.clear()
    return taken


def plant(_, *names):
    faults.clear()
    faults.update(names)
