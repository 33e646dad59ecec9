"""The RLlib Learner: one rank of the update."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.exceptions import RayError
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.train._internal.utils import get_address_and_port
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.

from env_runners.quiet_logging import quiet_libraries
from env_runners.records import TokenPath
from env_runners.weight_sync import ipc, nccl
from env_runners.weight_sync.chunks import Chunk, chunked
from env_runners.weight_sync.pinned_copies import downloaded
from learner.core.device_check import to_device
from learner.core.metric_accumulator import MetricAccumulator, Stats
from learner.core.objective.logprob_gaps import Gaps
from learner.core.oom_backoff import OomBackoff
from learner.core.optim.adam import Adam
from learner.core.parallel.data_parallel import DataParallel
from learner.core.parallel.fsdp import FullySharded
from learner.core.samples import Likelihoods, MicroBatch, Sample
from learner.core.update import ForwardPasses, RankBatch, Update
from learner.models import tensor_streams
from learner.records import LearnerAssignment, LearnerInfo, LearnerSpec
from learner.storage.checkpoints import Checkpoint, PendingCheckpoint
from learner.storage.tensor_files import CorruptCheckpoint
from learner.worker.checkpoint_saver import Saver
from learner.worker.frozen_offload import FrozenOffload
from learner.worker.ipc_sender import IpcSender
from learner.worker.learner_assignment import rank_batch_of
from learner.worker.module import GRPOModule
from learner.worker.network import bind_gloo_to_node_address
from rewards.base.errors import InputError

STATS = "tallies"  # where the update's sums and counts are among this learner's metrics


class LossError(InputError):
    """The user's own loss failed on some rank. All ranks raise it at the same point."""


def _probe_sample(path: TokenPath) -> Sample:
    blank = Sample.untrained(path.ids, path.sampled[0])
    return replace(blank, sampler_logprobs=path.logprobs, routes=path.routes)


class GRPOLearner(TorchLearner):
    """Finds its LearnerSpec in `config.learner_config_dict`."""

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        if config.num_learners > 1:  # RLlib makes the process group between this and `build`.
            bind_gloo_to_node_address()

    def build(self) -> None:
        self.spec: LearnerSpec = self.config.learner_config_dict["spec"]
        set_num_threads(self.spec.threads)
        self._backoff = OomBackoff(self.spec.max_tokens)
        self._chunks: Iterator[Chunk] = iter(())
        self._received: list[RankBatch] = []
        # Not RLlib's `_weights_seq_no`, by which `set_state` would pass over older weights.
        self._version: int | None = None
        with quiet_libraries(self.config.log_level):
            super().build()
        self.metrics.reset()  # What RLlib logs only here would read NaN ever after.
        self._frozen = FrozenOffload(
            self.own_module.parameters() if self.spec.offloads_frozen else ()
        )
        self._release_gpu()

    @property
    def own_module(self) -> GRPOModule:
        return self.module[DEFAULT_MODULE_ID].unwrapped()

    def _make_module(self) -> Any:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        torch.manual_seed(self.spec.settings.seed)  # for a new adapter, whatever ran here before
        self._module_spec.model_config = {"spec": self.spec, "device": self._device}
        return MultiRLModuleSpec(rl_module_specs={DEFAULT_MODULE_ID: self._module_spec}).build()

    def _make_modules_ddp_if_necessary(self) -> None:
        """`DataParallel` takes DDP's place, and says why."""
        # Not `dist.is_initialized()`: vLLM may have made a group of its own in this process.
        host: Any = dist.new_group(backend="gloo") if self.config.num_learners > 1 else None
        self.ranks = (
            FullySharded(host, self.own_module.policies)
            if self.spec.sharded
            else DataParallel(host)
        )
        self._saver = Saver(
            self._learner_index, max(1, self.config.num_learners), self.spec.sharded
        )

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        keys, policy = self.spec.settings, self.own_module.policy
        betas = keys.adam_beta1, keys.adam_beta2
        eight_bit = keys.optim == "adamw_8bit"
        self.optimizer = Adam(policy, betas, keys.weight_decay, eight_bit, self.spec.offloads)
        trained = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.register_optimizer(module_id=module_id, optimizer=self.optimizer, params=trained)

    def receive(self, assignment: LearnerAssignment) -> str | None:
        """Says why, if a group couldn't be fetched."""
        try:
            self._received = [rank_batch_of(assignment)]
        except RayError as error:
            return str(error)
        return None

    def update_received(
        self, check: Callable[[Gaps], None], probes: Mapping[int, Sequence[TokenPath]] | None
    ) -> dict[str, Any]:
        work = self._received.pop()._replace(check=check)
        if probes is not None:
            work = work._replace(
                probes={s: [*map(_probe_sample, own)] for s, own in probes.items()}
            )
        return self.update(work)

    def update(self, work: RankBatch) -> dict[str, Any]:
        """RLlib's own would step once for each slice of rows, and can't accumulate gradients."""

        def advance(*_: object) -> None:
            self._version = work.version + 1

        self._version, self._accumulator = work.version, MetricAccumulator()
        self._loss_error: InputError | None = None
        self.before_gradient_based_update(timesteps={})
        update = self._assemble(self._accumulator)
        with self._releasing_gpu(), self.optimizer.register_step_pre_hook(advance):
            update.agree_on_oom(self.optimizer.onload)
            update.agree_on_oom(self._frozen.onload)
            update.run(work)
        advance()  # even if every step was skipped
        self.after_gradient_based_update(timesteps={})
        # Sums and counts, since RLlib's means weigh all ranks alike and hide NaNs.
        return self.metrics.reduce() | {STATS: self._accumulator.summaries()}

    def compare_with_teacher(self) -> dict[str, Stats]:
        update = self._assemble(accumulator := MetricAccumulator())
        with self._releasing_gpu():
            update.agree_on_oom(self._frozen.onload)
            update.compare_with_teacher(self._received.pop().minibatches[0])
        return accumulator.summaries()

    def _assemble(self, accumulator: MetricAccumulator) -> Update:
        module, keys = self.own_module, self.spec.settings
        reference = module.reference if keys.beta else None
        stops = self.spec.objective.stop_tokens
        passes = ForwardPasses(
            self._place, self._train, reference, module.teacher, stops, self._raise_loss_error
        )
        limits = self._backoff, keys.grad_clip
        return Update(module.policy, self.optimizer, passes, accumulator, *limits, self.ranks)

    def version(self) -> int | None:
        """After an update that broke off, this is still its own only if no weight has changed."""
        return self._version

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

    @contextmanager
    def _releasing_gpu(self) -> Iterator[None]:
        """Also after an error, since a checkpoint or another try may follow."""
        try:
            yield
        finally:
            self.optimizer.zero_grad()
            self._release_gpu()

    def _release_gpu(self) -> None:
        """For an engine on the same GPU."""
        self.optimizer.offload()
        self._frozen.offload()
        if self.spec.shares_gpu:
            torch.cuda.empty_cache()

    def describe(self) -> LearnerInfo:
        module = self.own_module
        return LearnerInfo(module.note, module.policy.dtype, tensor_streams.shapes(module.model))

    @property
    def _reads(self) -> bool:
        """Whether this rank takes part in reading tensors: all must, to gather shards."""
        return self._learner_index == 0 or self.spec.sharded

    def state(self) -> tensor_streams.Named:
        return tensor_streams.state(self.own_module.model, self.optimizer, self.ranks)

    def whole_state(self, components: Any, not_components: Any) -> dict[str, Any]:
        """From the first rank alone, or the driver would get a copy from each."""
        state = self.get_state(components, not_components=not_components) if self._reads else {}
        return state if self._learner_index == 0 else {}

    def load_state(self, chunk: Chunk, first: bool) -> None:
        model = self.own_module.model
        if first:
            tensor_streams.begin_state(model, self.optimizer)
        tensor_streams.load_state(model, self.optimizer, tensor_streams.own_rows(model, chunk))

    def ask(self, question: Callable[[], bool]) -> bool:
        return question()

    def read_checkpoint(self, checkpoint: Checkpoint, loads: bool) -> Exception | None:
        """Loads this rank's rows, or only verifies a share of the files."""
        try:
            if not loads:
                checkpoint.verify(self._learner_index, self.config.num_learners)
                return None
            tensor_streams.begin_state(self.own_module.model, self.optimizer)
            for chunk in checkpoint.read(self._saver.part):
                tensor_streams.load_state(self.own_module.model, self.optimizer, chunk)
        except (
            CorruptCheckpoint,
            OSError,
        ) as error:  # The storage's fault, and not this learner's.
            return error
        return None

    def begin_save(self, target: PendingCheckpoint, then: Callable[[], None]) -> bool:
        parameters = tensor_streams.trained(self.own_module.model)
        return self._saver.begin(parameters, self.optimizer, target, then)

    def saved(self, wait_s: float | None) -> bool | Exception:
        return self._saver.outcome(wait_s)

    def _get_optimizer_state(self) -> dict[str, Any]:
        own = (pair for pair in self.state() if not pair[0].startswith("weights/"))
        return tensor_streams.as_arrays(own)

    def _set_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.reset()
        self.load_state(Chunk((n, torch.tensor(array)) for n, array in state.items()), first=False)

    def open_stream(
        self, select: Callable[["GRPOLearner"], tensor_streams.Named], broadcast: bool
    ) -> None:
        self._chunks, self._broadcasts = chunked(select(self) if self._reads else ()), broadcast
        if self.config.num_learners and not broadcast:
            # On the other ranks too, since each must gather a chunk when the first does.
            self._chunks = downloaded(self._chunks, self._device, keep=self._learner_index == 0)

    def next_chunk(self) -> list[Any]:
        """Empty at the end. An actor answers without the bytes, so they never reach the driver."""
        if (chunk := next(self._chunks, None)) is None:
            self._release_gpu()
        if chunk is None or self._learner_index > 0:
            return []
        if self._broadcasts:
            return [self._sender.send(chunk)]
        return [ray.put(chunk) if self.config.num_learners else chunk]

    def host(self, size: int) -> nccl.Rendezvous | None:
        """Opens a group of `size` ranks, this one included, to broadcast weights in."""
        if self._learner_index > 0:
            return None
        address, port = get_address_and_port()
        self._sender = nccl.Sender(nccl.Rendezvous(address, port, size), self._device)
        return self._sender.group

    def trial_handle(self, gpus: list[str]) -> ipc.Handle | str | None:
        """Exports a few bytes if this rank is on one of `gpus`, or says why that failed."""
        trial = Chunk(trial=torch.arange(1024, device=self._device))
        self._ipc = IpcSender(iter([trial]), self._device)
        try:
            return self._ipc.export_next(gpus, with_checksums=True)
        except RuntimeError as error:
            return str(error)

    def open_ipc(self, dtype: torch.dtype, gpus: list[str]) -> None:
        """Begins a stream of the weights to the engines on `gpus`, each from its own rank."""
        weights = tensor_streams.weights(self.own_module.model, dtype, checkpoint_names=True)
        reads = self.spec.sharded or ipc.gpu_id(self._device) in gpus
        self._ipc = IpcSender(chunked(weights if reads else ()), self._device)

    def next_handle(self, gpus: list[str], with_checksums: bool) -> ipc.Handle | None:
        return self._ipc.export_next(gpus, with_checksums)

    def close_ipc(self) -> None:
        del self._ipc
        self._release_gpu()

    def shutdown(self) -> None:
        # In the driver's process nothing else would give the memory back.
        self._module, self._chunks, self.ranks = None, iter(()), DataParallel()
        self._frozen = FrozenOffload(())
        self.optimizer.state.clear()
        self.optimizer.param_groups.clear()
        self._params.clear()
        self._optimizer_parameters.clear()
