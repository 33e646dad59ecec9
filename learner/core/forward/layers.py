"""How a language model's layer runs: which of its parts are compiled, and which are replaced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from env_runners.models import cpu_matmul, expert_routing, experts
from env_runners.models.families import family
from env_runners.models.introspection import mixer_of, text_layers
from learner.core.forward import compiling, recurrent_layers
from learner.core.forward.recurrence import Lineage

Forwards = dict[nn.Module, Callable[..., Any]]


class PassContext(NamedTuple):
    """What the layers need to know of one pass. Recomputing a layer later takes the same."""

    lineage: Lineage | None  # on the tree
    compiles: bool
    replaces_products: bool  # with `cpu_matmul`'s
    routes: Tensor | None  # [T, layers with experts, K]
    rerouted: dict[int, Tensor]  # [T] for each of those layers, filled in as it runs

    def any_rerouted(self, rows: Tensor) -> Tensor | None:
        """Whether any layer would have chosen other experts than the sampler did."""
        return torch.stack([*self.rerouted.values()]).any(0)[rows] if self.rerouted else None


class TextLayer:
    """Runs one decoder layer: compiled, on the tree, and with the sampler's routes."""

    def __init__(
        self, model: Any, layer: nn.Module, router: tuple[int, expert_routing.Router] | None
    ) -> None:
        self._layer, self._router, self._family = layer, router, family(model.config)
        self._mixer = mixer_of(layer)

    @classmethod
    def all_of(cls, model: Any) -> dict[nn.Module, "TextLayer"]:
        routers = {one.layer: (n, one) for n, one in enumerate(expert_routing.routers(model))}
        layers = enumerate(text_layers(model))
        return {layer: cls(model, layer, routers.get(number)) for number, layer in layers}

    def __call__(self, context: PassContext, *args: Any, **kwargs: Any) -> Any:
        layer, forward = self._layer, type(self._layer).forward
        if not self._mixer and not self._router:  # Layers of one class share their graphs.
            forward = compiling.compiled(forward) if context.compiles else forward
            return forward(layer, *args, **kwargs)
        with replace_forwards(self._on_tree(context)), replace_forwards(self._replay(context)):
            return forward(layer, *args, **kwargs)

    def _on_tree(self, context: PassContext) -> Forwards:
        if context.lineage is None:
            return {}
        forwards: Forwards = {}
        block = self._router and self._router[1].module
        if context.compiles:
            # A graph can hold neither a tree's waves nor the experts' share of its tokens.
            apart = self._mixer, block, getattr(self._layer, "experts", None)
            for part in self._layer.children():
                if part not in apart:
                    forwards[part] = partial(compiling.compiled(type(part).forward), part)
        if self._mixer and (kind := self._family.mixer):
            forwards[self._mixer] = recurrent_layers.on_tree(
                kind, self._mixer, context.lineage, context.compiles
            )
        if block and self._family.dense_experts:
            forwards[block] = partial(experts.sparsely, block)
        return forwards

    def _replay(self, context: PassContext) -> Forwards:
        if self._router is None or context.routes is None:
            return {}
        index, router = self._router
        sampled = context.routes[:, index]

        def decide(own: Tensor) -> Tensor:
            chosen = torch.where(sampled == expert_routing.OWN_CHOICE, own, sampled)
            context.rerouted[index] = (chosen.sort().values != own.sort().values).any(1)
            return chosen

        return {router.module: expert_routing.deciding(router, decide)}


def with_cpu_products(
    layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `forward` while the layer's linear parts multiply by the CPU's faster library."""
    parts = (m for m in layer.modules() if type(m) is nn.Linear and "forward" not in vars(m))
    with replace_forwards({part: partial(cpu_matmul.forward, part) for part in parts}):
        return forward(*args, **kwargs)


@contextmanager
def replace_forwards(forwards: Forwards) -> Iterator[None]:
    """Replaces some modules' forward passes for a while."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in before.items():
            del vars(module)["forward"]
            if earlier is not None:
                vars(module)["forward"] = earlier
