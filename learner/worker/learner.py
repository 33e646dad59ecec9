"""The RLlib Learner: one rank of the update."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.train._internal.utils import get_address_and_port
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from env_runners.weights import nccl
from env_runners.weights.chunks import Chunk, chunked
from learner.core.device import to_device
from learner.core.losses import Objective
from learner.core.samples import Likelihoods, MicroBatch
from learner.core.tally import Summary, Tally
from learner.core.update import Work, make_optimizer, update
from learner.models import tensor_streams
from learner.worker.module import GRPOModule, ModuleSpec


@dataclass(frozen=True)
class LearnerSpec:
    module: ModuleSpec
    objective: Objective
    max_tokens: int
    grad_clip: float | None
    betas: tuple[float, float]
    weight_decay: float
    shares_gpu: bool
    offload_optimizer: bool
    threads: int


STREAMS: dict[str, Callable[..., tensor_streams.Named]] = {
    "weights": lambda model, optimizer, **options: tensor_streams.weights(model, **options),
    "adapter": lambda model, optimizer: tensor_streams.adapter(model),
    "state": tensor_streams.state,
}


class GRPOLearner(TorchLearner):
    """Finds its LearnerSpec in `config.learner_config_dict`."""

    def build(self) -> None:
        self.spec: LearnerSpec = self.config.learner_config_dict["spec"]
        set_num_threads(self.spec.threads)
        # Not `dist.is_initialized()`: vLLM may have made a group of its own in this process.
        self._ranks = dist.new_group(backend="gloo") if self.config.num_learners > 1 else None
        self._chunks: Iterator[Chunk] = iter(())
        super().build()
        self._make_room()

    @property
    def own_module(self) -> GRPOModule:
        return self.module[DEFAULT_MODULE_ID]

    def _make_module(self) -> Any:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        torch.manual_seed(self.config.seed)  # for a new adapter, whatever ran here before
        self._module_spec.model_config = {"spec": self.spec.module, "device": self._device}
        return MultiRLModuleSpec(rl_module_specs={DEFAULT_MODULE_ID: self._module_spec}).build()

    def _make_modules_ddp_if_necessary(self) -> None:
        self._forward: torch.nn.Module = self.own_module.policy
        if self._ranks is not None and not self.spec.module.sharded:
            self._forward = DistributedDataParallel(
                self._forward,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        policy = self.own_module.policy
        self.optimizer = make_optimizer(policy, self.spec.betas, self.spec.weight_decay)
        trained = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.register_optimizer(module_id=module_id, optimizer=self.optimizer, params=trained)

    def update(self, work: Work, **kwargs: Any) -> dict[str, Summary]:
        """RLlib's own would step once for each slice of rows, and can't accumulate gradients."""
        self.before_gradient_based_update(timesteps={})
        self._move_optimizer(self._device)
        module = self.own_module

        def loss(scores: Likelihoods, batch: MicroBatch, tally: Tally) -> torch.Tensor:
            return self.compute_loss_for_module(
                module_id=DEFAULT_MODULE_ID,
                config=self.config,
                batch=batch,
                fwd_out=(scores, tally),
            )

        summaries = update(
            module.policy,
            self.optimizer,
            work,
            loss,
            max_tokens=self.spec.max_tokens,
            grad_clip=self.spec.grad_clip,
            reference=module.reference if self.spec.module.reference else None,
            forward=self._forward,
            ranks=self._ranks,
        )
        self._make_room()
        return summaries

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: MicroBatch, fwd_out: tuple[Likelihoods, Tally]
    ) -> torch.Tensor:
        scores, tally = fwd_out
        return self.spec.objective(scores, batch, tally)

    def _make_batch_if_necessary(self, training_data: Any) -> MultiAgentBatch:
        """RLlib's device check, by `rewards` alone: the stock one walks every observation."""
        batch = training_data.batch.as_multi_agent()
        moved = {key: to_device(part, self._device) for key, part in batch.policy_batches.items()}
        if all(moved[key] is part for key, part in batch.policy_batches.items()):
            return batch
        # A SampleBatch takes its length from its first column.
        parts = {
            key: SampleBatch({"rewards": part["rewards"], **part}) for key, part in moved.items()
        }
        return MultiAgentBatch(parts, batch.env_steps())

    def _make_room(self) -> None:
        """For an engine on the same GPU."""
        if self.spec.offload_optimizer:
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

    def describe(self) -> tuple[str | None, torch.dtype]:
        """Why the model isn't on the fastest path, if it isn't, and what it computes in."""
        return self.own_module.note, self.own_module.policy.dtype

    def shapes(self) -> dict[str, list[int]]:
        return tensor_streams.shapes(self.own_module.policy.model)

    def open_stream(self, kind: str, options: dict[str, Any]) -> None:
        if kind == "state" and self.spec.module.sharded:
            self._move_optimizer(self._device)  # Shards are gathered there.
        tensors = STREAMS[kind](self.own_module.policy.model, self.optimizer, **options)
        needed = self._learner_index == 0 or self.spec.module.sharded
        self._chunks = chunked(tensors if needed else ())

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

    def clear_optimizer(self) -> None:
        self.optimizer.state.clear()

    def load_state(self, chunk: Chunk) -> None:
        tensor_streams.load_state(self.own_module.policy.model, self.optimizer, chunk)
        self._make_room()

    def shutdown(self) -> None:
        # In the driver's process nothing else would give the memory back.
        self.optimizer.state.clear()
        self._module = self._forward = None  # type: ignore[assignment]
        self._params.clear()
        self.optimizer.param_groups.clear()
