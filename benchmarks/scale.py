"""The real driver against hundreds of stand-in actors. docs/clusters.md has the results."""

import argparse
import logging
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from math import ceil, inf
from multiprocessing import get_context
from statistics import fmean
from typing import Any, NamedTuple
from unittest import mock

import psutil
import ray
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.fake_actors import Handle, Host, Learner, Pace, Runner
from benchmarks.timing import print_table
from learner import GRPOConfig
from learner.driver.learner_group import GRPOLearnerGroup
from learner.driver.runner_group import GRPORunnerGroup
from learner.driver.state_machine import State
from learner.worker.learner import GRPOLearner

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOSTS = 2
RESTARTING = 1 / 20  # of the runners, at any time
# Round numbers for a small model on a large GPU, in tokens a second.
SEQUENCE, ENGINE, LEARNER = 80, 4_000, 16_000
RESTART_S = 240
CHUNK_S = 0.1


class Scenario(NamedTuple):
    staleness: int = 2
    restarts: bool = False  # Runners keep dying, as fast as replacements load.
    outage: bool = False  # As many die at once after the warm-up, and load until the end.
    length: int = 8_000
    chunks: int = 1
    runners: int = 256
    learners: int = 64
    groups: int = 4096
    rows: int = 50_000
    speed_up: float = 20  # The driver's own time isn't sped up, so it weighs that much more.
    warm_up: int = 2
    iterations: int = 6  # whole rounds of the bursts in which groups finish
    max_failures: int = 3
    groups_at_once: int = 128  # on a runner, whose share of a batch is 16
    max_num_seqs: int = 1024  # vLLM's default on a large GPU

    @property
    def pace(self) -> Pace:
        """The actors' speeds, scaled so that an iteration takes as long at any length."""
        rates = (rate * self.speed_up * self.length / 8_000 for rate in (SEQUENCE, ENGINE, LEARNER))
        restart_s = inf if self.outage else RESTART_S / self.speed_up
        return Pace(
            self.length,
            0.5,
            *rates,
            restart_s,
            self.chunks,
            CHUNK_S / self.speed_up,
            self.max_num_seqs,
        )


SCENARIOS = {
    "staleness 2": Scenario(),
    "outage at staleness 2": Scenario(outage=True),
    "restarts at staleness 2": Scenario(restarts=True),
    "limited": Scenario(groups_at_once=24, max_num_seqs=56),
    "limited, with restarts": Scenario(restarts=True, groups_at_once=24, max_num_seqs=56),
    "staleness 0": Scenario(0, warm_up=1, iterations=2),
    "staleness 8": Scenario(8, warm_up=3, iterations=8),
    "restarts at staleness 8": Scenario(8, restarts=True, warm_up=3, iterations=8, max_failures=10),
    "an eighth of the tokens": Scenario(length=1_000),
    "1,000 runners": Scenario(runners=1000, chunks=530, iterations=3),  # a 70B model's chunks
    "1,000 runners at staleness 0": Scenario(0, runners=1000, chunks=530, warm_up=1, iterations=2),
}


@contextmanager
def fake_actors(pace: Pace) -> Iterator[None]:
    """Gives the driver fake actors. Only how they are made and killed changes."""
    hosts, kill = [Host.remote() for _ in range(HOSTS)], ray.kill

    class Runners(GRPORunnerGroup):
        def _make_worker(self, *, worker_index: int, **_: Any) -> Handle:
            own = pace if worker_index - 1 in self._runners else pace._replace(restart_s=0)
            self._runners[worker_index - 1] = handle = Handle(hosts, Runner, own)
            return handle

    class Learners(GRPOLearnerGroup):
        def __init__(self, config: Any, spec: Any, reservation: Any) -> None:
            self.config, self._learner, self._is_shut_down = config, None, False
            self._workers = [
                Handle(hosts, Learner, pace, [] if n else hosts) for n in range(config.num_learners)
            ]
            self.info = self.call(GRPOLearner.describe)[0]

    with (
        mock.patch("learner.driver.actor_lifecycle.GRPORunnerGroup", Runners),
        mock.patch("learner.driver.actor_lifecycle.GRPOLearnerGroup", Learners),
        mock.patch("ray.kill", Handle.kill),
    ):
        yield
    for host in hosts:
        kill(host)


@contextmanager
def killing(runners: GRPORunnerGroup, every_s: float) -> Iterator[None]:
    over, rng = threading.Event(), random.Random(0)

    def kill() -> None:
        while not over.wait(every_s):
            runners._runners[rng.choice(runners.working)].kill()

    (thread := threading.Thread(target=kill)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def score(completions: list[str]) -> list[float]:
    return [0.0] * len(completions)


def simulate(scenario: Scenario, model_id: str) -> dict[str, float]:
    """Runs a scenario, and returns means over the iterations that follow the warm-up."""
    with ExitStack() as stack:
        stack.enter_context(fake_actors(pace := scenario.pace))
        config = GRPOConfig().training(
            model_id=model_id,
            dataset=[{"question": f"What is {n} + 1?"} for n in range(scenario.rows)],
            rewards=[score],
            prompts_per_iteration=scenario.groups,
            max_completion_length=4 * scenario.length,
            max_staleness=scenario.staleness,
            num_env_runners=scenario.runners,
            num_learners=scenario.learners,
            num_cpus_per_env_runner=0.001,
            num_cpus_per_learner=0.001,
            output_dir=stack.enter_context(tempfile.TemporaryDirectory()),
            checkpoint_interval=None,
            iterations=1000,
            max_failures=scenario.max_failures,
            max_groups_per_env_runner=scenario.groups_at_once,
        )
        algorithm = config.build_algo()
        stack.callback(algorithm.stop)
        stack.callback(setattr, algorithm._driver, "state", State.LOST)  # It has nothing to save.
        if scenario.restarts:
            every_s = pace.restart_s / (RESTARTING * scenario.runners)
            stack.enter_context(killing(algorithm.env_runner_group, every_s))
        before = [algorithm.train()["recoveries"] for _ in range(scenario.warm_up)][-1]
        if scenario.outage:
            for slot in range(ceil(RESTARTING * scenario.runners)):
                algorithm.env_runner_group._runners[slot].kill()
        cpu, start = time.process_time(), time.monotonic()
        results = [algorithm.train() for _ in range(scenario.iterations)]
        cpu, seconds = time.process_time() - cpu, time.monotonic() - start
        memory = psutil.Process().memory_info()
    count = len(results)
    return {
        "Seconds": seconds / count,
        "Million tokens a second": sum(r["completions/tokens"] for r in results) / seconds / 1e6,
        "Driver's CPU seconds": cpu / count,
        "Driver's MiB": (memory.rss - memory.shared) / 2**20,
        "Learners idle": 1 - fmean(r["compute/learner_s"] for r in results) * count / seconds,
        "Recoveries": (results[-1]["recoveries"] - before) / count,
    }


def _in_a_new_driver(name: str, model_id: str) -> dict[str, float]:
    logging.getLogger("cohort").addHandler(logging.NullHandler())
    ray.init(address="local", num_gpus=0, include_dashboard=False, log_to_driver=False)
    try:
        return simulate(SCENARIOS[name], model_id)
    finally:
        ray.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"by default all of {list(SCENARIOS)}")
    names = parser.parse_args().scenarios or SCENARIOS
    with tempfile.TemporaryDirectory() as folder:
        (tokenizer := AutoTokenizer.from_pretrained(TOKENIZER)).save_pretrained(folder)
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=40_000, **sizes)
        LlamaForCausalLM(config).save_pretrained(folder)

        def row(name: str) -> dict[str, str]:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                means = pool.submit(_in_a_new_driver, name, folder).result()
            return {"Scenario": name} | {key: f"{value:.3g}" for key, value in means.items()}

        print_table(map(row, names))


if __name__ == "__main__":
    main()
