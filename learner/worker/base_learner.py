"""A learner's resources: how its model, process groups and optimizer are made and released."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec

from env_runners.quiet_logging import quiet_libraries
from learner.core.forward.token_split import TokenSplit
from learner.core.oom_backoff import OomBackoff
from learner.core.optim.adam import Adam
from learner.core.optim.cpu_offload import FrozenOffload
from learner.core.parallel.context_parallel import ContextGroup
from learner.core.parallel.data_parallel import DataParallel
from learner.core.parallel.fsdp import FullySharded
from learner.learner_spec import LearnerInfo, LearnerSpec
from learner.models import tensor_streams
from learner.worker.gloo_interface import bind_gloo_to_node_address
from learner.worker.module import GRPOModule
from rewards.base.errors import InputError


class BaseLearner(TorchLearner):
    """Builds itself from the LearnerSpec in `config.learner_config_dict`."""

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self.spec: LearnerSpec = self.config.learner_config_dict["spec"]
        if config.num_learners > 1:  # RLlib makes the process group between this and `build`.
            bind_gloo_to_node_address()

    def build(self) -> None:
        with quiet_libraries(self.config.log_level):
            super().build()
        self.metrics.reset()  # What RLlib logs only here would read NaN ever after.
        offloaded = self.own_module.parameters() if self.spec.offloads_frozen else ()
        self._frozen = FrozenOffload(offloaded)
        self.share_tokens(self.spec.context_sizes[0])
        self._release_gpu()

    @property
    def own_module(self) -> GRPOModule:
        return self.module[DEFAULT_MODULE_ID].unwrapped()

    @property
    def _reads_tensors(self) -> bool:
        """Whether this rank takes part in reading tensors: all must, to gather shards."""
        return self._learner_index == 0 or self.spec.sharded

    def _make_module(self) -> Any:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        torch.manual_seed(self.spec.settings.seed)  # for a new adapter, whatever ran here before
        self._module_spec.model_config = {"spec": self.spec, "device": self._device}
        return MultiRLModuleSpec(rl_module_specs={DEFAULT_MODULE_ID: self._module_spec}).build()

    def _make_modules_ddp_if_necessary(self) -> None:
        """Sets up `DataParallel` or FSDP in place of RLlib's DDP."""
        # Not `dist.is_initialized()`: vLLM may have made a group of its own in this process.
        host: Any = dist.new_group(backend="gloo") if self.config.num_learners > 1 else None
        policies = self.own_module.policies
        self.ranks = FullySharded(host, policies) if self.spec.sharded else DataParallel(host)

    def share_tokens(self, size: int) -> None:
        """Has `size` ranks share each micro-batch from now on. All ranks call this together."""
        if size > 1 and not self.own_module.is_on_trees:
            raise InputError(
                f"{size} learners are to share each sample (context_parallel_size), which needs "
                f"the prefix tree. {self.own_module.note} Set it to 1, with shorter samples."
            )
        self.ranks.context = group = ContextGroup(size)
        for policy in self.own_module.policies:
            policy.split = TokenSplit(group.rank, size)
        self._backoff = OomBackoff(self.spec.max_tokens)

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        settings, policy = self.spec.settings, self.own_module.policy
        betas = settings.adam_beta1, settings.adam_beta2
        eight_bit = settings.optim == "adamw_8bit"
        self.optimizer = Adam(policy, betas, settings.weight_decay, eight_bit, self.spec.offloads)
        trained = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.register_optimizer(module_id=module_id, optimizer=self.optimizer, params=trained)

    @contextmanager
    def _using_gpu(self) -> Iterator[None]:
        """Brings the frozen weights to the GPU, and releases it afterwards, even on an error."""
        try:
            self.ranks.agree_on_oom(self._frozen.onload)
            yield
        finally:
            self.optimizer.zero_grad()
            self._release_gpu()

    def _release_gpu(self) -> None:
        """Frees what an engine on the same GPU needs."""
        self.optimizer.offload()
        self._frozen.offload()
        if self.spec.shares_gpu:
            torch.cuda.empty_cache()

    def describe(self) -> LearnerInfo:
        module = self.own_module
        shapes, splits = tensor_streams.shapes(module.model), module.is_on_trees
        return LearnerInfo(module.note, module.policy.dtype, shapes, splits)

    def ask(self, question: Callable[[], bool]) -> bool:
        """Calls `question` in this learner's process."""
        return question()

    def shutdown(self) -> None:
        """Drops all tensors. In the driver's process nothing else would free them."""
        self._module, self.ranks, self._frozen = None, DataParallel(), FrozenOffload(())
        self.optimizer.state.clear()
        self.optimizer.param_groups.clear()
        self._params.clear()
        self._optimizer_parameters.clear()
