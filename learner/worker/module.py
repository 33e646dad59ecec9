"""The RLlib module: the policy being trained, and the reference that it is held near."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from env_runners.weights.models import ModelSpec
from learner.core.policy import ComputePath, Policy
from learner.core.probe import choose_path
from learner.core.samples import Likelihoods, MicroBatch
from learner.models import lora
from rewards.errors import InputError


@dataclass(frozen=True)
class ModuleSpec:
    model: ModelSpec
    temperature: float = 1.0
    reference: bool = False
    sharded: bool = False
    share_prefixes: bool = True
    gradient_checkpointing: bool = False
    freeze_vision_tower: bool = False
    pictured: Sequence[Any] = ()  # prompts with images for the probe, if the run has images


class GRPOModule(TorchRLModule):
    """`model_config` holds a ModuleSpec under `spec`, and the `device`."""

    def setup(self) -> None:
        self.spec: ModuleSpec = self.model_config["spec"]
        self.policy = self._load(trained=True)
        self.note = choose_path(self.policy, self.spec.pictured)
        if not self.spec.share_prefixes:
            self.policy.use(ComputePath(tree=False, tiled_head=self.policy.path.tiled_head))
        if self.spec.gradient_checkpointing:
            if not self.policy.layers():
                raise InputError(
                    f"gradient_checkpointing: {type(self.policy.model).__name__} marks no layers "
                    "that can be recomputed. Set it to false."
                )
            self.policy.checkpoint_layers()
        self.frozen: Policy | None = None
        if self.spec.reference and not self.spec.model.lora:
            self.frozen = self._load(trained=False)
            self.frozen.use(self.policy.path)

    def _forward(self, batch: MicroBatch, **kwargs: Any) -> Likelihoods:
        return self.policy(batch)

    def reference(self, batch: MicroBatch) -> Likelihoods:
        if self.frozen is not None:
            return self.frozen(batch)
        with lora.as_reference(self.policy):
            return self._forward(batch)

    def _load(self, trained: bool) -> Policy:
        spec, device = self.spec.model, self.model_config["device"]
        dtype = spec.dtype(device)
        # In the stored dtype the weights stay mapped from disk, until each layer's turn comes.
        model = spec.load("auto").requires_grad_(trained)
        if trained and spec.lora:
            lora.attach(model, spec, self.spec.reference)
        policy = Policy(model, self.spec.temperature, dtype)
        if not self.spec.pictured:
            for module, name in policy.vision_parameters:
                getattr(module, name).requires_grad_(False)
        elif self.spec.freeze_vision_tower:
            model.get_encoder("image").requires_grad_(False)
        mesh = None
        if self.spec.sharded:
            mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        # The root comes last and takes what is left, so a tied embedding and head stay together,
        # and a vision tower is gathered in every pass, whether or not this rank has images.
        for part in [*policy.layers(), policy]:
            for name, parameter in part.named_parameters():
                master = parameter.requires_grad or "lora_" in name
                if parameter.dtype != (wanted := torch.float32 if master else dtype):
                    parameter.data = parameter.data.to(wanted)
            if mesh is None:
                part.to(device)
            else:
                mixed = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
                fully_shard(part, mesh=mesh, mp_policy=mixed, reshard_after_forward=True)
        return policy
