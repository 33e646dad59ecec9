"""Releases the OpenMP threads that torch computes with on a CPU."""

import ctypes

import torch  # noqa: F401  # Loads OpenMP.

SOFT = 1  # OpenMP's `omp_pause_soft`, which keeps settings such as the number of threads


def dismiss_workers() -> None:
    """End the calling thread's OpenMP workers, until it next computes something.

    Each thread that computes gets its own. While a process has more than it has cores, idle or
    not, they all sleep between operations, and waking them slows a step by about a fifth.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(SOFT)
