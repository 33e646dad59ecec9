"""Loads, checks and calls a custom `loss_type` or `advantage_fn`."""

import inspect
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from learner.core.objective.losses import LOSSES
from learner.core.oom_errors import out_of_memory
from rewards.base.errors import InputError, suggestion
from rewards.base.user_code.loading import is_reference, load, user_traceback
from rewards.base.user_code.pickling import SerializedCallable


class UserFunction:
    """A user's function, called with the keywords that it names among `basic` and `more`.

    `**kwargs` gets only the `basic` ones, so adding to `more` changes nothing for such a function.
    """

    def __init__(
        self, key: str, source: Any, basic: Collection[str], more: Collection[str]
    ) -> None:
        if isinstance(source, str) and not is_reference(source):
            known = list(LOSSES) if key == "loss_type" else []
            raise InputError(
                f"{key} is {source!r}, but must be {', '.join([*known, 'file.py:function'])} or a "
                f"function.{suggestion(source, known)}"
            )
        function = load(source) if isinstance(source, str) else source
        if not callable(function):
            raise InputError(f"{key} is {source!r}, which isn't a function.")
        self._key, self._function = key, SerializedCallable(function, key)
        self.keywords: set[str] = set()
        for name, parameter in inspect.signature(function).parameters.items():
            required = parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_KEYWORD:
                self.keywords.update(basic)
            # With a default of its own, such as `entropy=0.01`, it is an option and not a request.
            elif name in basic or (name in more and (required or parameter.default is None)):
                self.keywords.add(name)
            elif required and parameter.kind is not parameter.VAR_POSITIONAL:
                offered = [*basic, *more]
                raise InputError(
                    f"{key} takes {name!r}, but may name only {', '.join(offered)}."
                    + suggestion(name, offered)
                )

    def __call__(self, shapes: Mapping[torch.Size, str], **arguments: Any) -> Tensor:
        """Calls it on copies. `shapes` maps each allowed result shape to the name of its unit."""
        copies = {name: _copy(arguments[name]) for name in self.keywords}
        try:
            result = torch.as_tensor(self._function(**copies))
        except Exception as error:
            if out_of_memory(error):
                raise
            raise InputError(f"{self._key} failed:\n{user_traceback(error)}") from None
        if result.shape not in shapes:
            wanted = ", or ".join(f"each {unit}: {list(shape)}" for shape, unit in shapes.items())
            raise InputError(
                f"{self._key} returned shape {list(result.shape)}, but must return one value for "
                f"{wanted}."
            )
        return result


def _copy(value: Any) -> Any:
    """Copies an argument, so that it may be changed in place. A tensor keeps its gradient."""
    if isinstance(value, Tensor):
        return value.clone()
    return [*map(deepcopy, value)] if isinstance(value, list) else deepcopy(value)
