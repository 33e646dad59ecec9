import json
import resource
import signal
from contextlib import contextmanager

import pytest
from pyarrow import fs

from learner import GRPO
from learner.driver.state_machine import State
from rewards.base.errors import InputError
from tests.folders import save_tiny_model
from tests.runs import ROWS, assert_equal, lines, reward_function, rollouts, weights

SCHEDULED = {"lr_scheduler_type": "cosine", "warmup_steps": 2, "iterations": 8, "seed": 3}


def train(algorithm, iterations):
    return [algorithm.train() for _ in range(iterations)]


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4, "beta": 0.1}], ids=["full", "lora"])
def test_a_resumed_run_is_the_unbroken_run(build, tmp_path, keys):
    unbroken = build(output_dir=tmp_path / "unbroken", **SCHEDULED, **keys)
    train(unbroken, 8)
    # A pass over the data is five iterations: stop within one, and at its end.
    for iterations in (3, 2, 3):
        resumed = build(output_dir=tmp_path / "resumed", **SCHEDULED, **keys)
        train(resumed, iterations)
        state = weights(resumed, "state")
        resumed.stop()
    assert_equal(state, weights(unbroken, "state"))
    assert rollouts(tmp_path / "resumed") == rollouts(tmp_path / "unbroken")
    counts = [
        [line["num_tokens"] for line in lines(run / "metrics.jsonl")] for run in tmp_path.iterdir()
    ]
    assert counts[0] == counts[1]


def test_a_new_lr_wins_and_betas_stay_floats(build, tmp_path):
    first = build(lr=1e-3)
    train(first, 1)
    second = build(lr=0.0)
    second.restore_from_path(first.save_to_path(tmp_path))
    result = second.train()
    assert (result["training_iteration"], result["learning_rate"]) == (2, 0)
    assert_equal(weights(second), weights(first))
    for group in second.learner_group._learner.optimizer.param_groups:
        assert [type(beta) for beta in group["betas"]] == [float, float]


def test_from_checkpoint_asks_for_what_came_from_python(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = build()
    train(first, 2)
    first.save_to_path("relative")
    assert {path.suffix for path in snapshot(tmp_path)} == {".json", ".npz", ".safetensors"}
    with pytest.raises(InputError, match="dataset, rewards came from Python"):
        GRPO.from_checkpoint("relative")
    second = GRPO.from_checkpoint("relative", dataset=ROWS, rewards=[reward_function()])
    try:
        assert second.train()["reward"] == first.train()["reward"]
        assert_equal(weights(second), weights(first))
    finally:
        second.stop()


def test_checkpoints_go_to_any_pyarrow_file_system(build, tmp_path):
    algorithm, remote = build(), fs._MockFileSystem()
    train(algorithm, 1)
    saved = weights(algorithm, "state")
    algorithm.save_to_path("bucket/one", filesystem=remote)
    address = algorithm.save_to_path(f"file://{tmp_path}/two")
    for path, options in (("bucket/one", {"filesystem": remote}), (address, {})):
        train(algorithm, 1)
        algorithm.restore_from_path(path, **options)
        assert algorithm.iteration == 1
        assert_equal(weights(algorithm, "state"), saved)


@contextmanager
def files_limited_to(size):
    """Writes past `size` fail, as they do on a full disk."""
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_write_is_an_error_and_leaves_the_previous_checkpoint(build, tmp_path):
    algorithm = build()
    train(algorithm, 1)
    algorithm.save_to_path(tmp_path)
    before = snapshot(tmp_path)
    train(algorithm, 1)
    with files_limited_to(1_000_000), pytest.raises(OSError, match="too large"):
        algorithm.save_to_path(tmp_path)
    assert snapshot(tmp_path) == before
    algorithm.save_to_path(tmp_path)
    assert len(snapshot(tmp_path)) == len(before)


def test_the_last_few_are_kept_and_a_finished_run_can_be_extended(build, tmp_path):
    keys = {
        "output_dir": tmp_path / "run",
        "checkpoint_dir": f"file://{tmp_path}/kept",
        "checkpoint_interval": 1,
    }
    first = build(iterations=3, **keys)
    train(first, 3)
    first.stop()
    assert sorted(path.name for path in (tmp_path / "kept").iterdir()) == ["000002", "000003"]
    model = snapshot(tmp_path / "run" / "model")
    second = build(iterations=4, lr=5e-3, max_tokens_per_microbatch=50, **keys)
    assert second.train()["done"]
    assert snapshot(tmp_path / "run" / "model") != model


def test_after_a_crash_the_iterations_since_the_checkpoint_are_recorded_once(build, tmp_path):
    first = build(output_dir=tmp_path, checkpoint_interval=2)
    train(first, 3)
    first._driver.state = State.LOST  # so that stopping saves nothing
    first.stop()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"training_iter')
    train(build(output_dir=tmp_path), 2)
    assert [line["training_iteration"] for line in lines(tmp_path / "metrics.jsonl")] == [
        1,
        2,
        3,
        4,
    ]


def test_an_existing_run_is_never_overwritten(build, tmp_path):
    first = build(output_dir=tmp_path, checkpoint_interval=1)
    train(first, 2)
    with pytest.raises(InputError, match="another run is writing"):
        build(output_dir=tmp_path)
    first.restore_from_path(tmp_path / "checkpoints" / "000001")
    with pytest.raises(InputError, match="would overwrite"):
        first.train()
    first.stop()
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"differs in beta .*, seed \(0, now 1\), dataset"):
        build(output_dir=tmp_path, seed=1, beta=0.1, dataset=ROWS[1:])
    assert snapshot(tmp_path) == before


def test_a_folder_with_someone_elses_files_is_refused(build, tmp_path):
    (tmp_path / "config.yaml").write_text("lr: 1")
    with pytest.raises(InputError, match=r"holds config\.yaml, but no checkpoint"):
        build(output_dir=tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "lr: 1"


def test_a_wrong_or_damaged_checkpoint_is_named(build, tmp_path):
    algorithm, saved = build(), tmp_path / "saved"
    algorithm.save_to_path(saved)
    with pytest.raises(InputError, match="isn't a finished checkpoint"):
        algorithm.restore_from_path(tmp_path)
    with pytest.raises(InputError, match=r"another model.*mlp"):
        build(
            model_id=save_tiny_model(tmp_path / "m", intermediate_size=8, tie_word_embeddings=True)
        ).restore_from_path(saved)
    next(saved.rglob("*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        algorithm.restore_from_path(saved)
    (saved / "checkpoint.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        algorithm.restore_from_path(saved)


def test_pruning_deletes_only_checkpoints_that_the_run_wrote(build, tmp_path):
    shared = tmp_path / "shared"
    for name in ("2024/taxes.txt", "202401/notes.txt", "000009", "000001/tensors-old/keep.txt"):
        (shared / name).parent.mkdir(parents=True, exist_ok=True)
        (shared / name).write_text("mine")
    (shared / "202402").mkdir()
    before = snapshot(shared)
    keys = {"checkpoint_dir": shared, "checkpoint_interval": 1, "save_total_limit": 1}
    algorithm = build(output_dir=tmp_path / "run", **keys)
    train(algorithm, 3)
    algorithm.stop()
    assert {p: data for p, data in snapshot(shared).items() if "000003" not in p.parts} == before
    assert [(shared / name).exists() for name in ("202402", "000002", "000003")] == [1, 0, 1]


def test_two_runs_cannot_share_a_checkpoint_dir_but_one_may_move(build, tmp_path):
    keys = {"checkpoint_dir": tmp_path / "shared", "checkpoint_interval": 1}
    first = build(output_dir=tmp_path / "first", **keys)
    with pytest.raises(InputError, match="checkpoint_dir: another run is writing"):
        build(output_dir=tmp_path / "second", **keys)
    train(first, 2)
    first.stop()
    with pytest.raises(InputError, match=r"holds the checkpoints of the run in .*first"):
        build(output_dir=tmp_path / "second", lr=0.5, **keys)
    (tmp_path / "first").rename(tmp_path / "moved")
    assert train(build(output_dir=tmp_path / "moved", **keys), 2)[-1]["training_iteration"] == 4


def test_a_run_that_no_lock_kept_out_stops_before_it_overwrites_or_prunes(build, tmp_path):
    first = build(output_dir=tmp_path / "first", checkpoint_interval=1)
    keys = {"checkpoint_dir": tmp_path / "first" / "checkpoints", "checkpoint_interval": 1}
    second = build(output_dir=tmp_path / "second", **keys)
    train(first, 1)
    before = snapshot(tmp_path / "first" / "checkpoints" / "000001")
    for call in (second.train, second.stop):
        with pytest.raises(InputError, match="holds the checkpoints of the run in"):
            call()
    assert snapshot(tmp_path / "first" / "checkpoints" / "000001") == before


def test_a_users_files_among_the_rollouts_outlive_resuming(build, tmp_path):
    first = build(output_dir=tmp_path)
    train(first, 1)
    first.stop()
    (tmp_path / "rollouts" / "2024-notes.jsonl").write_text("mine")
    train(build(output_dir=tmp_path), 1)
    assert (tmp_path / "rollouts" / "2024-notes.jsonl").read_text() == "mine"
