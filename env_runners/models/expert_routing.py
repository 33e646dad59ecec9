"""Records which experts each token went to in an engine, for the learner to replay."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from env_runners.models import experts
from env_runners.models.introspection import text_layers

OWN_CHOICE = -1  # in place of an expert's number


class Routes(tuple[np.ndarray, ...]):
    """The experts chosen for a sequence, in pieces [tokens, layers with experts, top-k].

    Paths that share a prompt share its piece, which is then stored and sent once.
    """

    @property
    def length(self) -> int:
        return sum(map(len, self))

    def then(self, pieces: Iterable[np.ndarray]) -> "Routes":
        return Routes((*self, *filter(len, pieces)))

    def split(self, at: int) -> tuple["Routes", "Routes"]:
        before, after = [], []
        for piece in self:
            if at > 0:
                before.append(piece if at >= len(piece) else piece[:at])
            if at < len(piece):
                after.append(piece if at <= 0 else piece[at:])
            at -= len(piece)
        return Routes(before), Routes(after)


NO_ROUTES = Routes()


class Router(NamedTuple):
    layer: int
    module: Any  # within whose forward pass the choice is made
    experts: int


def routers(model: Any) -> list[Router]:
    layers, found = text_layers(model), []
    for number, block in experts.blocks(model).items():
        own = experts.bare(block.experts)
        count = len(own) if isinstance(own, nn.ModuleList) else next(own.parameters()).shape[0]
        found.append(Router(number, block.router if block is layers[number] else block, count))
    return found


class _TopkInterceptor(TorchFunctionMode):
    """Intercepts a router's choice, which is its first `topk` over the experts.

    What it then makes of the scores differs from family to family, and stays its own code.
    """

    def __init__(self, experts: int, decide: Callable[[Tensor], Tensor]) -> None:
        self._experts, self._decide, self._found = experts, decide, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        chooses = func in (torch.topk, Tensor.topk) and args[0].shape[1:] == (self._experts,)
        if self._found or not chooses:
            return result
        self._found, chosen = True, self._decide(result.indices)
        return type(result)((args[0].gather(1, chosen), chosen))


def deciding(router: Router, decide: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    """Wrap a router's forward pass so that `decide` maps its choice [T, K] to the one used."""
    forward = router.module.forward

    def decided(*args: Any, **kwargs: Any) -> Any:
        with _TopkInterceptor(router.experts, decide):
            return forward(*args, **kwargs)

    return decided


class Recorder:
    """Runs a model, and records its routers' choices."""

    def __init__(self, model: Any) -> None:
        self.model, self._choices = model, list[Tensor]()
        for router in routers(model):
            router.module.forward = deciding(router, self._record)

    def _record(self, chosen: Tensor) -> Tensor:
        self._choices.append(chosen)
        return chosen

    def __call__(self, **inputs: Any) -> tuple[Any, np.ndarray | None]:
        """Return the model's output, and any routes [rows, tokens, layers with experts, K]."""
        self._choices.clear()
        output = self.model(**inputs, use_cache=True)
        if not self._choices:
            return output, None
        routes = torch.stack(self._choices, 1).unflatten(0, inputs["input_ids"].shape).cpu().numpy()
        return output, routes.astype(np.min_scalar_type(routes.max(initial=0)))
