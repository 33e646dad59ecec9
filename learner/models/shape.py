"""A model's sizes, as far as they decide its memory and its speed."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from env_runners.models import nf4
from env_runners.models.experts import blocks
from env_runners.models.introspection import (
    head_size,
    kv_bytes_per_token,
    kv_heads,
    layer_configs,
    mixer_of,
    text_layers,
)
from learner.core.forward.startup_probe import obstacle


class Part(NamedTuple):
    """The numbers of parameters in a part of a model."""

    total: int
    trained: int

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> "Part":
        sizes = [(p.numel(), p.requires_grad) for p in parameters]
        return cls(sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained))


def _saved_activations(mixer: Any) -> int:
    """Counts the values that a recurrent layer keeps of each token for the backward pass.

    They are its convolution's input and output, its gate and norm, and each chunk's state.
    """
    channels = sum(part.in_channels for part in mixer.children() if isinstance(part, nn.Conv1d))
    return 2 * channels + 6 * getattr(getattr(mixer, "out_proj", None), "in_features", channels)


def _state_size(mixer: Any) -> int:
    """Counts the values in a recurrent state: the convolution's inputs, and a matrix a head."""
    convolutions = (part for part in mixer.children() if isinstance(part, nn.Conv1d))
    window = sum(part.in_channels * (part.kernel_size[0] - 1) for part in convolutions)
    if hasattr(mixer, "head_k_dim"):  # Gated DeltaNet
        return window + getattr(mixer, "value_dim", 0) * mixer.head_k_dim
    return window + getattr(mixer, "intermediate_size", 0) * getattr(mixer, "ssm_state_size", 0)


def _divisible(text: Any, mixers: list[Any]) -> int:
    """The most ranks that can divide every layer's heads, and any convolution's channels."""
    heads = (getattr(m, key, 0) for m in mixers for key in ("num_v_heads", "num_heads"))
    parts = (part for mixer in mixers for part in mixer.children() if isinstance(part, nn.Conv1d))
    attention = (layer.num_attention_heads for layer in layer_configs(text))
    return math.gcd(*attention, *heads, *(part.in_channels for part in parts))


def _attends(layer: nn.Module) -> bool:
    """Whether a layer has attention. One that is only an MLP counts, to be safe."""
    return mixer_of(layer) is None or hasattr(layer, "self_attn")


class Shape(NamedTuple):
    whole: Part  # with any adapter
    layer: Part  # the largest of the language model's
    root: Part  # all that is outside those layers
    head: Part
    quantisable: int
    largest_trained: int  # of its tensors
    pinned_padding: float  # how much it grows if each tensor is rounded up to a power of two
    layers: int  # 0 if the model marks none, which then can't be recomputed one by one
    depth: int
    attention_layers: int
    recurrent_layers: int
    state: int  # of one recurrent layer, for each sequence
    heads: int
    kv_heads: int
    divisible: int  # by any `context_parallel_size`
    # These are numbers for each token.
    hidden: int
    inner: int  # inside the MLP, or all the experts that the token goes to
    queries: int
    mixed: float  # that recurrent layers keep for the backward pass, as a mean over all layers
    cache: int  # keys and values, of all layers
    has_experts: bool
    compiles: bool  # whether its layers are expected to, on a GPU
    obstacle: str | None  # to sharing prefixes

    @classmethod
    def of(cls, skeleton: Any) -> "Shape":
        text, layers = skeleton.config.get_text_config(), text_layers(skeleton)
        inside = {parameter for layer in layers for parameter in layer.parameters()}
        inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        inner = inner if isinstance(inner, int) else max(inner)
        experts = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
        if experts:
            each = getattr(text, "moe_intermediate_size", None) or inner
            inner = experts * (each + text.hidden_size // 2)  # Each keeps a copy of the token.
        mixers, reason = list(filter(None, map(mixer_of, layers))), obstacle(skeleton)
        sizes = [parameter.numel() for parameter in skeleton.parameters()]
        trained = (p.numel() for p in skeleton.parameters() if p.requires_grad)
        return cls(
            whole=Part.of(skeleton.parameters()),
            layer=max((Part.of(layer.parameters()) for layer in layers), default=Part(0, 0)),
            root=Part.of(set(skeleton.parameters()) - inside),
            head=Part.of(skeleton.get_output_embeddings().parameters()),
            quantisable=nf4.count(skeleton),
            largest_trained=max(trained, default=0),
            pinned_padding=sum(1 << (size - 1).bit_length() for size in sizes) / sum(sizes),
            layers=len(layers),
            depth=text.num_hidden_layers,
            attention_layers=sum(map(_attends, layers)) if mixers else text.num_hidden_layers,
            recurrent_layers=len(mixers),
            state=max(map(_state_size, mixers), default=0),
            heads=text.num_attention_heads,
            kv_heads=min(map(kv_heads, layer_configs(text))),
            divisible=_divisible(text, mixers),
            hidden=text.hidden_size,
            inner=inner,
            queries=text.num_attention_heads * max(map(head_size, layer_configs(text))),
            mixed=sum(map(_saved_activations, mixers)) / text.num_hidden_layers,
            cache=kv_bytes_per_token(text, 1),
            has_experts=bool(blocks(skeleton)),
            compiles=bool(layers) and not blocks(skeleton) and not (mixers and reason),
            obstacle=reason,
        )
