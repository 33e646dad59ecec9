"""A model's sizes, as far as they decide its memory and its speed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from env_runners.weights import quantised
from env_runners.weights.anatomy import (
    head_size,
    kv_bytes_per_token,
    kv_heads,
    layer_configs,
    mixer_of,
    text_layers,
)
from env_runners.weights.experts import blocks
from learner.core.probe import obstacle


class Part(NamedTuple):
    """Numbers of parameters."""

    total: int
    trained: int

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> "Part":
        sizes = [(p.numel(), p.requires_grad) for p in parameters]
        return cls(sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained))


def _kept_by(mixer: Any) -> int:
    """What goes into its convolution and comes out, its gate and norm, and each chunk's state."""
    channels = sum(part.in_channels for part in mixer.children() if isinstance(part, nn.Conv1d))
    return 2 * channels + 6 * getattr(getattr(mixer, "out_proj", None), "in_features", channels)


class Shape(NamedTuple):
    whole: Part  # with any adapter
    layer: Part  # the largest of the language model's
    root: Part  # all that is outside those layers
    head: Part
    quantisable: int
    layers: int  # 0 if the model marks none, which then can't be recomputed one by one
    depth: int
    heads: int
    kv_heads: int
    # These are numbers for each token.
    hidden: int
    inner: int  # inside the MLP, or all the experts that the token goes to
    queries: int
    mixed: float  # that recurrent layers keep for the backward pass, as a mean over all layers
    cache: int  # keys and values, of all layers
    has_experts: bool
    compiles: bool  # whether its layers are expected to, on a GPU

    @classmethod
    def of(cls, skeleton: Any) -> "Shape":
        text, layers = skeleton.config.get_text_config(), text_layers(skeleton)
        inside = {parameter for layer in layers for parameter in layer.parameters()}
        inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        inner = inner if isinstance(inner, int) else max(inner)
        if experts := getattr(text, "num_experts_per_tok", None) or getattr(
            text, "top_k_experts", None
        ):
            each = getattr(text, "moe_intermediate_size", None) or inner
            inner = experts * (each + text.hidden_size // 2)  # Each keeps a copy of the token.
        mixers = list(filter(None, map(mixer_of, layers)))
        return cls(
            whole=Part.of(skeleton.parameters()),
            layer=max((Part.of(layer.parameters()) for layer in layers), default=Part(0, 0)),
            root=Part.of(set(skeleton.parameters()) - inside),
            head=Part.of(skeleton.get_output_embeddings().parameters()),
            quantisable=quantised.count(skeleton),
            layers=len(layers),
            depth=text.num_hidden_layers,
            heads=text.num_attention_heads,
            kv_heads=min(map(kv_heads, layer_configs(text))),
            hidden=text.hidden_size,
            inner=inner,
            queries=text.num_attention_heads * max(map(head_size, layer_configs(text))),
            mixed=sum(map(_kept_by, mixers)) / text.num_hidden_layers,
            cache=kv_bytes_per_token(text, 1),
            has_experts=bool(blocks(skeleton)),
            compiles=bool(layers) and not blocks(skeleton) and not (mixers and obstacle(skeleton)),
        )
