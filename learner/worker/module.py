"""The RLlib module: the policy being trained, the reference that it is held near, and a teacher."""

from typing import Any

import torch
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch.distributed.device_mesh import init_device_mesh

from env_runners.models import nf4
from env_runners.models.loading import ModelSpec, cast_parameters
from learner.core.forward.policy import Policy
from learner.core.forward.startup_probe import choose_path
from learner.core.parallel.data_parallel import local, own_part
from learner.core.parallel.fsdp import shard
from learner.core.samples import Likelihoods, MicroBatch, without_routes
from learner.learner_spec import LearnerSpec
from learner.models import lora, tensor_streams


class GRPOModule(TorchRLModule):
    """`model_config` holds a LearnerSpec under `spec`, and the `device`."""

    def setup(self) -> None:
        self.spec: LearnerSpec = self.model_config["spec"]
        self.policy, settings = self._load(self.spec.model, trained=True), self.spec.settings
        self.policy.recomputes = self.spec.recomputes
        self.note = choose_path(self.policy, self.spec.pictured, settings.share_prefixes)
        self.frozen: Policy | None = None
        if settings.has_reference and not self.spec.model.lora:
            self.frozen = self._load(self.spec.model, trained=False)
            self.frozen.use(self.policy.path)
        self.teacher: Policy | None = None
        if self.spec.teacher:
            self.teacher = self._load(self.spec.teacher, trained=False)
            if note := choose_path(self.teacher, self.spec.pictured, settings.share_prefixes):
                self.note = f"{self.note or ''} As for the teacher: {note}".strip()
        # After the probes: a filter would hide most logits from them, and magnify rounding.
        for policy in self.policies:
            policy.token_filter = self.spec.objective.token_filter

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self.policy.model

    @property
    def policies(self) -> list[Policy]:
        return [one for one in (self.policy, self.frozen, self.teacher) if one is not None]

    @property
    def is_on_trees(self) -> bool:
        return all(policy.path.tree for policy in self.policies)

    @property
    def warmed_reference(self) -> dict[str, torch.Tensor]:
        """The reference's counterpart of each trained parameter, if a warm-up gives it values."""
        names = tensor_streams.trained(self.model) if self.spec.has_warmed_reference else ()
        if self.frozen is not None:
            return {name: self.frozen.model.get_parameter(name) for name in names}
        return {name: self.model.get_parameter(lora.in_reference(name)) for name in names}

    @torch.no_grad()
    def move_reference(self) -> None:
        for name, parameter in self.warmed_reference.items():
            local(parameter).copy_(local(self.model.get_parameter(name)))

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Returns the trained parameters. RLlib's own takes frozen ones too, and fails on bf16."""
        return tensor_streams.as_arrays(tensor_streams.trained(self.model).items())

    @torch.no_grad()
    def set_state(self, state: dict[str, Any]) -> None:
        for name, parameter in tensor_streams.trained(self.model).items():
            local(parameter).copy_(own_part(torch.asarray(state[name], copy=True), parameter))

    def _forward(self, batch: MicroBatch, **kwargs: Any) -> Likelihoods:
        return self.policy(batch)

    def reference(self, batch: MicroBatch) -> Likelihoods:
        """Scores with the frozen copy, or with the policy under its reference adapter, if any."""
        batch = without_routes(batch)
        if self.frozen is not None:
            return self.frozen(batch)
        with lora.as_reference(self.policy):
            return self._forward(batch)

    def _load(self, spec: ModelSpec, trained: bool) -> Policy:
        settings, device = self.spec.settings, self.model_config["device"]
        dtype = spec.dtype(device)
        # In the stored dtype the weights stay mapped from disk, until each layer's turn comes.
        model = spec.load("auto").requires_grad_(trained)
        if trained and spec.lora:
            differs = spec.adapter_id or self.spec.warm_up  # from the base
            lora.attach(model, spec, with_reference=settings.has_reference and bool(differs))
        if spec.four_bit:
            nf4.quantise(model, device)
        policy = Policy(model, settings.temperature, dtype)
        if not self.spec.pictured:
            for module, name in policy.vision_parameters:
                getattr(module, name).requires_grad_(False)
        elif settings.freeze_vision_tower:
            model.get_encoder("image").requires_grad_(False)
        mesh = None
        if self.spec.sharded:
            mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        # The root comes last and takes what is left, so a tied embedding and head stay together,
        # and a vision tower is gathered in every pass, whether or not this rank has images.
        for part in [*policy.layers(), policy]:
            cast_parameters(part, dtype)
            if mesh is None:
                part.to(device)
            else:
                shard(part, mesh, dtype)
        return policy
