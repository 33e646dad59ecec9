import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


def _start():
    # Triton reads this when it is imported.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    from tests.kernels import shims

    shims.install()


def _call(name, *args):
    from tests.kernels import cases

    try:
        return getattr(cases, name)(*args)
    except Exception as error:  # The compilers' own errors hold what can't be pickled.
        raise RuntimeError(str(error)) from error


@pytest.fixture(scope="package")
def interpreted():
    """Calls a function of `cases` by its name, in a process that interprets Triton."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as pool:
        yield lambda *args: pool.submit(_call, *args).result()
