"""What makes one evaluated model better than another."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from learner.data.tasks import TaskSource
from learner.plan.fingerprints import measures
from learner.plan.task_parts import TaskPart
from learner.settings.validation import Settings
from rewards.base.errors import InputError, suggestion


def pass_ks(size: int) -> list[int]:
    return sorted({size, *(2**power for power in range(size.bit_length()))})


def _certain(part: TaskPart) -> Iterator[str]:
    """Of an evaluation's metrics, the ones that tell how good a model is."""
    if part.settings.is_rewarded:
        yield "reward"
        yield from (f"pass@{k}" for k in pass_ks(part.settings.num_generations_eval))
        yield from (f"rewards/{name}/mean" for name in part.reward_weights)
    if part.settings.teacher_model_id:
        yield "teacher_kl"


def _absent(metric: str, names: Iterable[str]) -> InputError:
    return InputError(
        f"metric_for_best_model is {metric!r}, but an evaluation has "
        f"{', '.join(names := list(names))}.{suggestion(metric, names)}"
    )


class BestMetric(NamedTuple):
    """Scores can be compared only if all of this is the same."""

    metric: str
    greater_is_better: bool
    measures: dict[str, Any]  # what is scored and how, by key

    @classmethod
    def of(
        cls, settings: Settings, parts: Mapping[str, TaskPart], sets: Mapping[str, TaskSource]
    ) -> "BestMetric":
        """A name that is nothing like a built-in one may be the user's own, which shows later."""
        given, own = (
            str(settings.metric_for_best_model),
            {n: parts[s.part] for n, s in sets.items()},
        )
        names = [f"{name}/{end}".lstrip("/") for name in sets for end in _certain(own[name])]
        # A mixture's overall reward takes one from each part that is evaluated.
        each = {f"mixture/{part.name}/reward" for part in own.values()}
        names += ["reward"] if settings.mixture and each <= set(names) else []
        # TRL's prefix, and that of metrics.jsonl
        metric = given if given in names else re.sub(r"^eval(_|uation/)", "", given)
        inside = (f"{name}/".lstrip("/") for name in sets)
        if metric not in names and (
            not metric.startswith(tuple(inside))
            or re.fullmatch(r"(.*/)?(loss|teacher_kl|pass@\d+|rewards/[^/]+/mean)", metric)
            or difflib.get_close_matches(metric, names, cutoff=0.8)
        ):
            raise _absent(given, names)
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
            raise _absent(self.metric, metrics)
        return metrics[self.metric]

    def gave(self, stamp: Mapping[str, Any]) -> bool:
        """Whether a saved model's score is by this criterion."""
        return bool(stamp.get("criterion") == self._asdict())

    def beats(self, score: float, best: float) -> bool:
        """Of equals, the earlier stays."""
        return score > best if self.greater_is_better else score < best
