"""Calls a reward function inside a worker: detects its format, and validates its result."""

import asyncio
import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rewards.base.user_code.loading import user_traceback
from rewards.base.user_code.pickling import is_user_module
from rewards.records import RewardRequest
from rewards.specs import VERL_BATCH_KEYWORDS, Reward
from rewards.workers import truncation
from rewards.workers.arguments import copy_option, trl_arguments, verl_arguments
from rewards.workers.input_format_probe import Findings, Probe, WatchedMessage
from rewards.workers.outage_wait import GaveUp

_detected_formats: dict[Callable[..., Any], str] = {}  # the formats that `_Call.compare` has found


@dataclass
class Outcome:
    scores: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    failure: str = ""  # it raised, hung or crashed, which another completion may not cause
    mistake: str = ""  # it broke the convention, which no retry will fix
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
    own = _Call(function, reward, request, loop)
    with truncation.scoring(request.completions):
        form = _detected_formats.get(function, form) if form == "auto" else form
        return own.find_format() if form == "auto" else own.run(form)


@dataclass(frozen=True)
class _Call:
    function: Any  # a `functools.partial` with the options
    reward: Reward
    request: RewardRequest
    loop: asyncio.Runner
    findings: Findings = field(default_factory=Findings)

    def find_format(self) -> Outcome:
        """Detect the format, by calling with strings that record any use as message lists."""
        outcome, findings = self.run("text", watched=True), self.findings
        if findings.wants_messages:
            return Outcome(call_again_as="messages")
        # A library that the function hands a string to may well ask whether it is a list.
        home = getattr(self.function.func, "__module__", None)
        asked = any(name == home or is_user_module(name, file) for name, file in findings.askers)
        if asked or self.reward.tests_types:
            return self.compare(asked)
        return Outcome(call_again_as="text") if findings.pretended else outcome

    def compare(self, asked: bool) -> Outcome:
        """Call a function that tests types with messages and with strings, and choose a format."""
        messages = self.run("messages", watched=True)
        reads = "completions" in self.findings.read
        misused = self.findings.searched or "'list' object" in messages.failure.rpartition("\n")[2]
        if reads and not misused:
            _detected_formats[self.function] = "messages"
            return messages
        text = self.run("text")
        if reads:  # It may take either kind of completion, but only a string for a prompt.
            return text if any(text.scores) else messages
        differ = messages.scores not in ([], text.scores)
        only_text = any((score or 0) > 0 for score in text.scores) and not any(messages.scores)
        wants_lists = asked or self.findings.read or (text.scores and not any(text.scores))
        if differ and wants_lists and not (only_text or misused):
            return Outcome(
                mistake=f"tests the type of what it is given, and scores strings {text.scores} "
                f"but message lists {messages.scores}. Say which it takes: write "
                "{fn: ..., format: messages}, as TRL gives on chats, or format: text."
            )
        # If all scores are alike, a later row may show more.
        if only_text or misused or len(set(text.scores)) > 1:
            _detected_formats[self.function] = "text"
        return text

    def run(self, form: str, watched: bool = False) -> Outcome:
        outcome, size = Outcome(), len(self.request.completions)
        try:
            returned = self._verl(outcome) if form == "verl" else self._trl(form, watched, outcome)
        except GaveUp as error:
            return Outcome(mistake=f"gave up. {error}")
        except BaseException as error:  # sys.exit() and Math-Verify's time-out are no Exceptions
            whole = {name: cells for name, cells in outcome.extras.items() if len(cells) == size}
            return Outcome(extras=whole, failure=f"raised:\n{user_traceback(error)}")
        try:
            outcome.scores = _checked(returned, outcome.extras, size)
        except ValueError as error:
            return Outcome(mistake=str(error))
        return outcome

    def _trl(self, form: str, watched: bool, outcome: Outcome) -> Any:
        arguments = trl_arguments(self.reward, self.request, as_messages=form == "messages")
        for name in {"prompts", "completions"} & arguments.keys() if watched else ():
            arguments[name] = [self._watched(name, value) for value in arguments[name]]
        logs = {"log_metric": outcome.log_metric, "log_extra": outcome.log_extra}
        return self._resolve(self._invoke(arguments | logs))

    def _watched(self, keyword: str, value: str | list[dict]) -> Any:
        if isinstance(value, str):
            return Probe(value, self.findings)
        return [WatchedMessage(message, keyword, self.findings) for message in value]

    def _verl(self, outcome: Outcome) -> Any:
        """Call as verl does: once for the batch, or for each completion by position or keyword."""
        each = [verl_arguments(self.request, one) for one in self.request.completions]
        if self.reward.takes_verl_batches:
            lists = map(list, zip(*(arguments.values() for arguments in each), strict=True))
            results = self._resolve(
                self._invoke(dict(zip(VERL_BATCH_KEYWORDS, lists, strict=True)))
            )
            return _verl_scores(results, outcome) if isinstance(results, list | tuple) else results
        count = self.reward.positional
        results = [self._invoke({} if count else one, *[*one.values()][:count]) for one in each]
        if any(map(inspect.isawaitable, results)):
            results = self.loop.run(wait_for_all(results))
        return _verl_scores(results, outcome)

    def _invoke(self, keywords: dict[str, Any], *positional: Any) -> Any:
        options = {name: copy_option(self.function.keywords[name]) for name in self.reward.copied}
        taken = {name: value for name, value in keywords.items() if self.reward.takes(name)}
        return self.function(*positional, **taken, **options)

    def _resolve(self, returned: Any) -> Any:
        if inspect.isawaitable(returned):
            [returned] = self.loop.run(wait_for_all([returned]))
        is_lazy = inspect.isgenerator(returned) or isinstance(returned, map)
        return list(returned) if is_lazy else returned


async def wait_for_all(awaitables: Iterable[Any]) -> list[Any]:
    """Like gather, but an error leaves nothing running that could spill into the next call."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _verl_scores(results: Iterable[Any], outcome: Outcome) -> list[Any]:
    """Extract scores from {"score": ..., other values to log} or from (score, details)."""
    results = [r[0] if isinstance(r, tuple) and r else r for r in results]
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
    """Convert to exact built-in types, since the runner can't unpickle the user's classes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or type(value) in (bool, int) else str(value)
