import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


def _start():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real card would answer some of the questions.
    from tests.cuda import fake

    fake.pretend()


def _call(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if type(error).__module__.startswith("torch"):  # These hold what can't be pickled.
            raise RuntimeError(str(error)) from error
        raise


@pytest.fixture(scope="package")
def on_fake_gpu():
    """Calls a function in a process that has the fake GPU, and returns its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as pool:
        yield lambda *args, **kwargs: pool.submit(_call, *args, **kwargs).result()
