"""Recurrent layers on a prefix tree, with the weights of a model's own modules.

Each kind is what comes before its recurrence, and what comes after. Both are compiled on a GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from env_runners.models.families import MixerKind, family
from learner.core.forward import compiling
from learner.core.forward.recurrence import Lineage, Steps, scan
from learner.core.forward.token_split import UNSPLIT, TokenSplit

Prepared = tuple[Steps | None, tuple[Tensor, ...]]  # and what else the second half takes


class Paths(NamedTuple):
    parents: Tensor  # [T + 1], as `Lineage` has them
    split: TokenSplit = UNSPLIT


def convolve(convolution: Any, inputs: Tensor, paths: Paths) -> Tensor:
    """A causal convolution of each channel of `inputs` [T, C], along each token's own path."""
    parents, split = paths
    padded = pad(split.by_heads(inputs)[0], (0, 0, 0, 1))
    oldest, *later = split.own(convolution.weight)[:, 0].T.float().contiguous()
    total = padded * oldest
    for weight in later:
        total = torch.addcmul(total.index_select(0, parents), padded, weight)
    total = total[:-1] if convolution.bias is None else total[:-1] + split.own(convolution.bias)
    return split.by_tokens(total.to(inputs.dtype))


def _delta_steps(mixer: Any, mixed: Tensor, beta: Tensor, rate: Tensor, paths: Paths) -> Steps:
    mixed = silu(convolve(mixer.conv1d, mixed, paths))
    query, key, value = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    return Steps(
        query.unflatten(1, (-1, mixer.head_k_dim)),
        key.unflatten(1, (-1, mixer.head_k_dim)),
        value.unflatten(1, (-1, mixer.head_v_dim)),
        -mixer.A_log.float().exp() * softplus(rate.float() + mixer.dt_bias),
        beta.sigmoid(),
    )


def _before_delta_net(mixer: Any, hidden: Tensor, paths: Paths) -> Prepared:
    projected = mixer.in_proj_qkv(hidden), mixer.in_proj_b(hidden), mixer.in_proj_a(hidden)
    return _delta_steps(mixer, *projected, paths), (mixer.in_proj_z(hidden),)


def _before_interleaved(mixer: Any, hidden: Tensor, paths: Paths) -> Prepared:
    projected = mixer.in_proj_qkvz(hidden[None]), mixer.in_proj_ba(hidden[None])
    *mixed, gate, beta, rate = (x[0] for x in mixer.fix_query_key_value_ordering(*projected))
    joined = torch.cat([part.flatten(1) for part in mixed], 1)
    return _delta_steps(mixer, joined, beta, rate, paths), (gate,)


def _after_delta_net(mixer: Any, scanned: Tensor, gate: Tensor) -> Tensor:
    return mixer.out_proj(mixer.norm(scanned, gate.reshape(scanned.shape)).flatten(1))


def _before_mamba2(mixer: Any, hidden: Tensor, paths: Paths) -> Prepared:
    inner, state = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    gate, mixed, step = mixer.in_proj(hidden).split([inner, mixer.conv_dim, mixer.num_heads], -1)
    mixed = silu(convolve(mixer.conv1d, mixed, paths))
    inputs, key, query = mixed.split([inner, state, state], -1)
    inputs = inputs.unflatten(1, (mixer.num_heads, -1))
    step = softplus(step.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    steps = Steps(
        query.unflatten(1, (mixer.n_groups, -1)),
        key.unflatten(1, (mixer.n_groups, -1)),
        (inputs * step[..., None]).to(inputs.dtype),
        -mixer.A_log.float().exp() * step,
    )
    return steps, (inputs, gate)


def _after_mamba2(mixer: Any, scanned: Tensor, inputs: Tensor, gate: Tensor) -> Tensor:
    scanned = (scanned.float() + mixer.D[:, None] * inputs).flatten(1)
    return mixer.out_proj(mixer.norm(scanned, gate).to(gate.dtype))


def _short_convolution(mixer: Any, hidden: Tensor, paths: Paths) -> Prepared:
    gate_in, gate_out, inputs = mixer.in_proj(hidden).chunk(3, -1)
    return None, (mixer.out_proj(gate_out * convolve(mixer.conv, gate_in * inputs, paths)),)


class Halves(NamedTuple):
    before: Callable[[Any, Tensor, Paths], Prepared]
    after: Callable[..., Tensor] | None = None  # where there is a recurrence


KINDS: dict[MixerKind, Halves] = {
    "delta_net": Halves(_before_delta_net, _after_delta_net),
    "interleaved_delta_net": Halves(_before_interleaved, _after_delta_net),
    "mamba2": Halves(_before_mamba2, _after_mamba2),
    "short_convolution": Halves(_short_convolution),
}


def has_recurrence(config: Any) -> bool:
    kind = family(config).mixer
    return kind is not None and KINDS[kind].after is not None


def on_tree(kind: MixerKind, mixer: Any, lineage: Lineage, compiles: bool) -> Callable[..., Tensor]:
    """Returns a forward pass for `mixer` that follows the tree."""
    kernel: Any = compiling.compiled if compiles else lambda function: function
    before, after = KINDS[kind]

    def forward(hidden_states: Tensor, **_: Any) -> Tensor:
        steps, rest = kernel(before)(mixer, hidden_states[0], Paths(lineage.parents, lineage.split))
        return (kernel(after)(mixer, scan(steps, lineage), *rest) if after else rest[0])[None]

    return forward
