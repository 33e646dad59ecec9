"""Which failures are worth another try, and how many tries there are."""

import signal
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import NoReturn

from ray.exceptions import OutOfMemoryError, RayTaskError

from learner.core.forward.compiling import KernelError
from learner.core.objective.logprob_gaps import GapError
from learner.core.oom_errors import out_of_gpu_memory, out_of_host_memory
from learner.monitoring.logs import logger
from rewards.base.errors import InputError

OUT_OF_HOST_MEMORY = (
    "Give the machine or its container more, or end other programs there. `cohort check` shows "
    "what the run keeps in it. Lower max_prompt_length or max_completion_length if you train on "
    "CPUs."
)
OUT_OF_GPU_MEMORY = {
    "learner": (
        "Lower max_prompt_length or max_completion_length, or make room with optim: adamw_8bit, "
        "lora_rank, load_in_4bit, more learners or a larger context_parallel_size."
    ),
    "runner": (
        "Lower max_groups_per_env_runner, max_prompt_length, or gpu_memory_utilization under "
        "engine_args."
    ),
}


class LearnerLost(RuntimeError):
    """A learner died or failed, so that the group can't go on."""


class GroupsLost(RuntimeError):
    """Sampled groups were lost with their node before the learners had them."""


class Interrupted(Exception):
    """`GRPO.interrupt` was called. The iteration was dropped before it changed any weight."""


def unwrap(error: BaseException) -> BaseException:
    return error.cause if isinstance(error, RayTaskError) else error


def raise_if_final(error: BaseException, role: str) -> None:
    """Raises what a retry would only repeat: bad input, a kernel's error, a log-prob gap, OOM."""
    cause = unwrap(error)
    if isinstance(cause, InputError | KernelError | GapError):
        raise cause
    # The first is how Ray says that it killed an actor.
    if isinstance(cause, OutOfMemoryError) or out_of_host_memory(cause):
        raise MemoryError(f"A {role} ran out of host memory (RAM). {OUT_OF_HOST_MEMORY}") from cause
    if out_of_gpu_memory(cause):
        raise MemoryError(f"A {role} ran out of memory. {OUT_OF_GPU_MEMORY[role]}") from cause


def refusal(reason: str) -> Callable[..., NoReturn]:
    """Makes a method that raises, to override one of RLlib's that has no meaning here."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"This method of RLlib's doesn't apply to Cohort: {reason}.")

    return refuse


@contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """Puts off a first Ctrl-C until the block is over, unless the program handles it itself."""
    usual = signal.default_int_handler
    if current_thread() is not main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return

    def hold(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        logger.warning("Finishing the update. Another Ctrl-C may lose what hasn't been saved.")

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        pressed = signal.signal(signal.SIGINT, usual) is not hold
    if pressed:
        raise KeyboardInterrupt


class Failures:
    """Counts recoveries since the run last got further than it had been.

    Among hundreds of runners a few are always failing. So theirs count only as often as one
    suspect comes up: the same slot, or the same tasks.
    """

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit, self._general, self._furthest = limit, 0, 0
        self._suspects: Counter[str] = Counter()

    def reached(self, iteration: int) -> None:
        if iteration > self._furthest:
            self._furthest, self._general = iteration, 0
            self._suspects.clear()

    def record(self, error: Exception, suspects: Collection[str] = ()) -> None:
        self.total += 1
        self._general += not suspects
        self._suspects.update(suspects)
        recent = self._general + max(self._suspects.values(), default=0)
        if recent > self._limit:
            raise RuntimeError(
                f"Giving up after {recent} failures with no progress between them "
                f"(max_failures is {self._limit}). The last: {error}"
            ) from error
        tries = f"{recent} of {self._limit} tries"
        logger.warning(f"Recovering ({tries}): {error}", exc_info=error.__cause__)
