"""Any order of calls and mishaps, against a plain model of which weights the user must get.

A seed gives one run, so iteration `n` has the same state however it was reached.
"""

import os
import random
import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import ray
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from safetensors.torch import load_file

from learner.driver.faults import Interrupted, LearnerLost
from learner.storage.checkpoints import Checkpoint
from learner.storage.folder import Folder
from learner.worker.learner import GRPOLearner
from rewards.base.errors import InputError
from tests.runs import ROWS, assert_equal, lines, weights

KEYS = {
    "lr": 1e-2,
    "num_epochs": 2,  # so that an update can break off between its steps
    "max_completion_length": 3,
    "eval_dataset": ROWS[:2],
    "eval_temperature": 1.0,
    "max_failures": 100,
}


def fragile(trap, driver=os.getpid()):  # noqa: B008
    """A learner that does what the file `trap` says, in its next update."""

    class Fragile(GRPOLearner):
        def compute_loss_for_module(self, *, batch, **others):
            mishap = trap.read_text() if trap.exists() else None
            if mishap and (mishap != "between steps" or "old_logprobs" in batch):
                trap.unlink()
                if mishap != "signal":
                    raise KeyboardInterrupt
                os.kill(driver, signal.SIGINT)
            return super().compute_loss_for_module(batch=batch, **others)

    return Fragile


def kill_learner(algorithm):
    """In this process a death is a learner that never answers again."""
    group = algorithm.learner_group
    if group.is_local:
        group._begin = mock.Mock(side_effect=LearnerLost("it died"))
    else:
        ray.kill(group._workers[-1])


class InterruptsEvaluation(RLlibCallback):
    """Does what `cohort train` does on SIGTERM, as one iteration's evaluation starts."""

    def __init__(self, iteration):
        self.iteration = iteration

    def on_evaluate_start(self, *, algorithm, **others):
        if algorithm.iteration == self.iteration:
            algorithm.interrupt()


class UnbrokenRun:
    """The unbroken run, as far as anyone has asked."""

    def __init__(self, algorithm):
        self.algorithm, self.seen = algorithm, []

    def __getitem__(self, iteration):
        while len(self.seen) <= iteration:
            if self.seen:
                self.algorithm.train()
            state, model = weights(self.algorithm, "state"), weights(self.algorithm)
            self.seen.append({"state": state, "model": model, "scores": self.algorithm.evaluate()})
        return self.seen[iteration]


class Scenario:
    """Each public method does one thing to the algorithm and to the model, and compares them."""

    def __init__(self, build, folder, rng, stores, **keys):
        self.rng, self.paths = rng, (folder / str(number) for number in count())
        self.trap, self.run = folder / "trap", folder / "run" if stores else None
        storing = {"output_dir": self.run, "checkpoint_interval": 3} if stores else {}
        storing |= {"save_total_limit": None, "evaluation_interval": 2} if stores else {}
        self._build = partial(build, learner_class=fragile(self.trap), **KEYS | storing | keys)
        self.algorithm = self._build()
        self.unbroken, self.saved = UnbrokenRun(build(**KEYS)), []
        self.told = 0  # the iteration that the user believes in
        self.stored = 0  # where lost learners start again
        self.in_folder = [0]  # output_dir's checkpoints, none of which may ever go, and the start
        self.restored = set()  # iterations that the user went back to
        self.lost = False

    @property
    def next_iteration(self):
        return (self.stored if self.lost else self.told) + 1

    def _updated(self):
        self.told, self.lost = self.next_iteration, False
        assert_equal(weights(self.algorithm, "state"), self.unbroken[self.told]["state"])
        if self.run:
            recorded = lines(self.run / "metrics.jsonl")
            numbers = [line["training_iteration"] for line in recorded]
            assert (numbers[-1], numbers) == (self.told, sorted(set(numbers)))
            for number, line in zip(numbers[:-1], recorded, strict=False):
                if number % 2 == 0 and number not in self.restored:
                    assert line["evaluation/reward"] == self.unbroken[number]["scores"]["reward"]

    def _read(self, action):
        """It may only raise if the weights are really gone."""
        try:
            return action()
        except RuntimeError as error:
            assert self.lost and self.stored != self.told, error
            assert f"weights of iteration {self.told} were lost" in str(error)
            return None

    def _checkpointed(self):
        has_weights = not self.lost or self.stored == self.told
        if self.run and has_weights and self.told > self.in_folder[-1]:
            self.stored = self.told
            self.in_folder.append(self.told)

    def _restore(self, path, iteration):
        self.algorithm.restore_from_path(path)
        self.told, self.stored, self.lost = iteration, iteration, False
        self.restored.add(iteration)

    def _catch_up(self):
        """Training on from before the folder's last checkpoint is refused."""
        if self.next_iteration <= (last := self.in_folder[-1]):
            with pytest.raises(InputError, match="would overwrite"):
                self.algorithm.train()
            self._restore(self.run / "checkpoints" / f"{last:06}", last)

    def train(self):
        assert self.algorithm.train()["training_iteration"] == self.next_iteration
        self._updated()
        if self.told % 3 == 0:
            self._checkpointed()

    def stop_and_resume(self):
        if self.run:
            self._read(self.algorithm.get_weights)
            self.algorithm.stop()
            self._checkpointed()
            self.algorithm, self.lost = self._build(), False
            self.told = self.stored = self.in_folder[-1]

    def evaluate(self):
        if scores := self._read(self.algorithm.evaluate):
            assert scores == self.unbroken[self.told]["scores"]

    def save_model(self):
        path = next(self.paths)
        if self._read(lambda: self.algorithm.save_model(path) or path):
            assert_equal(load_file(path / "model.safetensors"), self.unbroken[self.told]["model"])
        else:
            assert not path.exists()

    def save_to_path(self):
        if path := self._read(lambda: self.algorithm.save_to_path(next(self.paths))):
            checkpoint = Checkpoint.open(Folder.at(path))
            state = {name: t for chunk in checkpoint.chunks() for name, t in chunk.items()}
            assert checkpoint.progress.iteration == self.told
            assert_equal(state, self.unbroken[self.told]["state"])
            self.saved.append((path, self.told))
            self.stored = self.told

    def restore_from_path(self):
        if self.saved:
            self._restore(*self.rng.choice(self.saved))

    def restore_a_damaged_checkpoint(self):
        if self.saved:
            copy = Path(shutil.copytree(self.saved[-1][0], next(self.paths)))
            next(copy.rglob("*.safetensors")).write_bytes(b"cut short")
            with pytest.raises(InputError, match="damaged"):
                self.algorithm.restore_from_path(copy)

    def death(self):
        kill_learner(self.algorithm)
        self.lost = True

    def engine_error_while_decoding(self):
        model, calls = self.algorithm.env_runner.engine.model, count(self.rng.choice([0, -1]))

        def fail(*_):
            if next(calls) == 0:
                raise OSError("The engine broke.")

        layer = model.model.layers[-1]  # so that the cache is left half written
        with layer.register_forward_pre_hook(fail), pytest.raises(OSError, match="broke"):
            self.algorithm.train()
        self._checkpointed()

    def engine_error_while_loading(self):
        engine, doomed = self.algorithm.env_runner.engine, self.next_iteration
        finish = engine.finish_weights

        def fail(version):
            if version == doomed:
                raise OSError("The engine broke.")
            finish(version)

        with mock.patch.object(engine, "finish_weights", fail), pytest.raises(OSError):
            self.algorithm.train()
        self._updated()
        self._checkpointed()

    def interrupt_while_sampling(self):
        self.algorithm.interrupt()
        with pytest.raises(Interrupted):
            self.algorithm.train()
        self._checkpointed()

    def interrupt_while_evaluating(self):
        if not self.run:
            return
        if self.next_iteration % 2:
            self.train()
        callbacks = [InterruptsEvaluation(self.next_iteration)]
        with mock.patch.object(self.algorithm, "callbacks", callbacks), pytest.raises(Interrupted):
            self.algorithm.train()
        self._updated()
        self._checkpointed()

    def _break_update(self, how):
        self.trap.write_text(how)
        with pytest.raises(KeyboardInterrupt):
            self.algorithm.train()

    def ctrl_c_in_an_update(self):
        self._break_update("signal")
        self._updated()

    def second_ctrl_c_before_a_step(self):
        self._break_update("before a step")

    def second_ctrl_c_between_steps(self):
        self._break_update("between steps")
        self.lost = True

    def perform(self, moves):
        for move in [*moves, "train"]:
            print(move)
            if move.startswith(("train", "engine", "interrupt")) or "ctrl_c" in move:
                self._catch_up()
            getattr(self, move)()
            assert self.algorithm.iteration == self.told
            if self.run:
                found = self.run.glob("checkpoints/*/checkpoint.json")
                assert sorted(int(path.parent.name) for path in found) == self.in_folder[1:]


MOVES = [name for name, member in vars(Scenario).items() if callable(member) and name[0] != "_"]
MOVES.remove("perform")


@pytest.fixture
def scenario(build, tmp_path):
    def make(seed=0, stores=False, **keys):
        return Scenario(build, tmp_path, random.Random(seed), stores, **keys)

    # A program that a shell started in the background ignores Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield make
    signal.signal(signal.SIGINT, handler)


SEEDS = int(os.environ.get("COHORT_SEEDS", "2"))  # Odd ones have an output_dir.
MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.thorough) for seed in range(SEEDS, 6)]


@pytest.mark.parametrize("seed", [*range(SEEDS), *MORE_SEEDS])
def test_any_order_of_calls_and_mishaps_gives_the_right_weights(scenario, seed):
    moves = MOVES * 3 + ["train"] * 9
    random.Random(seed).shuffle(moves)
    scenario(seed, stores=seed % 2).perform(moves)


@pytest.mark.cluster
def test_a_dead_learner_actors_weights_are_never_replaced_by_older_ones(scenario):
    run = scenario(num_learners=1)
    reads = ["evaluate", "save_model", "save_to_path"]
    run.perform(["train", "ctrl_c_in_an_update", "train", "death", *reads, *reads])
    assert (run.told, run.saved) == (1, [])
    run.perform(["save_to_path", "death", *reads])
    assert (run.told, len(run.saved)) == (2, 2)


def test_stopping_stores_no_weights_older_than_the_run(build, tmp_path):
    algorithm = build(output_dir=tmp_path)
    algorithm.train()
    kill_learner(algorithm)
    with pytest.raises(RuntimeError, match="were lost"):
        algorithm.save_to_path()
    algorithm.stop()
    assert not any((tmp_path / name).exists() for name in ("model", "checkpoints"))
    with pytest.raises(RuntimeError, match="has been stopped"):
        algorithm.train()


def test_stopping_after_an_update_that_changed_nothing_saves_the_run(build, tmp_path):
    algorithm = build(learner_class=fragile(tmp_path / "trap"), output_dir=tmp_path / "run")
    algorithm.train()
    (tmp_path / "trap").write_text("before a step")
    with pytest.raises(KeyboardInterrupt):
        algorithm.train()
    algorithm.stop()
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["000001"]


def test_the_next_iteration_works_after_an_engine_raised_once(build, engine_name):
    algorithm, unbroken = build(engine=engine_name), build(engine=engine_name)
    engine, calls = algorithm.env_runner.engine, count()
    step = engine._step

    def breaks_once():
        tokens = list(step())
        if next(calls) == 2:
            raise OSError("The engine broke.")
        return tokens

    engine._step = breaks_once
    with pytest.raises(OSError, match="broke"):
        algorithm.train()
    assert algorithm.train()["reward"] == unbroken.train()["reward"]
    torch.testing.assert_close(weights(algorithm), weights(unbroken))
