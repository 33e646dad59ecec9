"""A causal language model as a function from a micro-batch to log-probs and entropy."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from env_runners.models import cpu_matmul
from env_runners.models.introspection import set_text_attention, text_layers
from env_runners.models.token_masks import TokenMasks
from learner.core.forward import compiling, packing, selective_recompute, tree_attention, vision
from learner.core.forward.layers import PassContext, TextLayer, replace_forwards, with_cpu_products
from learner.core.forward.lm_head import LogitTransform, plain_scores, tiled_scores
from learner.core.forward.token_split import UNSPLIT
from learner.core.objective import stop_tokens
from learner.core.objective.top_p_filter import TokenFilter
from learner.core.samples import Likelihoods, MicroBatch


class ComputePath(NamedTuple):
    """Which of the fast ways to compute a model are in use."""

    tree: bool
    tiled_head: bool
    whole_layers: bool = True  # on a GPU: compile whole layers, or only their attention


FAST = ComputePath(tree=True, tiled_head=True)
PLAIN = ComputePath(tree=False, tiled_head=False)


class Policy(nn.Module):
    """Wraps a transformers model. It runs its own forward pass until `use` picks a faster path."""

    def __init__(
        self, model: Any, temperature: float = 1.0, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        # Always in eval mode: dropout would make the update depend on how a batch is split.
        self.model = model.eval()
        self.dtype = dtype
        self.transform = LogitTransform.of(model.config.get_text_config(), temperature)
        self.path, self.split = PLAIN, UNSPLIT
        self.token_filter: TokenFilter | None = None  # the sampler's
        self.recomputes = False  # each layer, in the backward pass
        self._own_attention = model.config.get_text_config()._attn_implementation
        self.vision_parameters = vision.parameter_slots(model)
        self._text_layers = TextLayer.all_of(model)
        self._context: PassContext | None = None  # during a pass
        for layer in text_layers(model, vision_too=True):
            layer.forward = partial(self._run_layer, layer)
        tree_attention.note_spans(model)

    def train(self, mode: bool = True) -> "Policy":
        return self

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def vocabulary(self) -> int:
        return int(self.model.get_input_embeddings().num_embeddings)

    @property
    def packer(self) -> packing.Packer:
        return packing.trees(self.split) if self.path.tree else packing.PADDED

    @property
    def compiles(self) -> bool:
        return self.path.tree and compiling.compiles_on(self.device)

    def use(self, path: ComputePath) -> None:
        set_text_attention(self.model, tree_attention.NAME if path.tree else self._own_attention)
        self.path = path

    @contextmanager
    def scoring_with(self, temperature: float, token_filter: TokenFilter | None) -> Iterator[None]:
        """Scores with another distribution than the sampler's for a while."""
        before = self.transform, self.token_filter
        self.transform = self.transform._replace(temperature=temperature)
        self.token_filter = token_filter
        try:
            yield
        finally:
            self.transform, self.token_filter = before

    def layers(self) -> list[nn.Module]:
        return list(self._text_layers)

    def _run_layer(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward = partial(type(layer).forward, layer)
        if self._context is not None and layer in self._text_layers:
            forward = partial(self._text_layers[layer], self._context)
        if self._context is not None and self._context.replaces_products:
            forward = partial(with_cpu_products, layer, forward)
        if self.recomputes:  # The model's own switch needs train mode.
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def mark_own_rows(self, batch: MicroBatch) -> None:
        """Finds the rows that this rank scores, while the batch is on the host."""
        if self.split.size > 1:
            rows, tokens = stop_tokens.with_stop_rows(batch)[0], batch["obs"]["input_ids"].numel()
            batch["own_rows"] = self.split.own_rows(rows, tokens)

    def forward(self, batch: MicroBatch) -> Likelihoods:
        tree, routes = batch["obs"].get("prefix_tree"), batch.get("routes")
        rows, targets, masks = stop_tokens.with_stop_rows(batch)
        if (own := batch.get("own_rows")) is not None:
            total, stretch = len(rows), batch["obs"]["input_ids"].numel() // self.split.size
            rows, targets = rows[own] % stretch, targets[own]
            masks = masks and masks._replace(rows=masks.rows[own])
            routes = None if routes is None else self.split.own(routes)
        compiles = self.compiles and self.path.whole_layers
        onednn = cpu_matmul.suits_onednn(self.device, self.dtype) and not self.compiles
        self._context = context = PassContext(tree and tree.lineage, compiles, onednn, routes, {})
        try:
            scores = self._score(batch["obs"], rows, targets, masks)
        finally:
            self._context = None
        scores = scores._replace(rerouted=context.any_rerouted(rows))
        if own is not None:
            scores = self.split.joined(scores, own, total)
        scores = stop_tokens.split_off_stops(scores, batch)
        logprobs = vision.with_zero_gradients(scores.logprobs, self.vision_parameters)
        return scores._replace(logprobs=logprobs)

    def _score(
        self,
        obs: dict[str, Any],
        rows: torch.Tensor,
        targets: torch.Tensor,
        masks: TokenMasks | None,
    ) -> Likelihoods:
        if self.compiles:
            masked = obs["prefix_tree"].with_masks(self.model.config.get_text_config())
            obs = obs | {"prefix_tree": masked}
        head, states = self.model.get_output_embeddings(), []

        def no_logits(hidden: torch.Tensor) -> torch.Tensor:
            states.append(hidden)
            return hidden.new_empty(len(hidden), 0, len(head.weight))

        # On a CPU, fresh pages cost as much time as recomputing does.
        lean = rows.is_cpu and not self.recomputes
        with (
            torch.autocast(rows.device.type, self.dtype, enabled=self.dtype != torch.float32),
            selective_recompute.cheap_results() if lean else nullcontext(),
            replace_forwards({head: no_logits} if self.path.tiled_head else {}),
            replace_forwards(self.split.forwards(self.model, obs)),
        ):
            logits = self.model(**obs, use_cache=False).logits
        # Rows repeat, and on a CPU indexing would sum their gradients in the order threads arrive.
        pick = partial(nn.functional.embedding, rows)
        if not self.path.tiled_head:
            logits = pick(logits.flatten(0, 1))
            return plain_scores(
                logits, targets, self.transform.temperature, self.token_filter, masks
            )
        hidden = pick(states.pop().flatten(0, 1)).to(self.dtype)
        return tiled_scores(
            hidden, head, targets, self.transform, self.compiles, self.token_filter, masks
        )
