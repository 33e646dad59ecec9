"""`Plan`: everything that is read and checked before a model loads or an actor starts."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from env_runners.records import Task
from learner.core.objective.losses import Objective
from learner.data.demonstrations import Demonstrations
from learner.data.held_out import Overlap
from learner.data.mixture import Mixture
from learner.data.task_stream import TaskSource
from learner.models import lora
from learner.models.identity import Commits
from learner.models.model_info import ModelSource, inspect_model, need_bitsandbytes
from learner.models.teacher import check_sight, inspect_teacher
from learner.monitoring import trackers
from learner.monitoring.logs import activity, logger
from learner.plan import demonstrations, fingerprints
from learner.plan.best_metric import BestMetric
from learner.plan.context_sizes import check_context_size
from learner.plan.hints import check_hints
from learner.plan.memory_estimate import Workload
from learner.plan.objective import objective_of
from learner.plan.task_parts import TaskPart, checked_rewards, within
from learner.settings.validation import Settings
from rewards.base.errors import InputError

# What `auto` means, in full and with LoRA.
AUTO_RATES = {"lr": (1e-6, 1e-4), "demonstration_lr": (2e-5, 2e-4)}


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
        if training:
            demonstrations.check_keys(settings)
        commits, rewards, parts = Commits(known), {}, {}
        for name, (_, keys) in given.items():
            with within(name, mixed):
                rewards[name] = checked_rewards(keys, training, commits)
        has_rows = any(keys.dataset is not None for _, keys in given.values())
        if training and not has_rows and settings.iterations is None:
            remedy = " To train on the demonstrations alone, set it to 0."
            raise InputError(
                "iterations isn't set, and without a dataset it has no default."
                + remedy * (settings.demonstrations is not None)
            )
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
        auto = (k for k in AUTO_RATES if getattr(settings, k) == "auto" and settings.uses(k))
        rates = {key: AUTO_RATES[key][bool(model.spec.lora)] for key in auto}
        settings = settings.model_copy(update=rates)
        context = min(model.context, (teacher or model).context)
        for name, (weight, keys) in given.items():
            with within(name, mixed):
                parts[name] = part = TaskPart.of(
                    name, mixed, weight, keys, rewards[name], model.chats[name], context
                )
                # Reading these checks them.
                _ = part.evaluation, training and keys.has_tasks and part.training
        plan = cls(settings, model, parts, training, dict(commits), teacher)
        _ = training and (plan.iterations, plan.objective, plan.best_metric)
        if training and settings.context_parallel_size != "auto":
            check_context_size(plan.workload)
        if training and settings.teacher_hint and settings.iterations != 0:
            check_hints(settings.teacher_hint, plan.training.sources.values())
        for level, message in plan.data_notes():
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
        longest = max(longest, int(self.demonstrations.lengths.max()) if self.demonstrations else 0)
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
        possible |= bool(self.demonstrations and self.demonstrations.rows.has_images)
        return possible and self.model.chat.vision is not None

    @cached_property
    def training(self) -> Mixture:
        sources = {
            name: replace(part.training, skipped=self.overlap.skipped[name])
            for name, part in self.parts.items()
            if part.settings.has_tasks
        }
        weights = {name: self.parts[name].weight for name in sources}
        return Mixture(sources, weights if self.settings.mixture else {})

    @cached_property
    def overlap(self) -> Overlap:
        parts = self.parts if self.trains else {}
        training = {name: part.training for name, part in parts.items() if part.settings.has_tasks}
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

    @cached_property
    def demonstrations(self) -> Demonstrations | None:
        if not self.trains or self.settings.demonstrations is None:
            return None
        return demonstrations.load(self.settings, self.model.chat, self.context, self.evaluation)

    def data_notes(self) -> Iterator[tuple[int, str]]:
        """Yields a log level and a message for each kind of row that is passed over."""
        yield from self._overlap_notes()
        if self.demonstrations:
            yield from demonstrations.notes(self.demonstrations, self.settings)

    def _overlap_notes(self) -> Iterator[tuple[int, str]]:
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
        every = self.settings.evaluation_interval
        ends_phase = iteration in (self.warm_up, self.iterations)
        regular = bool(every and iteration % every == 0)
        return regular or (ends_phase and self.settings.evaluates_at_end)

    @cached_property
    def contents(self) -> dict[str, Any]:
        own = fingerprints.fixed_contents(self.settings, self.model, self.teacher, self.parts)
        return own | {"demonstrations": self.demonstrations and self.demonstrations.fingerprint}

    @cached_property
    def measures(self) -> dict[str, Any]:
        return fingerprints.measures(self.parts)

    @cached_property
    def best_metric(self) -> BestMetric | None:
        wanted = self.settings.metric_for_best_model
        return BestMetric.of(self.settings, self.parts, self.evaluation) if wanted else None

    @property
    def warm_up(self) -> int:
        """How many iterations train on demonstrations alone, before the first that samples."""
        return self.demonstrations.warm_up if self.demonstrations else 0

    @cached_property
    def policy_iterations(self) -> int:
        """The key `iterations`, or else one pass over the data."""
        if (given := self.settings.iterations) is not None:
            return given
        return -(-self.training.one_pass // self.settings.prompts_per_iteration)

    @property
    def iterations(self) -> int:
        return self.warm_up + self.policy_iterations

    def at_iteration(self, task: Task, finished: int) -> Task:
        """Tells a task's reward functions how far training has come, not counting the warm-up."""
        total = self.policy_iterations if self.trains else 0
        return replace(task, step=max(0, finished - self.warm_up), max_steps=total)

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.settings)
