"""One call of one reward function, inside a worker: its arguments, and checks on its result."""

import asyncio
import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from types import SimpleNamespace
from typing import Any

from rewards.records import RewardRequest
from rewards.specs import Reward
from rewards.user_code.loading import user_traceback
from rewards.workers.deadline import GaveUp
from rewards.workers.probe import Findings, Probe


@dataclass
class Outcome:
    scores: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    failure: str = ""  # it raised, hung or crashed, which another completion may not cause
    mistake: str = ""  # it broke the convention, which no retry will mend
    call_again_as: str = ""  # a format

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value := float(value)):
            self.metrics.setdefault(str(name), []).append(value)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(_json_safe, values))


def call(
    function: Callable[..., Any],
    reward: Reward,
    request: RewardRequest,
    form: str,
    loop: asyncio.Runner,
) -> Outcome:
    outcome, findings = Outcome(), Findings()
    returned: Any = None

    def invoke(arguments: dict[str, Any]) -> Any:
        return function(**{key: value for key, value in arguments.items() if reward.takes(key)})

    try:
        if form == "verl":
            returned = [invoke(_verl_arguments(request, one.text)) for one in request.completions]
            if any(map(inspect.isawaitable, returned)):
                returned = loop.run(wait_for_all(returned))
            returned = _verl_scores(returned, outcome)
        else:
            returned = invoke(_trl_arguments(request, form, findings, outcome))
            if inspect.isawaitable(returned):
                [returned] = loop.run(wait_for_all([returned]))
            if inspect.isgenerator(returned) or isinstance(returned, map):
                returned = list(returned)
    except GaveUp as error:
        return Outcome(mistake=f"gave up. {error}")
    except BaseException as error:  # sys.exit() and Math-Verify's time-out are no Exceptions
        whole = {k: v for k, v in outcome.extras.items() if len(v) == len(request.completions)}
        outcome = Outcome(extras=whole, failure=f"raised:\n{user_traceback(error)}")
    if findings.wants_messages or findings.pretended:
        return Outcome(call_again_as="messages" if findings.wants_messages else "text")
    if not outcome.failure:
        try:
            outcome.scores = _checked(returned, outcome.extras, len(request.completions))
        except ValueError as error:
            return Outcome(mistake=str(error))
    return outcome


async def wait_for_all(awaitables: Iterable[Any]) -> list[Any]:
    """Like gather, but an error leaves nothing running that could spill into the next call."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _trl_arguments(
    request: RewardRequest, form: str, findings: Findings, outcome: Outcome
) -> dict[str, Any]:
    size = len(request.completions)
    prompt: Any = request.prompt
    completions, messages, replies, _ = map(list, zip(*request.completions, strict=True))
    if form == "messages":
        prompt, completions = request.prompt_messages, messages
    elif form == "auto":
        prompt, completions = Probe(prompt, findings), [Probe(c, findings) for c in completions]
    return {
        **{name: [value] * size for name, value in request.columns.items()},
        "prompts": [prompt] * size,
        "completions": completions,
        "completion_ids": [list(chain(*turns)) for turns in replies],
        "prompt_messages": [request.prompt_messages] * size,
        "completion_messages": messages,
        "trainer_state": SimpleNamespace(
            global_step=request.step,
            max_steps=request.max_steps,
            epoch=request.epoch,
            max_completion_length=request.max_completion_length,
            _longest_replies=[max(map(len, turns), default=0) for turns in replies],
        ),
        "log_metric": outcome.log_metric,
        "log_extra": outcome.log_extra,
    }


def _verl_arguments(request: RewardRequest, completion: str) -> dict[str, Any]:
    columns = request.columns
    nested = columns.get("reward_model")
    gold = nested.get("ground_truth") if isinstance(nested, Mapping) else columns.get("answer")
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": completion,
        "ground_truth": gold,
        "extra_info": columns.get("extra_info", columns) or {},
    }


def _verl_scores(results: list[Any], outcome: Outcome) -> list[Any]:
    """A verl function may return {"score": ..., other values to record}."""
    rows = [r if isinstance(r, Mapping) and "score" in r else {"score": r} for r in results]
    for key in dict.fromkeys(key for row in rows for key in row if key != "score"):
        outcome.log_extra(key, [row.get(key) for row in rows])
        for value in outcome.extras[str(key)]:
            if isinstance(value, int | float):
                outcome.log_metric(key, value)
    return [row["score"] for row in rows]


def _checked(returned: Any, extras: dict[str, list[Any]], size: int) -> list[float | None]:
    wanted = f"for {size} completions. Return a list with one number or None for each."
    if not isinstance(returned, list | tuple) and not getattr(returned, "ndim", 0):
        raise ValueError(f"returned 1 value, {reprlib.repr(returned)}, {wanted}")
    if len(returned) != size:
        raise ValueError(f"returned {len(returned)} score{'s' * (len(returned) != 1)} {wanted}")
    for column, values in extras.items():
        if len(values) != size:
            raise ValueError(
                f"gave log_extra {len(values)} values of {column!r} for {size} completions. "
                "Give one for each."
            )
    return [_score(value) for value in returned]


def _score(value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = (value.item() if hasattr(value, "item") else value).__float__()
    except Exception:
        number = math.inf
    if math.isinf(number):
        raise ValueError(f"returned {reprlib.repr(value)}. A score is a finite number or None.")
    return None if math.isnan(number) else number


def _json_safe(value: Any) -> Any:
    """Exact built-in types only: the owner of the worker can't unpickle the user's classes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or type(value) in (bool, int) else str(value)
