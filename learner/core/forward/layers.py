"""How a language model's layer runs: which of its parts are compiled, and which are replaced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from env_runners.models import expert_routing, experts
from env_runners.models.families import family
from env_runners.models.introspection import mixer_of, text_layers
from learner.core.forward import compiling, recurrent_layers
from learner.core.forward.recurrence import Lineage

Forwards = dict[nn.Module, Callable[..., Any]]


class PassContext(NamedTuple):
    """What the layers need to know of one pass. Recomputing a layer later takes the same."""

    lineage: Lineage | None  # on the tree
    compiles: bool
    routes: Tensor | None  # [T, layers with experts, K]
    rerouted: dict[int, Tensor]  # [T] for each of those layers, filled in as it runs


class TextLayer:
    def __init__(
        self, model: Any, layer: nn.Module, router: tuple[int, expert_routing.Router] | None
    ) -> None:
        self._layer, self._router, self._family = layer, router, family(model.config)
        self._mixer = mixer_of(layer)

    @classmethod
    def all_of(cls, model: Any) -> dict[nn.Module, "TextLayer"]:
        routers = {
            one.layer: (index, one) for index, one in enumerate(expert_routing.routers(model))
        }
        layers = enumerate(text_layers(model))
        return {layer: cls(model, layer, routers.get(number)) for number, layer in layers}

    def __call__(self, reading: PassContext, *args: Any, **kwargs: Any) -> Any:
        layer, forward = self._layer, type(self._layer).forward
        if not self._mixer and not self._router:  # Layers of one class share their graphs.
            return (compiling.compiled(forward) if reading.compiles else forward)(
                layer, *args, **kwargs
            )
        with in_place(self._on_tree(reading)), in_place(self._replaying(reading)):
            return forward(layer, *args, **kwargs)

    def _on_tree(self, reading: PassContext) -> Forwards:
        if reading.lineage is None:
            return {}
        forwards: Forwards = {}
        block = self._router and self._router[1].module
        if reading.compiles:
            # A graph can hold neither a tree's waves nor the experts' share of its tokens.
            apart = self._mixer, block, getattr(self._layer, "experts", None)
            for part in self._layer.children():
                if part not in apart:
                    forwards[part] = partial(compiling.compiled(type(part).forward), part)
        if self._mixer and (kind := self._family.mixer):
            forwards[self._mixer] = recurrent_layers.on_tree(
                kind, self._mixer, reading.lineage, reading.compiles
            )
        if block and self._family.dense_experts:
            forwards[block] = partial(experts.sparsely, block)
        return forwards

    def _replaying(self, reading: PassContext) -> Forwards:
        if self._router is None or reading.routes is None:
            return {}
        index, router = self._router
        theirs = reading.routes[:, index]

        def decide(own: Tensor) -> Tensor:
            chosen = torch.where(theirs == expert_routing.OWN_CHOICE, own, theirs)
            reading.rerouted[index] = (chosen.sort().values != own.sort().values).any(1)
            return chosen

        return {router.module: expert_routing.deciding(router, decide)}


@contextmanager
def in_place(forwards: Forwards) -> Iterator[None]:
    """For the modules' own forward passes."""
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
