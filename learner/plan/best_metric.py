"""`metric_for_best_model`: the metric by which one evaluated model beats another."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from learner.data.task_stream import TaskSource
from learner.plan.fingerprints import measures
from learner.plan.task_parts import TaskPart
from learner.settings.validation import Settings
from rewards.base.errors import InputError, suggestion

NOT_A_CUSTOM_METRIC = r"eval(_|uation/).*|(.*/)?(loss|teacher_kl|pass@\d+|rewards/[^/]+/mean)"


def pass_ks(size: int) -> list[int]:
    """Returns each k of pass@k: the powers of two up to `size`, and `size`."""
    return sorted({size, *(2**power for power in range(size.bit_length()))})


def _scores(part: TaskPart) -> Iterator[str]:
    """Yields the built-in metrics that score a model on a part's held-out set."""
    if part.settings.is_rewarded:
        yield "reward"
        yield from (f"pass@{k}" for k in pass_ks(part.settings.num_generations_eval))
        yield from (f"rewards/{name}/mean" for name in part.reward_weights)
    if part.settings.teacher_judges_evaluation:
        yield "teacher_kl"


def _unknown_metric(metric: str, names: Iterable[str]) -> InputError:
    return InputError(
        f"metric_for_best_model is {metric!r}, but an evaluation has "
        f"{', '.join(names := list(names))}.{suggestion(metric, names)}"
    )


class BestMetric(NamedTuple):
    """The criterion for best/. Two scores are comparable only if all its fields are equal."""

    metric: str
    greater_is_better: bool
    measures: dict[str, Any]  # what is scored and how, by key

    @classmethod
    def of(
        cls, settings: Settings, parts: Mapping[str, TaskPart], sets: Mapping[str, TaskSource]
    ) -> "BestMetric":
        """Checks the metric's name. One unlike any built-in may be the user's, and passes."""
        metric = str(settings.metric_for_best_model)
        evaluated = {name: parts[source.part] for name, source in sets.items()}
        names = [f"{name}/{end}".lstrip("/") for name in sets for end in _scores(evaluated[name])]
        # A mixture has an overall reward only if each evaluated part has one.
        each = {f"mixture/{part.name}/reward" for part in evaluated.values()}
        names += ["reward"] if settings.mixture and each <= set(names) else []
        set_prefixes = tuple(f"{name}/".lstrip("/") for name in sets)
        if metric not in names and (
            not metric.startswith(set_prefixes)
            or re.fullmatch(NOT_A_CUSTOM_METRIC, metric)
            or difflib.get_close_matches(metric, names, cutoff=0.8)
        ):
            raise _unknown_metric(metric, names)
        greater = settings.greater_is_better
        if greater is None:
            greater = not metric.endswith(("loss", "kl"))
        counted = {
            key: value
            for key, value in measures(parts).items()
            if "pass@" in metric or not key.endswith(("pass_threshold", "pass_reward"))
        }
        return cls(metric, greater, counted)

    def score(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            raise _unknown_metric(self.metric, metrics)
        return metrics[self.metric]

    def gave(self, stamp: Mapping[str, Any]) -> bool:
        """Returns whether a saved model was scored by this criterion."""
        return bool(stamp.get("criterion") == self._asdict())

    def beats(self, score: float, best: float) -> bool:
        """Returns whether `score` is strictly better, so that a tie keeps the earlier model."""
        return score > best if self.greater_is_better else score < best
