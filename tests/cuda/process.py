"""A process of its own for patches that can't be undone, forked from the preloaded server."""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def patched_process(patch):
    """Calls `patch` in a new process, and yields a way to call other functions there."""
    command = [sys.executable, "-X", "preloaded", "-c", f"import {__name__} as own; own.serve()"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # A real GPU would answer some of the questions.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=environment, **options) as process:

        def call(function, *args, **kwargs):
            pickle.dump((function, args, kwargs), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
            if error is not None:
                raise error
            return result

        try:
            call(patch)
            yield call
        finally:
            process.kill()


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that what is printed can't mix with the answers
    while True:
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*args, **kwargs), None
        except (Exception, pytest.fail.Exception) as error:
            traceback.print_exc()
            unpicklable = type(error).__module__.startswith("torch") or not isinstance(
                error, Exception
            )
            answer = None, RuntimeError(str(error)) if unpicklable else error
        pickle.dump(answer, answers)
        answers.flush()
