"""The RLlib Learner: one rank of the update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from ray.exceptions import RayError
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.

from env_runners.records import TokenPath
from learner.core import scoring
from learner.core.batch_to_device import to_device
from learner.core.metric_accumulator import MetricAccumulator, Stats
from learner.core.micro_batch_runner import ForwardPasses, MicroBatchRunner
from learner.core.objective.logprob_gaps import Gaps
from learner.core.samples import Likelihoods, MicroBatch
from learner.core.update import RankBatch, Update
from learner.records import LearnerAssignment
from learner.worker.checkpointing import CheckpointingMixin
from learner.worker.cpu_heap import keep_freed_memory
from learner.worker.learner_assignment import probe_sample, rank_batch_of
from learner.worker.weight_streaming import WeightStreamingMixin
from rewards.base.errors import InputError

STATS = "stats"  # the key of the update's sums and counts among this learner's metrics


class LossError(InputError):
    """The user's own loss failed on some rank. All ranks raise it at the same point."""


class GRPOLearner(CheckpointingMixin, WeightStreamingMixin):
    """Fetches its share of a batch and trains on it. `BaseLearner` makes model and optimizer."""

    def build(self) -> None:
        set_num_threads(self.spec.threads)
        super().build()
        if self._device.type == "cpu":
            keep_freed_memory()
        self._received: list[RankBatch] = []
        # Not RLlib's `_weights_seq_no`, by which `set_state` would pass over older weights.
        self._version: int | None = None

    def receive(self, assignment: LearnerAssignment) -> str | None:
        """Fetches the assigned groups. Returns the reason if that fails."""
        try:
            self._received = [rank_batch_of(assignment, self.spec.encoder)]
        except RayError as error:
            return str(error)
        return None

    def update_received(
        self, check: Callable[[Gaps], None], probes: Mapping[int, Sequence[TokenPath]] | None
    ) -> dict[str, Any]:
        batch = self._received.pop()._replace(check=check)
        if probes is not None:
            samples = {slot: [*map(probe_sample, paths)] for slot, paths in probes.items()}
            batch = batch._replace(probes=samples)
        return self.update(batch)

    def update(self, batch: RankBatch) -> dict[str, Any]:
        """Trains on a batch, and returns the metrics. RLlib's own can't accumulate gradients."""

        def advance(*_: object) -> None:
            self._version = batch.version + 1

        self._version, self._accumulator = batch.version, MetricAccumulator()
        self._loss_error: InputError | None = None
        if batch.version == self.spec.warm_up > 0:
            self._end_warm_up()
        self.before_gradient_based_update(timesteps={})
        runner = self._runner(self._accumulator)
        with self._using_gpu(), self.optimizer.register_step_pre_hook(advance):
            self.ranks.agree_on_oom(self.optimizer.onload)
            Update(runner, self.optimizer, self.spec.settings.grad_clip).run(batch)
        advance()  # even if every step was skipped
        self.after_gradient_based_update(timesteps={})
        # Sums and counts, since RLlib's means weigh all ranks alike and hide NaNs.
        return self.metrics.reduce() | {STATS: self._accumulator.summaries()}

    def _end_warm_up(self) -> None:
        """Starts Adam afresh, and the reference from these weights. Doing it twice is harmless."""
        self.optimizer.reset()
        self.own_module.move_reference()

    def compare_with_teacher(self) -> dict[str, Stats]:
        """Measures the KL from the teacher on the received batch, without training."""
        runner = self._runner(MetricAccumulator())
        with self._using_gpu():
            scoring.compare_with_teacher(runner, self._received.pop().minibatches[0])
        return runner.accumulator.summaries()

    def version(self) -> int | None:
        """The weights' version. It advances as soon as an update changes a weight."""
        return self._version

    def _runner(self, accumulator: MetricAccumulator) -> MicroBatchRunner:
        module, stops = self.own_module, self.spec.objective.stop_tokens
        passes = ForwardPasses(
            self._place,
            self._train,
            module.reference if self.spec.settings.beta else None,
            module.teacher,
            stops,
            self._raise_loss_error,
            own_teacher=module.reference if self.spec.settings.teaches_itself else None,
        )
        return MicroBatchRunner(module.policy, passes, accumulator, self._backoff, self.ranks)

    def _place(self, batch: MicroBatch) -> MicroBatch:
        data = TrainingData(batch=SampleBatch(batch))
        return self._make_batch_if_necessary(data)[DEFAULT_MODULE_ID]

    def _make_batch_if_necessary(self, training_data: TrainingData) -> MultiAgentBatch:
        """RLlib's device check, by `rewards` alone: the stock one walks every observation."""
        batch = training_data.batch.as_multi_agent()
        if (moved := to_device(batch[DEFAULT_MODULE_ID], self._device)) is batch[DEFAULT_MODULE_ID]:
            return batch
        # A SampleBatch takes its length from its first column.
        return SampleBatch({"rewards": moved["rewards"], **moved}).as_multi_agent()

    def _train(self, micro_batch: MicroBatch) -> tuple[Likelihoods, torch.Tensor]:
        batch = {DEFAULT_MODULE_ID: micro_batch}
        outputs = self.module.forward_train(batch)
        losses = self.compute_losses(fwd_out=outputs, batch=batch)
        return outputs[DEFAULT_MODULE_ID], losses[DEFAULT_MODULE_ID]

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: MicroBatch, fwd_out: Likelihoods
    ) -> torch.Tensor:
        try:
            return self.spec.objective(fwd_out, batch, self._accumulator)
        except InputError as error:  # The pass goes on, or other ranks would wait in it for ever.
            self._loss_error = self._loss_error or error
            return 0.0 * fwd_out.logprobs.sum()

    def _raise_loss_error(self) -> None:
        own, self._loss_error = self._loss_error, None
        if any(self.ranks.all_max(own is not None)):
            raise LossError(next(filter(None, self.ranks.gather(own and str(own))))) from own
