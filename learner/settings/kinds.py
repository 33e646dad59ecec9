"""What a key's declaration is made of: types with limits, and marks for how it is treated."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field


class Trait(Enum):
    MAY_CHANGE = auto()  # between a run and its resumption
    EXPORTED = auto()  # `cohort export` takes it
    VERBATIM = auto()  # on the command line, where YAML would make a mapping of "Note: be brief"
    PATH = auto()  # if it looks like one, or else a Hub id or text
    FOLDER = auto()  # always a path
    DATA = auto()  # a source of rows, or several by name
    CODE = auto()  # a function or `file.py:name`, or a list of those
    OBJECTS = auto()  # may hold anything from Python, as data and code may


class Limits(NamedTuple):
    """Words for the values allowed, where pydantic's own wouldn't help."""

    text: str


class Ignored(NamedTuple):
    """When the other keys leave this one with no effect, which is then warned about."""

    when: Callable[[Any], object]
    since: str


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


T = TypeVar("T")
Free = Annotated[T, Trait.MAY_CHANGE]
Exported = Annotated[T, Trait.EXPORTED]
Several = Annotated[list[T], BeforeValidator(listed)]

Int = Annotated[int, BeforeValidator(_no_bool)]
Float = Annotated[float, BeforeValidator(_no_bool), Field(allow_inf_nan=False)]
Count = Annotated[Int, Field(ge=1)]
Natural = Annotated[Int, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]
Fraction = Annotated[Float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Code = Text | Callable[..., Any]
Auto = Literal["auto"]

# vLLM raises lower temperatures to 0.01 without saying so to the learner.
TEMPERATURES = "from 0.01 up to, but not including, 10"
Temperature = Annotated[Float, Field(ge=0.01, lt=10)]
