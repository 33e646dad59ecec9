"""The built-in `reasoning_gym`: has a generated task's own grader score the answer."""

import pickle
from functools import cache
from typing import Any

from pydantic import PositiveFloat

from rewards.base.errors import InputError
from rewards.builtin.answer_extraction import ANNOUNCEMENT, marked
from rewards.reasoning import after_thinking
from rewards.sandbox.selection import Sandbox
from rewards.sandbox.session import SandboxError, SandboxLimits, SandboxSession, Stopped
from rewards.workers import outage_wait
from rewards.workers.input_format_probe import text_of

MEMORY_MB = 2048
FULL_MARKS = 1 - 1e-9


def reasoning_gym(
    completions: list[Any],
    question: list[str],
    answer: list[Any],
    metadata: list[Any],
    generator_args: list[Any] | None = None,
    sandbox: Sandbox = Sandbox(),  # noqa: B008
    *,
    partial: bool = False,
    timeout_s: PositiveFloat = 5.0,
    **kwargs: Any,
) -> list[float]:
    """Score 1 where the grader gives full marks, or with `partial` give its own score."""
    requests = []
    for index, completion in enumerate(completions):
        if not isinstance(own := metadata[index], dict) or "source_dataset" not in own:
            raise InputError(f"metadata is {own!r:.100}, which names no source_dataset.")
        task = own["source_dataset"], generator_args[index] if generator_args else {}
        entry = {"question": question[index], "answer": answer[index], "metadata": own}
        requests.append((pickle.dumps(task), pickle.dumps(entry), _answer_in(text_of(completion))))
    limits = SandboxLimits(timeout_s, MEMORY_MB)
    outage_wait.extend(sandbox.patience_s(limits, len(requests)))
    return [
        one if partial else float(one >= FULL_MARKS) for one in _grade(requests, sandbox, limits)
    ]


def _answer_in(text: str) -> str:
    """Return the marked answer, or else what follows the last "answer is", or else the reply."""
    reply = after_thinking(text)
    if (found := marked(reply)) is not None:
        return found
    *before, last = ANNOUNCEMENT.split(reply)
    return last.strip().removesuffix(".").rstrip("*") if before else last.strip()


@cache
def _session(sandbox: Sandbox, limits: SandboxLimits) -> SandboxSession:
    """A worker keeps one sandbox, since importing reasoning-gym takes seconds."""
    return sandbox.start("grader", limits, package="reasoning_gym")


def _grade(requests: list[Any], sandbox: Sandbox, limits: SandboxLimits) -> list[float]:
    """An answer that makes the grader raise or hang is a wrong one."""
    scores: list[float] = []
    while left := requests[len(scores) :]:
        session = _session(sandbox, limits)
        session.send(left, replies=len(left))
        try:
            for _ in left:
                kind, text = session.receive()
                if kind == "broken":
                    raise SandboxError(f"reasoning-gym can't make the task's grader: {text}")
                scores.append(min(1.0, max(0.0, float(text))) if kind == "score" else 0.0)
        except (Stopped, SandboxError) as error:
            session.close()
            _session.cache_clear()
            if isinstance(error, SandboxError):
                raise
            scores.append(0.0)
    return scores
