"""Writes a run's models: `model/`, `adapter/`, `best/`, and any that the user asks for."""

from pathlib import Path
from typing import Any

from learner.driver.learner_group import GRPOLearnerGroup
from learner.models.stochastic_rounding import Precisions
from learner.monitoring.logs import activity, logger
from learner.plan.plan import Plan
from learner.storage import model_folder
from learner.storage.folder import Folder
from learner.storage.run_files import ADAPTER, BEST, MODEL, read_stamp


class ModelSaver:
    """Saves the policy rounded to `precision`, which is what the engines compute in."""

    def __init__(self, plan: Plan, precision: str) -> None:
        self._plan = plan
        self._precisions = Precisions.of(precision, plan.settings.save_precision)

    def save(self, folder: Folder, learners: GRPOLearnerGroup, **stamp: Any) -> None:
        activity.info("writing the model")
        chunks = learners.fetch(learners.merged(self._precisions))
        model_folder.write_model(folder, self._plan.model, chunks, self._precisions, **stamp)

    def save_last(self, run: Path, learners: GRPOLearnerGroup, iteration: int) -> None:
        if (model := self._plan.model).spec.lora:
            adapter = learners.fetch(learners.adapter())
            model_folder.write_adapter(Folder.at(run / ADAPTER), model, adapter)
        self.save(Folder.at(run / MODEL), learners, iteration=iteration)

    def save_if_best(
        self, run: Path, learners: GRPOLearnerGroup, iteration: int, evaluated: dict[str, float]
    ) -> None:
        """Saves to best/ if the score beats the one stored there, which outlasts any crash."""
        if (best_metric := self._plan.best_metric) is None:
            return
        score, best = best_metric.score(evaluated), read_stamp(path := run / BEST)
        if best and not best_metric.gave(best):
            kept = model_folder.set_aside(path)
            logger.warning(
                f"The model in best/ was scored in another way, so it has moved to {kept.name}/."
            )
        elif best and not best_metric.beats(score, best["score"]):
            return
        stamp = {"iteration": iteration, "score": score, "criterion": best_metric._asdict()}
        self.save(Folder.at(path), learners, **stamp)
        logger.info(f"Iteration {iteration} is now in best/: {best_metric.metric} {score:.3g}.")
