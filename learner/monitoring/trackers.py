"""`report_to`: sends metrics to TensorBoard, Weights & Biases and MLflow.

Ray's own loggers need a Tune trial, and its MLflow and W&B wrappers set process-wide state, so
each library's client is used. A tracker is a generator: it is sent iterations, then closed.
"""

import math
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from learner.monitoring.logs import logger
from rewards.base.errors import InputError
from rewards.base.secret_masker import hidden

CLOSE_TIMEOUT_S = 30.0
ID_FILE = "tracker_id"

Entry = tuple[int, dict[str, float]]
Tracker = Generator[None, Entry, None]


class Run(NamedTuple):
    folder: Path
    name: str
    settings: dict[str, Any]
    id: str  # the same after resuming
    earlier: Iterable[Mapping[str, Any]]  # the lines of metrics from before it resumed


def _safe_name(name: str) -> str:
    """Makes a name that TensorBoard and MLflow take: `pass@1` becomes `pass_at_1`."""
    parts = re.sub(r"[^\w./-]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _finite(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {k: float(v) for k, v in metrics.items() if isinstance(v, Real) and math.isfinite(v)}


def _tensorboard(run: Run) -> Tracker:
    from tensorboardX import SummaryWriter

    iteration, metrics = yield
    while True:
        # A new file whose purge_step hides whatever was logged from that iteration on.
        path, suffix = str(run.folder / "tensorboard"), f".{time.time_ns()}"
        with closing(SummaryWriter(path, purge_step=iteration, filename_suffix=suffix)) as writer:
            last = iteration - 1
            while iteration > last:
                for name, value in metrics.items():
                    writer.add_scalar(_safe_name(name), value, iteration)
                writer.flush()
                last = iteration
                iteration, metrics = yield


def _wandb(run: Run) -> Tracker:
    import wandb

    offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
    if not offline and not wandb.login(prompt=False, verify=False):
        raise RuntimeError("not logged in. Set WANDB_API_KEY, or WANDB_MODE=offline")
    folder = Path(os.environ.get("WANDB_DIR", run.folder))
    # Offline, W&B can't resume, and a second record's steps would clash with the first's when both
    # are synced. So the new one has all the run's lines, and takes the old one's place.
    for old in folder.glob(f"wandb/offline-run-*-{run.id}") if offline else ():
        shutil.rmtree(old)
    # W&B's metadata has the command line, where a KEY=VALUE may hold a secret.
    shows_secret = any(hidden(argument) != argument for argument in sys.argv)
    tracked = wandb.init(
        id=os.environ.get("WANDB_RUN_ID", run.id),
        name=os.environ.get("WANDB_NAME", run.name),
        project=os.environ.get("WANDB_PROJECT", "cohort"),
        dir=folder,
        resume=None if offline else "allow",
        reinit="create_new",
        settings=wandb.Settings(console="off", silent=True, x_disable_meta=shows_secret),
    )
    try:
        tracked.config.update(run.settings, allow_val_change=True)
        # W&B's own step can't go back, and would drop the iterations that a recovery repeats.
        tracked.define_metric("*", step_metric="training_iteration")
        for line in run.earlier if offline else ():
            tracked.log(_finite(line) | {"training_iteration": line["training_iteration"]})
        while True:
            iteration, metrics = yield
            tracked.log(metrics | {"training_iteration": iteration})
    finally:
        tracked.finish()


def _mlflow(run: Run) -> Tracker:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

    address = os.environ.get("MLFLOW_TRACKING_URI")
    client = MlflowClient(address or f"sqlite:///{run.folder.resolve() / 'mlflow.db'}")
    run_id = os.environ.get("MLFLOW_RUN_ID") or _mlflow_run(client, run)
    client.update_run(run_id, status="RUNNING")
    # A parameter can't change, so one that has since the run began becomes a tag.
    before = client.get_run(run_id).data.params
    now = {key: str(value)[:500] for key, value in run.settings.items()}
    params = [Param(key, value) for key, value in now.items() if key not in before]
    tags = [RunTag(key, value) for key, value in now.items() if before.get(key, value) != value]
    client.log_batch(run_id, params=params, tags=tags)
    try:
        while True:
            iteration, metrics = yield
            stamp = time.time_ns() // 10**6
            batch = [Metric(_safe_name(k)[:250], v, stamp, iteration) for k, v in metrics.items()]
            client.log_batch(run_id, metrics=batch)
    except GeneratorExit:
        client.set_terminated(run_id)


def _mlflow_run(client: Any, run: Run) -> str:
    if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "cohort")
        try:
            experiment = client.create_experiment(name)
        except Exception:  # looking first would race with the other trials of a sweep
            if (existing := client.get_experiment_by_name(name)) is None:
                raise
            experiment = existing.experiment_id
    earlier = client.search_runs([experiment], f"tags.cohort_id = '{run.id}'")
    if earlier:
        return earlier[0].info.run_id
    return client.create_run(experiment, tags={"cohort_id": run.id}, run_name=run.name).info.run_id


# A name in `report_to`, which is also its extra's: the module that it needs, and its tracker.
TRACKERS: dict[str, tuple[str, Callable[[Run], Tracker]]] = {
    "tensorboard": ("tensorboardX", _tensorboard),
    "wandb": ("wandb", _wandb),
    "mlflow": ("mlflow", _mlflow),
}


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        spec = find_spec(TRACKERS[name][0])
        if spec is None or spec.origin is None:  # a bare folder, such as the wandb/ of a past run
            raise InputError(
                f"report_to has {name}, which isn't installed. In Cohort's folder, run: "
                f"pip install '.[{name}]'"
            )


def _import_library(name: str) -> None:
    """Imports a tracker's library, before anything computes, since that sets variables.

    Each new thread of MKL reads the environment, and glibc can crash a read that overlaps a write.
    """
    library = import_module(TRACKERS[name][0])
    if name == "wandb":
        library.setup()  # Starts a local process, with a timeout of its own.


class Trackers:
    """Runs each tracker in a thread of its own, so that one that fails or hangs stops nothing."""

    def __init__(
        self,
        names: Sequence[str],
        folder: Path,
        run_name: str,
        settings: Mapping[str, Any],
        earlier: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        self._warned: set[str] = set()
        self._workers: dict[str, tuple[Thread, SimpleQueue[Entry | None]]] = {}
        if not names:
            return
        try:
            run = Run(folder, run_name, dict(settings), _stored_id(folder), earlier)
        except OSError as error:
            self._warn(", ".join(names), f"can't start ({error})")
            return
        for name in dict.fromkeys(names):
            with self._warning_of_failure(name):
                _import_library(name)
                queue: SimpleQueue[Entry | None] = SimpleQueue()
                thread = Thread(target=self._serve, args=(name, run, queue), name=name, daemon=True)
                self._workers[name] = thread, queue
        for thread, _ in self._workers.values():
            thread.start()

    def log(self, iteration: int, metrics: Mapping[str, float]) -> None:
        for _, queue in self._workers.values():
            queue.put((iteration, _finite(metrics)))

    def close(self) -> None:
        workers, self._workers = self._workers, {}
        for _, queue in workers.values():
            queue.put(None)
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        for name, (thread, _) in workers.items():
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self._warn(name, f"didn't finish within {CLOSE_TIMEOUT_S:g} s")

    def _serve(self, name: str, run: Run, queue: SimpleQueue[Entry | None]) -> None:
        entries = iter(queue.get, None)
        with self._warning_of_failure(name), closing(TRACKERS[name][1](run)) as tracker:
            next(tracker)
            for entry in entries:
                tracker.send(entry)
        for _ in entries:  # or they would pile up
            pass

    @contextmanager
    def _warning_of_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._warn(name, f"failed, and is off from here on ({type(error).__name__}: {error})")

    def _warn(self, name: str, what: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            logger.warning(f"report_to: {name} {what}. metrics.jsonl still has every metric.")


def _stored_id(folder: Path) -> str:
    path = folder / ID_FILE
    if not path.exists() or not path.stat().st_size:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(uuid.uuid4().hex)
    return path.read_text().strip()
