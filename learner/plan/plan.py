"""`Plan`: everything that is read and checked before a model loads or an actor starts."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from learner.core.objective.losses import Objective
from learner.data.held_out import Overlap
from learner.data.mixture import Mixture
from learner.data.task_stream import TaskSource
from learner.models import lora
from learner.models.identity import Commits
from learner.models.model_info import ModelSource, inspect_model, need_bitsandbytes
from learner.models.teacher import check_sight, inspect_teacher
from learner.monitoring import trackers
from learner.monitoring.logs import activity, logger
from learner.plan import fingerprints
from learner.plan.best_metric import BestMetric
from learner.plan.memory_estimate import Workload
from learner.plan.objective import objective_of
from learner.plan.task_parts import TaskPart, checked_rewards, within
from learner.settings.validation import Settings
from rewards.base.errors import InputError

FULL_LR, LORA_LR = 1e-6, 1e-4


@dataclass(frozen=True)
class Plan:
    settings: Settings
    model: ModelSource
    parts: dict[str, TaskPart]
    trains: bool
    commits: dict[str, str]
    teacher: ModelSource | None = None

    @classmethod
    def of(
        cls, settings: Settings, training: bool = True, known: Mapping[str, str] | None = None
    ) -> "Plan":
        """Reads and checks the model's config and the data. `known` pins the Hub's commits."""
        activity.info("reading the model's config and the data")
        given, mixed = settings.parts(), bool(settings.mixture)
        if not training and not settings.can_evaluate:
            raise InputError("eval_dataset isn't set. Give a file, a folder or a Hub id.")
        commits, rewards, parts = Commits(known), {}, {}
        for name, (_, keys) in given.items():
            with within(name, mixed):
                rewards[name] = checked_rewards(keys, training, commits)
        has_rows = any(keys.dataset is not None for _, keys in given.values())
        if training and not has_rows and settings.iterations is None:
            raise InputError("iterations isn't set, and without a dataset it has no default.")
        if training and (settings.top_k == 1 or settings.min_p == 1):
            raise InputError(
                f"{'top_k' if settings.top_k == 1 else 'min_p'} is 1, which leaves one token to "
                "choose from, so nothing can be learned. Leave it out. Evaluation is greedy "
                "without it."
            )
        if training and settings.optim == "adamw_8bit":
            need_bitsandbytes("optim: adamw_8bit")
        trackers.check_installed(settings.report_to if training else ())
        model, teacher, note = inspect_model(settings, commits), None, None
        if training and settings.teacher_model_id:
            teacher, note = inspect_teacher(settings, model, commits)
        if settings.lr == "auto":
            settings = settings.model_copy(update={"lr": LORA_LR if model.spec.lora else FULL_LR})
        context = min(model.context, (teacher or model).context)
        for name, (weight, keys) in given.items():
            with within(name, mixed):
                parts[name] = part = TaskPart.of(
                    name, mixed, weight, keys, rewards[name], model.chats[name], context
                )
                _ = part.evaluation, training and part.training  # Reading these checks them.
        plan = cls(settings, model, parts, training, dict(commits), teacher)
        _ = training and (plan.iterations, plan.objective, plan.best_metric)
        for level, message in plan.overlap_notes():
            logger.log(level, message)
        if teacher and plan.has_images:
            check_sight(teacher, model)
        rewarded = any(keys.is_rewarded for _, keys in given.values())
        if training and rewarded and settings.num_generations == 1 and not settings.advantage_fn:
            logger.warning("With num_generations: 1, rewards are reported but teach nothing.")
        for warning in filter(None, [note, *settings.ignored()]):
            logger.warning(warning)
        if training and model.spec.lora and (frozen := lora.left_out(model.skeleton)):
            logger.info(f"LoRA leaves out {', '.join(frozen)}.")
        return plan

    @property
    def context(self) -> int:
        return max(part.context for part in self.parts.values())

    @property
    def workload(self) -> Workload:
        """The input to the estimates. It omits observations, which the OOM backoff covers."""
        settings, model = self.settings, self.model
        lengths = (part.lengths(self.trains) for part in self.parts.values())
        prompt, longest = max(lengths, key=lambda pair: pair[1])
        vllm = settings.engine == "vllm" or (settings.engine == "auto" and bool(find_spec("vllm")))
        teacher = self.teacher.shape if self.teacher else None
        return Workload(
            settings, model.spec, model.shape, self.context, prompt, longest, vllm, teacher
        )

    @property
    def has_images(self) -> bool:
        """Whether a dataset, an env or an agent may show the model an image."""
        sources = [*self.evaluation.values()]
        sources += self.training.sources.values() if self.trains else ()
        possible = any(source.rows.has_images or not source.shown for source in sources)
        return possible and self.model.chat.vision is not None

    @cached_property
    def training(self) -> Mixture:
        sources = {
            name: replace(part.training, skipped=self.overlap.skipped[name])
            for name, part in self.parts.items()
        }
        weights = {name: part.weight for name, part in self.parts.items()}
        return Mixture(sources, weights if self.settings.mixture else {})

    @cached_property
    def overlap(self) -> Overlap:
        training = {name: part.training for name, part in self.parts.items() if self.trains}
        sets = self.evaluation
        limits = {name: self.parts[sets[name].part].settings.max_eval_prompts for name in sets}
        return Overlap.of(training, sets if self.trains else {}, limits)

    def overlap_metrics(self, untrained: Mapping[str, Iterable[int]]) -> dict[str, int]:
        """For each held-out set, counts the evaluated prompts that the training rows have too."""
        return {
            f"{name}/{key}".lstrip("/"): count
            for name in self.evaluation
            for key, count in self.overlap.counts(name, untrained).items()
        }

    def overlap_notes(self) -> Iterator[tuple[int, str]]:
        """Yields a log level and a message for each held-out set that has training prompts."""
        for name, source in self.evaluation.items():
            shared, trained = self.overlap.counts(name, self.overlap.skipped).values()
            where = f"mixture: {source.part}: " * self.parts[source.part].mixed
            found = f"{where}{source.key}: {shared:,} of the prompts to evaluate are in dataset too"
            if trained:
                harm = f"So {trained:,} are trained on, and the scores aren't held out."
                remedy = "Give eval_dataset rows of its own."
                yield logging.WARNING, f"{found}, which has no others. {harm} {remedy}"
            elif shared:
                yield logging.INFO, f"{found}. Training skips them."

    @cached_property
    def evaluation(self) -> dict[str, TaskSource]:
        """The held-out sets, by the prefix of their metrics. A single set's is empty."""
        return {
            "/".join(filter(None, [f"mixture/{part.name}" * part.mixed, name])): source
            for part in self.parts.values()
            for name, source in part.evaluation.items()
        }

    def evaluates_after(self, iteration: int) -> bool:
        every, last = self.settings.evaluation_interval, iteration == self.iterations
        return bool(every and iteration % every == 0) or (last and self.settings.evaluates_at_end)

    @cached_property
    def contents(self) -> dict[str, Any]:
        return fingerprints.fixed_contents(self.settings, self.model, self.teacher, self.parts)

    @cached_property
    def measures(self) -> dict[str, Any]:
        return fingerprints.measures(self.parts)

    @cached_property
    def best_metric(self) -> BestMetric | None:
        wanted = self.settings.metric_for_best_model
        return BestMetric.of(self.settings, self.parts, self.evaluation) if wanted else None

    @cached_property
    def iterations(self) -> int:
        """The run's length: the key of that name, or else one pass over the data."""
        settings = self.settings
        return settings.iterations or -(-self.training.one_pass // settings.prompts_per_iteration)

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.settings)
