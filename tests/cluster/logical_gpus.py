"""Cohort on GPUs that exist only in Ray's books: reservations are real, and compute is on CPUs."""

import os
from dataclasses import replace
from unittest import mock

import ray
from ray.train.torch.config import TorchConfig, _TorchBackend

from env_runners.engines.base import Engine
from env_runners.runner import GRPOEnvRunner
from learner import GRPO
from learner.worker.learner import GRPOLearner


class CpuRunner(GRPOEnvRunner):
    def start(self, spec):
        self.calls = ["start"]
        return super().start(spec._replace(engine=replace(spec.engine, gpus=0)))

    def on_engine(self, method, *args):
        if method is Engine.sleep:
            self.calls.append("sleep")
        elif method is Engine.finish_weights:
            self.calls.append(f"weights {args[0]}")
        super().on_engine(method, *args)


class CpuLearner(GRPOLearner):
    def build(self):
        self.config.num_gpus_per_learner = 0
        super().build()


def gloo(learner_class):
    class Backend(_TorchBackend):
        share_cuda_visible_devices = False

    class Config(TorchConfig):
        backend_cls = Backend

    return Config(backend="gloo")


class CpuGRPO(GRPO):
    """Also reports which GPUs each of its actors sees."""

    def setup(self, config):
        config = config.replaced(env_runner_cls=CpuRunner, _learner_class=CpuLearner)
        with mock.patch("ray.rllib.core.learner.learner_group._get_backend_config", gloo):
            super().setup(config)

    def step(self):
        def visible_gpus(actors):
            asked = [
                a.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for a in actors
            ]
            return [answer.split(",") for answer in ray.get(asked)]

        runners, learners = self.env_runner_group._runners.values(), self.learner_group._workers
        return super().step() | {
            "runner_gpus": visible_gpus(runners),
            "learner_gpus": visible_gpus(learners),
        }
