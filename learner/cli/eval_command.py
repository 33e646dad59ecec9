"""`cohort eval`: scores a config's model or a run's, and stores the rollouts."""

import json
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from learner.cli.export import export, last_checkpoint
from learner.cli.terminal import Terminal
from learner.cli.train_command import LIBRARY_LOGS
from learner.config import GRPOConfig
from learner.driver import evaluation, rollout_entries
from learner.driver.actor_lifecycle import Workers
from learner.driver.rollout_writer import RolloutWriter
from learner.monitoring.diagnoses import Diagnoses
from learner.monitoring.logs import logger
from learner.plan.plan import Plan
from learner.settings.validation import KEYS, Settings
from learner.storage import migration
from learner.storage.configs import read_config
from learner.storage.folder import Folder
from learner.storage.run_files import (
    CONFIG,
    EVALUATIONS,
    METRICS,
    MODEL,
    ROLLOUTS,
    is_run,
    json_line,
    read_stamp,
)
from learner.storage.run_folder import write_config
from rewards.base.errors import InputError

NO_LEARNERS = {"num_learners": 0, "num_gpus_per_learner": 0, "parallelism": "auto"}
NO_LEARNERS |= {"context_parallel_size": "auto"}
NO_UPDATES = {"weight_transport": "object_store", "share_gpus": False, "max_staleness": 0}
# A saved model has the effect of these in its weights.
MERGED = ("lora_rank", "lora_alpha", "lora_target_modules", "load_in_4bit", "model_revision")
# A run may have had these from Python, and an evaluation does without them.
FOR_TRAINING = ("loss_type", "advantage_fn", *(k for k in KEYS if k.startswith("demonstration")))


def evaluate_run(terminal: Terminal, run: Path, given: dict[str, Any]) -> None:
    """Scores a run's last model, with the run's own keys but for those `given`."""
    if not is_run(run):
        raise InputError(f"{run} isn't a run's output_dir. Name one, or a config file.")
    checkpoint, stamp = last_checkpoint(str(run)), read_stamp(run / MODEL)
    stored: dict[str, Any] = read_config(run / CONFIG) | {"output_dir": str(run.absolute())}
    if checkpoint:
        trained = checkpoint.settings_with_templates()
        stored["chat_template"] = trained["chat_template"]
        for name, keys in trained["mixture"].items():
            stored["mixture"][name] |= {key: keys[key] for key in keys.keys() & {"chat_template"}}
    unused = (*FOR_TRAINING, *["dataset"] * (stored["eval_dataset"] is not None))
    stored = {key: value for key, value in stored.items() if key not in unused}
    with tempfile.TemporaryDirectory(prefix="cohort-model-") as scratch:
        model = run / MODEL
        current = migration.holds_policy(stamp) and (
            checkpoint is None or checkpoint.progress.iteration == stamp["iteration"]
        )
        if not current and "model_id" not in given:
            keys = {key: given[key] for key in given.keys() & {"precision"}}
            export(str(run), model := Path(scratch), False, keys)
        evaluate(terminal, stored | {"model_id": str(model.absolute())}, given)


def evaluate(terminal: Terminal, values: dict[str, Any], given: dict[str, Any]) -> None:
    """Scores a config's model. It starts no learners, so a model too large to train here works."""
    model = (values | given).get("model_id")
    if stamp := read_stamp(Path(model)) if model else {}:
        values = {key: value for key, value in values.items() if key not in MERGED}
        if values.get("precision", "auto") == "auto":
            values["precision"] = stamp.get("precision", "auto")
    config = GRPOConfig().update_from_dict(values | given | LIBRARY_LOGS | NO_LEARNERS | NO_UPDATES)
    plan, iteration = Plan.of(config.settings(), training=False), stamp.get("iteration", 0)
    folder = _new_folder(plan.settings, named="output_dir" in given)
    with terminal.bar(), closing(Workers(config, plan)) as workers:
        workers.start_runners()
        workers.send_weights(0)
        metrics, sets = evaluation.evaluate(plan, workers.dispatcher, Diagnoses(), iteration)
        if folder:
            write_config(folder, plan.settings)
            line = {f"evaluation/{key}": value for key, value in metrics.items()}
            Folder.at(folder).write(METRICS, json_line({"training_iteration": iteration} | line))
            with closing(RolloutWriter(folder / ROLLOUTS)) as writer:
                entries = rollout_entries.of_evaluation(plan, sets)
                writer.write(f"{iteration:06}-evaluation.jsonl", entries)
            logger.info(f"The rollouts are in {folder / ROLLOUTS}")
    terminal.write(json.dumps(metrics, indent=2))


def _new_folder(settings: Settings, named: bool) -> Path | None:
    """Creates the results' folder: an `output_dir` given to this command, or one in the run's."""
    if settings.output_dir is None:
        return None
    path = Path(settings.output_dir)
    if not named or any((path / name).exists() for name in (CONFIG, METRICS, ROLLOUTS)):
        numbered = (path / EVALUATIONS / str(number) for number in count(1))
        path = next(free for free in numbered if not free.exists())
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"output_dir: can't write to {path}: {error.strerror}. Choose another, or null."
        ) from None
    return path
