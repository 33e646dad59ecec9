"""AdamW in fp32 or in 8 bits, on this rank's own part of each parameter."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from learner.core.optim import cpu_offload
from learner.core.parallel.data_parallel import local

EPSILON = 1e-8
MOMENTS = ("exp_avg", "exp_avg_sq")
BLOCK = 256  # values that share a scale, in bitsandbytes' kernel
PIECE_ON_A_CPU = 4096 * BLOCK
SMALLEST_IN_8_BITS = 4096  # Smaller tensors, such as norms, are sensitive and save nothing.


class Adam(torch.optim.Optimizer):
    """AdamW that allocates its state up front, can offload it, and decays no biases or norms.

    torch's and bitsandbytes' own make their state in the first step, where running out of memory
    would leave some weights changed. The latter also waits for the GPU after every tensor.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        eight_bit: bool = False,
        offloads: bool = False,
    ) -> None:
        trained = [p for p in model.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        super().__init__([g for g in groups if g["params"]], {"lr": 0.0, "betas": betas})
        self._device = local(trained[0]).device
        self._offloads = offloads and cpu_offload.can_offload(local(trained[0]))
        self._prefetch: cpu_offload.Prefetch | None = None  # between `onload` and `offload`
        self._stepped = False  # since `onload`. Until then, `state` holds the host's tensors.
        for parameter in trained:
            quantised = eight_bit and parameter.numel() >= SMALLEST_IN_8_BITS
            self.state[parameter] = _template(local(parameter), quantised)
        templates = [state[kind] for state, kind in self._on_device()]
        if self._offloads:
            self._set_state_tensors(cpu_offload.pinned_zeros(templates))
        else:
            self._set_state_tensors(
                [torch.zeros_like(one, device=self._device) for one in templates]
            )

    def reset(self) -> None:
        """Zeroes the state in place."""
        self.offload()
        for state in self.state.values():
            for tensor in state.values():
                tensor.zero_()

    def onload(self) -> None:
        """Starts to copy offloaded state to the GPU. Only the first step waits for it."""
        if self._offloads and self._prefetch is None:
            pinned = [state[kind] for state, kind in self._on_device()]
            self._prefetch = cpu_offload.Prefetch(pinned, self._device)

    def offload(self) -> None:
        """Frees the GPU of offloaded state. The host's is up to date when this returns."""
        if self._prefetch is not None:
            copies = self._prefetch.wait()
            if self._stepped:
                cpu_offload.download(copies, self._prefetch.pinned)
                self._set_state_tensors(self._prefetch.pinned)
            self._prefetch, self._stepped = None, False

    def _on_device(self) -> Iterator[tuple[dict[str, Tensor], str]]:
        """Yields the state that a step needs on the device: all but the 8-bit kernel's `step`."""
        for state in self.state.values():
            yield from ((state, kind) for kind in state if kind != "step" or not _is_8_bit(state))

    def _set_state_tensors(self, tensors: Sequence[Tensor]) -> None:
        for (state, kind), tensor in zip(self._on_device(), tensors, strict=True):
            state[kind] = tensor

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if self._prefetch is not None and not self._stepped:
            self._set_state_tensors(self._prefetch.wait())
            self._stepped = True
        for group in self.param_groups:
            (beta1, beta2), plain = group["betas"], []
            common = {"lr": group["lr"], "beta1": beta1, "beta2": beta2, "eps": EPSILON}
            common["weight_decay"] = group["weight_decay"]
            for parameter in (p for p in group["params"] if p.grad is not None):
                state, own = self.state[parameter], (local(parameter), local(parameter.grad))
                if _is_8_bit(state):
                    _step_in_8_bits(*own, state, common)
                else:
                    plain.append((*own, *(state[kind] for kind in MOMENTS), state["step"]))
            if plain:
                weights, gradients, means, squares, steps = zip(*plain, strict=True)
                torch._foreach_add_(steps, 1)
                common |= {"amsgrad": False, "maximize": False}
                torch._fused_adamw_(weights, gradients, means, squares, (), steps, **common)

    def copy(self, parameter: Tensor) -> dict[str, Tensor]:
        """Copies a parameter's state to the host, for `entries` to read."""
        return {kind: own.to("cpu", copy=True) for kind, own in self.state[parameter].items()}

    def load(self, parameter: Tensor, kind: str, values: Tensor) -> None:
        """Loads one tensor that `entries` gave."""
        state = self.state[parameter]
        if kind != "step" and _is_8_bit(state):
            values, scales = _encode(values.cpu(), _code(kind, torch.device("cpu")))
            state[f"{kind}_scales"].copy_(scales)
        state[kind].copy_(values)


def entries(state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields a parameter's state in fp32 on the host, which any layout and `optim` can load."""
    yield "step", state["step"].cpu()
    for kind in MOMENTS:
        values = state[kind].cpu()
        if _is_8_bit(state):
            scales = state[f"{kind}_scales"].cpu().repeat_interleave(BLOCK)[: values.numel()]
            values = _code(kind, values.device)[values.int()] * scales.view_as(values)
        yield kind, values


def _template(own: Tensor, quantised: bool) -> dict[str, Tensor]:
    """The shapes and dtypes of a parameter's state. Only its step takes any memory."""
    state, dtype = {"step": torch.zeros((), device="cpu")}, torch.uint8 if quantised else own.dtype
    for kind in MOMENTS:
        state[kind] = torch.empty(own.shape, dtype=dtype, device="meta")
        if quantised:
            state[f"{kind}_scales"] = torch.empty(-(-own.numel() // BLOCK), device="meta")
    return state


def _is_8_bit(state: dict[str, Tensor]) -> bool:
    return state["exp_avg"].dtype == torch.uint8


@cache
def _code(kind: str, device: torch.device) -> Tensor:
    """The 256 values that a byte stands for, in rising order, as shares of its block's scale."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=kind == "exp_avg").to(device)


def _encode(values: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises by blocks. bitsandbytes' own would shrink a block whose extreme is negative."""
    blocks = pad(values.flatten(), (0, -values.numel() % BLOCK)).view(-1, BLOCK)
    low, high = blocks.aminmax(dim=1)
    scales = torch.maximum(high, low / code[0]) if code[0] < 0 else high
    shares = (blocks / scales[:, None]).nan_to_num_(0.0).flatten()[: values.numel()]
    indices = torch.bucketize(shares, (code[1:] + code[:-1]) / 2, out_int32=True)
    return indices.view_as(values), scales


def _step_in_8_bits(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], common: dict[str, Any]
) -> None:
    from bitsandbytes.functional import optimizer_update_8bit_blockwise

    step, size = int(state["step"].add_(1)), weight.numel()
    # On a CPU the kernel makes several fp32 copies of whatever it is given.
    piece = PIECE_ON_A_CPU if weight.is_cpu else max(1, size)
    for start in range(0, size, piece):
        own = gradient, weight, state["exp_avg"], state["exp_avg_sq"]
        gradients, weights, means, squares = (t.view(-1)[start : start + piece] for t in own)
        blocks = slice(start // BLOCK, -(-(start + piece) // BLOCK))
        optimizer_update_8bit_blockwise(
            "adam",
            gradients,
            weights,
            means,
            squares,
            qmap1=_code("exp_avg", weight.device),
            qmap2=_code("exp_avg_sq", weight.device),
            absmax1=state["exp_avg_scales"][blocks],
            absmax2=state["exp_avg_sq_scales"][blocks],
            step=step,
            beta3=0.0,
            alpha=0.0,
            **common,
        )
