"""Validates the `rewards` setting on the driver, and turns it into picklable `Reward` records."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from types import CodeType
from typing import Any

import rewards as built_ins
from rewards.base.errors import InputError, error_context, suggestion
from rewards.base.user_code.isinstance_scan import tests_types
from rewards.base.user_code.loading import is_reference, load
from rewards.base.user_code.pickling import name_of, serialize

KEYS = ("fn", "weight", "format", "name", "args")
FORMATS = ("auto", "text", "messages", "verl")
TRL_KEYWORDS = (
    *("prompts", "completions", "completion_ids", "prompt_messages", "completion_messages"),
    *("trainer_state", "log_metric", "log_extra"),
)
VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_KEYWORDS = tuple(f"{keyword}s" for keyword in VERL_KEYWORDS)
ASYNC_CONCURRENCY = 32

Pin = Callable[[str, str | None], str | None]  # from a model and its revision to the Hub's commit


@dataclass(frozen=True)
class Reward:
    """A pickled reward function, with its settings and what its signature takes."""

    name: str
    weight: float
    format: str
    pickled: bytes = field(repr=False)  # (function, options)
    options: frozenset[str]  # keywords that are already bound; no column replaces them
    named: frozenset[str]  # the other parameters
    required: frozenset[str]
    takes_any: bool  # has **kwargs
    concurrency: int  # completions in progress at once if the function is async, else 0
    copied: frozenset[str]  # the options from `args`, of which each call gets a copy
    tests_types: bool  # may test its arguments' types in a way that a `Probe` can't detect
    positional: int  # how many of verl's arguments go by position
    built_in: str = ""  # its name among the built-ins, if it is one

    @property
    def takes_verl_batches(self) -> bool:
        return "solution_strs" in self.named

    @property
    def needs_sandbox(self) -> bool:
        return bool(self.built_in) and "sandbox" in self.options

    def takes(self, keyword: str) -> bool:
        return keyword in self.named or (self.takes_any and keyword not in self.options)


def prepare(entries: Sequence[Any], pin: Pin | None = None, sandbox: Any = None) -> list[Reward]:
    """Validate the entries. `pin` fixes a reward model's commit, so all workers load the same.

    The built-ins that run a model's code get `sandbox`, in place of bubblewrap.
    """
    prepared: dict[str, Reward] = {}
    for index, entry in enumerate(entries):
        with error_context(f"rewards[{index}]"):
            mapping = entry if isinstance(entry, Mapping) else {"fn": entry}
            reward = _parse_entry(mapping, pin, sandbox)
        name, count = reward.name, 1
        while name in prepared:
            count += 1
            name = f"{reward.name}_{count}"
        prepared[name] = replace(reward, name=name)
    return list(prepared.values())


def check_columns(rewards: Sequence[Reward], columns: Collection[str]) -> None:
    """Refuse a dataset that can't give each function what it asks for."""
    for reward in rewards:
        if reward.format == "verl":
            has_gold = "answer" in columns or "reward_model" in columns
            takes_gold = reward.positional or reward.named & {"ground_truth", "ground_truths"}
            if takes_gold and not has_gold:
                raise InputError(
                    f"Reward {reward.name} takes ground_truth, which comes from a column named "
                    f"answer or reward_model. The dataset has {sorted(columns)}: rename one."
                )
            supplied = set(VERL_BATCH_KEYWORDS if reward.takes_verl_batches else VERL_KEYWORDS)
        else:
            if clash := [key for key in TRL_KEYWORDS if key in columns and reward.takes(key)]:
                raise InputError(
                    f"The dataset's column {clash[0]!r} can't reach reward {reward.name}, which "
                    "gets Cohort's own argument of that name. Rename the column."
                )
            supplied = {*TRL_KEYWORDS, *columns}
        if missing := sorted(reward.required - supplied):
            remedy = "Add a column of that name, rename the parameter, or set it under `args`."
            if reward.format == "verl":
                remedy = "Set it under `args`, or read it from extra_info."
            elif {"solution_str", "solution_strs"} & set(missing):
                remedy = "For a verl function, write {fn: ..., format: verl}."
            raise InputError(
                f"Reward {reward.name} requires {', '.join(map(repr, missing))}, but is only given "
                f"{', '.join(sorted(supplied))}.{suggestion(missing[0], supplied)} {remedy}"
            )


def _parse_entry(entry: Mapping[str, Any], pin: Pin | None, sandbox: Any) -> Reward:
    for key in entry:
        if key not in KEYS:
            raise InputError(
                f"unknown key {key!r}.{suggestion(key, KEYS)} The keys are {', '.join(KEYS)}; "
                "a function's own options go under `args`."
            )
    if "fn" not in entry:
        raise InputError("`fn` is missing. Give a built-in's name or file.py:function.")
    function, name = _resolve_function(entry["fn"])
    name, weight = entry.get("name", name), entry.get("weight", 1.0)
    form, args = entry.get("format", "auto"), entry.get("args", {})
    if not isinstance(name, str) or not name:
        raise InputError(f"name is {name!r}, but must be text.")
    if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
        raise InputError(f"the weight of {name} is {weight!r}, but must be a finite number.")
    if form not in FORMATS:
        raise InputError(
            f"the format of {name} is {form!r}, but must be one of {', '.join(FORMATS)}."
            + suggestion(form, FORMATS)
        )
    if not isinstance(args, Mapping) or not all(isinstance(key, str) for key in args):
        raise InputError(f"args of {name} is {args!r}, but must map option names to values.")
    copied = frozenset(args)
    if isinstance(function, functools.partial) and not function.args:
        args = {**function.keywords, **args}
        function = function.func

    parameters = list(inspect.signature(function).parameters.values())
    positional = _verl_positions(parameters, args) if form == "verl" else 0
    parameters = parameters[positional:]
    if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
        raise InputError(f"{name} is called with keywords, so remove the / from its parameters.")
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    is_built_in = str(getattr(function, "__module__", "")).startswith(f"{built_ins.__name__}.")
    if is_built_in:
        args = _built_in_options(name, named, args)
        if "sandbox" in named:
            args["sandbox"] = sandbox or named["sandbox"].default
        form = "text" if form == "auto" else form
        if pin and "revision" in args:
            args["revision"] = _pinned_revision(pin, args["model_id"], args["revision"])
    for key in args:
        if key in (VERL_KEYWORDS + VERL_BATCH_KEYWORDS if form == "verl" else TRL_KEYWORDS):
            raise InputError(f"Cohort passes {key!r} to {name} itself. Remove it from args.")
        if key not in named and not takes_any:
            raise InputError(f"{name} has no parameter {key!r}.{suggestion(key, named)}")
    if form == "auto" and any(_hints_messages(named.get(k)) for k in ("prompts", "completions")):
        form = "messages"
    free = {key: p for key, p in named.items() if key not in args}
    codes: list[CodeType] = [function.__code__] if inspect.isfunction(function) else []
    takes_text = takes_any or "prompts" in free or "completions" in free
    pickled = serialize((function, dict(args)), name, codes)
    return Reward(
        name=name,
        weight=float(weight),
        format=form,
        pickled=pickled,
        options=frozenset(args),
        named=frozenset(free),
        required=frozenset(key for key, p in free.items() if p.default is p.empty),
        takes_any=takes_any,
        concurrency=_concurrency(function, name, args),
        copied=copied,
        tests_types=takes_text and tests_types(codes),
        positional=positional,
        built_in=function.__name__ if is_built_in else "",
    )


def _verl_positions(parameters: Sequence[inspect.Parameter], args: Mapping[str, Any]) -> int:
    """Count the arguments to pass by position, as verl's `prime` manager does for any names."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    first = [p for p in parameters[:4] if p.kind in kinds and p.name not in args]
    first = first[:3] + [p for p in first[3:] if p.default in (p.empty, None)]
    names = [p.name for p in first]
    in_order = all(
        name == ours or name not in VERL_KEYWORDS + VERL_BATCH_KEYWORDS
        for name, ours in zip(names, VERL_KEYWORDS, strict=False)
    )
    by_keyword = "solution_str" in names and all(p.kind is not p.POSITIONAL_ONLY for p in first)
    by_keyword = by_keyword and all(
        p.name in VERL_KEYWORDS or p.default is not p.empty for p in first
    )
    return len(first) if len(first) >= 3 and in_order and not by_keyword else 0


def _pinned_revision(pin: Pin, model_id: str, revision: str | None) -> str | None:
    try:
        return pin(model_id, revision)
    except (OSError, InputError) as error:
        raise InputError(f"the reward model {model_id} can't be read: {error}") from None


def _resolve_function(fn: Any) -> tuple[Callable[..., Any], str]:
    if isinstance(fn, str) and fn in built_ins.__all__:
        return getattr(built_ins, fn), fn
    if isinstance(fn, str) and not is_reference(fn):
        if fn.endswith(".py"):
            raise InputError(f"{fn!r} names no function. Write {fn}:function.")
        raise InputError(
            f"{fn!r} is neither file.py:function nor a built-in ({', '.join(built_ins.__all__)})."
            + (
                suggestion(fn, built_ins.__all__)
                or f" For a reward model, write {{fn: reward_model, args: {{model_id: {fn}}}}}."
            )
        )
    function = load(fn) if isinstance(fn, str) else fn
    name = fn.rpartition(":")[2] if isinstance(fn, str) else name_of(fn)
    if hasattr(function, "save_pretrained"):
        raise InputError(
            f"{name} is a loaded model. Write {{fn: reward_model, args: {{model_id: ...}}}} with "
            "its Hub id or folder."
        )
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{fn!r} must be a function, or an instance with a __call__ method.")
    return function, name


def _built_in_options(
    name: str, parameters: Mapping[str, inspect.Parameter], args: Mapping[str, Any]
) -> dict[str, Any]:
    """Validate a built-in's options against its annotations, and fill in the defaults."""
    import pydantic  # here, since every reward worker imports this module

    options = {key: p for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    for key in args:
        if key not in options:
            raise InputError(
                f"{name} has no option {key!r}.{suggestion(key, options)} "
                f"Its options: {', '.join(options) or 'none'}."
            )
    checked = {}
    for key, option in options.items():
        value = args.get(key, option.default)
        if value is option.empty:
            raise InputError(f"{name} needs {key}. Write {{fn: {name}, args: {{{key}: ...}}}}.")
        try:
            checked[key] = pydantic.TypeAdapter(option.annotation).validate_python(value)
        except pydantic.ValidationError as error:
            raise InputError(f"{key} of {name} is {value!r}. {error.errors()[0]['msg']}.") from None
    return checked


def _hints_messages(parameter: inspect.Parameter | None) -> bool:
    """Whether it is annotated as a list of lists, and not as possibly a list of strings."""
    text = re.sub(r"[\w.]+\.", "", str(parameter.annotation)).lower() if parameter else ""
    nested = re.match(r"(list|sequence)\[(list|sequence)\b", text)
    return bool(nested) and not re.search(r"(list|sequence)\[str\]|\| str\]", text)


def _concurrency(function: Callable[..., Any], name: str, args: Mapping[str, Any]) -> int:
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        return 0
    limit = args.get("max_concurrency", ASYNC_CONCURRENCY)
    if not isinstance(limit, int) or limit < 1:
        raise InputError(f"max_concurrency of {name} is {limit!r}, but must be 1 or more.")
    return limit
