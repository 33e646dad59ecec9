"""Tells the user when a run isn't learning what they think it is, and which key to change."""

from collections import Counter
from collections.abc import Mapping

from env_runners.group_summary import GroupSummary
from learner.core.metrics import REROUTED
from learner.monitoring.health_checks import (
    FIRST,
    LATEST,
    SOLVED,
    early_end_cause,
    has_risen_to_pass,
    health_warnings,
)
from learner.monitoring.logs import logger
from learner.records import TrainBatch
from learner.settings.validation import Settings

GROUPS_TO_JUDGE_VARIANCE = 16
FAILURE_RULE = "score 0, or their group's lowest reward if that is negative"


class Diagnoses:
    """Logs warnings about a run, each only once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._groups: Counter[tuple[str, str]] = Counter()  # by part and reward function
        self._varied: set[tuple[str, str]] = set()
        self._history: list[Mapping[str, float]] = []

    def say(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._logged:
            self._logged.add(topic or message)
            (logger.info if topic == SOLVED else logger.warning)(message)

    def relay_notes(self, groups: list[GroupSummary]) -> None:
        for group in groups:
            for note in group.scores.notes:
                self.say(note, note.partition("\n")[0])
            if group.env_failure:
                counted = f"Such episodes {FAILURE_RULE}; see episodes/failed."
                self.say(f"{group.env_failure}\n{counted}", f"failed episode {group.part}")

    def check_coverage(
        self, key: str, metrics: Mapping[str, float], sampled: list[GroupSummary], step: int
    ) -> None:
        """Warns of an evaluation's completions that failed, and prompts that got no real score."""
        of = f"of {metrics['prompts']} prompts"
        if failed := sum(len(group.failed) for group in sampled):
            self.say(
                f"{key}: {failed} of {sum(len(group.rewards) for group in sampled)} completions "
                f"failed at iteration {step}. They never pass, and {FAILURE_RULE}."
            )
        if count := metrics["prompts/too_long"]:
            self.say(
                f"{key}: {count} {of} are longer than max_prompt_length. They score 0, and never "
                "pass. Raise it, or lower max_completion_length if the model's context is full."
            )
        if count := metrics["prompts/unscored"]:
            self.say(
                f"{key}: {count} {of} got only None, so the score leaves them out; see "
                "prompts/unscored. For a wrong answer, return 0.",
                f"unscored {key}",
            )

    def check_routing(self, metrics: Mapping[str, float]) -> None:
        if "entropy" in metrics and REROUTED not in metrics:
            self.say(
                "Routing isn't replayed, so rounding may send a token to other experts in the "
                "learner than in the engine. That needs a router that picks with topk and, under "
                "vLLM, Triton and prefix caching."
            )

    def observe(self, batch: TrainBatch, metrics: Mapping[str, float], settings: Settings) -> None:
        """Checks a finished iteration."""
        if metrics.get("skipped_steps"):
            self.say(
                "A gradient wasn't finite, so its step was skipped. skipped_steps counts them."
            )
        if not (groups := batch.summaries):
            return
        self.relay_notes(groups + batch.screens)
        self._history.append(metrics)
        del self._history[FIRST:-LATEST]
        for topic, message in health_warnings(self._history, dict(settings)).items():
            self.say(message, topic)
        for group in groups:
            for name in group.scores.by_function:
                self._groups[group.part, name] += len(group.rewards) > 1
                if group.varies(name):
                    self._varied.add((group.part, name))
        for (part, name), count in self._groups.items():
            if count >= GROUPS_TO_JUDGE_VARIANCE and (part, name) not in self._varied:
                where = f" of {part}" if settings.mixture else ""
                self.say(
                    f"The score of reward {name} has never varied within a group{where}, so it "
                    "teaches nothing. Look at what it is given in rollouts/."
                )
        if not settings.has_teacher:
            self._check_signal(metrics, settings)
        if settings.mask_truncated_completions and metrics["completions/clipped_ratio"] == 1:
            self.say(
                "In one iteration every completion was truncated, and mask_truncated_completions "
                "left nothing to train. Raise max_completion_length."
            )
        if metrics["prompts/too_long"]:
            self.say(
                "Some prompts are longer than max_prompt_length, and are passed over. The metric "
                "prompts/too_long counts them."
            )

    def _check_signal(self, metrics: Mapping[str, float], settings: Settings) -> None:
        cause = early_end_cause([metrics])
        if "reward" not in metrics:
            self.say("In one iteration no episode got a reward. Return a number, or set rewards.")
        solved = has_risen_to_pass(self._history, metrics.get("reward"), dict(settings))
        if metrics["frac_reward_zero_std"] == 1 and not solved:
            usual = (
                "If that is common, raise num_generations or temperature, or set "
                "prompt_selection: adaptive."
            )
            self.say(
                "In one iteration every group's rewards were all equal, so it taught nothing. "
                + (cause or usual)
            )
