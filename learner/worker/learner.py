"""The RLlib Learner: one rank of the update."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.train._internal.utils import get_address_and_port
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.
from torch.distributed.tensor import DTensor

from env_runners.chatter import hushed
from env_runners.weights import nccl
from env_runners.weights.chunks import Chunk, chunked
from learner.core.device import to_device
from learner.core.samples import Likelihoods, MicroBatch
from learner.core.tally import REDUCERS, Tally
from learner.core.update import Passes, Work, make_optimizer, update
from learner.models import tensor_streams
from learner.records import LearnerInfo, LearnerSpec
from learner.worker.module import GRPOModule

TALLIES = "tallies"  # where the update's sums and counts are among this learner's metrics
DDP = {"broadcast_buffers": False, "find_unused_parameters": True, "gradient_as_bucket_view": True}


class GRPOLearner(TorchLearner):
    """Finds its LearnerSpec in `config.learner_config_dict`."""

    def build(self) -> None:
        self.spec: LearnerSpec = self.config.learner_config_dict["spec"]
        set_num_threads(self.spec.threads)
        # Not `dist.is_initialized()`: vLLM may have made a group of its own in this process.
        self._ranks = dist.new_group(backend="gloo") if self.config.num_learners > 1 else None
        self._chunks: Iterator[Chunk] = iter(())
        # Not RLlib's `_weights_seq_no`, by which `set_state` would pass over older weights.
        self._version: int | None = None
        self.config.torch_ddp_kwargs = DDP
        with hushed(self.config.log_level):
            super().build()
        self.metrics.reset()  # What RLlib logs only here would read NaN ever after.
        self._make_room()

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
        if not self.spec.sharded:
            super()._make_modules_ddp_if_necessary()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        keys, policy = self.spec.settings, self.own_module.policy
        betas = keys.adam_beta1, keys.adam_beta2
        self.optimizer = make_optimizer(policy, betas, keys.weight_decay)
        trained = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.register_optimizer(module_id=module_id, optimizer=self.optimizer, params=trained)

    def update(self, work: Work) -> dict[str, Any]:
        """RLlib's own would step once for each slice of rows, and can't accumulate gradients."""

        def advance(*_: object) -> None:
            self._version = work.version + 1

        self._version, self._tally = work.version, Tally()
        self.before_gradient_based_update(timesteps={})
        self._move_optimizer(self._device)
        module, keys = self.own_module, self.spec.settings
        no_sync = getattr(self.module[DEFAULT_MODULE_ID], "no_sync", nullcontext)
        passes = Passes(self._place, self._train, module.reference if keys.beta else None, no_sync)
        limits = self.spec.max_tokens, keys.grad_clip
        with self.optimizer.register_step_pre_hook(advance):
            update(module.policy, self.optimizer, work, passes, self._tally, *limits, self._ranks)
        advance()  # even if every step was skipped
        self.after_gradient_based_update(timesteps={})
        self._make_room()
        # Sums and counts, since RLlib's means weigh all ranks alike and hide NaNs.
        for name, summary in self._tally.summaries().items():
            for field, value in summary._asdict().items():
                self.metrics.log_value((TALLIES, name, field), value, reduce=REDUCERS[field])
        return self.metrics.reduce()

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
        return self.spec.objective(fwd_out, batch, self._tally)

    def _make_room(self) -> None:
        """For an engine on the same GPU."""
        if self.spec.settings.offload_optimizer:
            self._move_optimizer(torch.device("cpu"))
        if self.spec.shares_gpu:
            torch.cuda.empty_cache()

    def _move_optimizer(self, device: torch.device) -> None:
        for state in self.optimizer.state.values():
            for kind, tensor in state.items():
                if isinstance(tensor, DTensor):  # whose own `to` would keep the mesh's device
                    tensor._local_tensor = tensor._local_tensor.to(device)
                else:
                    state[kind] = tensor.to(device)

    def describe(self) -> LearnerInfo:
        module = self.own_module
        return LearnerInfo(module.note, module.policy.dtype, tensor_streams.shapes(module.model))

    @property
    def _reads(self) -> bool:
        """Whether this rank takes part in reading tensors: all must, to gather shards."""
        return self._learner_index == 0 or self.spec.sharded

    def state(self) -> tensor_streams.Named:
        if self.spec.sharded:
            self._move_optimizer(self._device)  # Shards are gathered there.
        return tensor_streams.state(self.own_module.model, self.optimizer)

    def whole_state(self, components: Any, not_components: Any) -> dict[str, Any]:
        """From the first rank alone, or the driver would get a copy from each."""
        state = self.get_state(components, not_components=not_components) if self._reads else {}
        return state if self._learner_index == 0 else {}

    def load_state(self, chunk: Chunk, first: bool) -> None:
        if first:
            self.optimizer.state.clear()
        tensor_streams.load_state(self.own_module.model, self.optimizer, chunk)
        self._make_room()

    def _get_optimizer_state(self) -> dict[str, Any]:
        own = (pair for pair in self.state() if not pair[0].startswith("weights/"))
        arrays = tensor_streams.as_arrays(own)
        self._make_room()
        return arrays

    def _set_optimizer_state(self, state: dict[str, Any]) -> None:
        self.load_state(Chunk((n, torch.tensor(array)) for n, array in state.items()), first=True)

    def open_stream(self, select: Callable[["GRPOLearner"], tensor_streams.Named]) -> None:
        self._chunks = chunked(select(self) if self._reads else ())

    def next_chunk(self, broadcast: bool) -> list[Any]:
        """Empty at the end. An actor answers without the bytes, so they never reach the driver."""
        if (chunk := next(self._chunks, None)) is None:
            self._make_room()
        if chunk is None or self._learner_index > 0:
            return []
        if broadcast:
            return [self._sender.send(chunk)]
        return [ray.put(chunk) if self.config.num_learners else chunk]

    def host(self, size: int) -> nccl.Rendezvous | None:
        """Opens a group of `size` ranks, this one included, to broadcast weights in."""
        if self._learner_index > 0:
            return None
        address, port = get_address_and_port()
        self._sender = nccl.Sender(nccl.Rendezvous(address, port, size), self._device)
        return self._sender.group

    def shutdown(self) -> None:
        # In the driver's process nothing else would give the memory back.
        self._module, self._chunks = None, iter(())
        self.optimizer.state.clear()
        self.optimizer.param_groups.clear()
        self._params.clear()
        self._optimizer_parameters.clear()
