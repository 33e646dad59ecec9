"""What a check is, and what it gives back."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

# How a check fares without a GPU: run by default, run only when asked for, or never run.
CpuForm = Literal["quick", "slow"] | None
Row = dict[str, str]  # of a table of speeds


class Difference(NamedTuple):
    """How far a path is from its plain twin."""

    name: str
    value: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.value <= self.tolerance  # NaN fails.

    def __str__(self) -> str:
        return f"{self.name} {self.value:.2g} {'≤' if self.passed else '>'} {self.tolerance:g}"


class Check(NamedTuple):
    name: str
    # `module:function`. It takes a device and `arguments`, and yields Differences or Rows.
    function: str
    arguments: Mapping[str, Any] = {}
    gpus: int = 1
    bf16: bool = False  # whether the GPU must have it
    packages: tuple[str, ...] = ()  # that it imports
    gpu_packages: tuple[str, ...] = ()  # that its CPU form does without
    cpu_form: CpuForm = "quick"
