"""Runs in each process that a test starts, to make its start and its exit cheaper."""

import atexit
import gc
import os
import sys

gc.set_threshold(20_000, 10, 100)
atexit.register(gc.freeze)

# These import torch. Any other script or `-c` program can join them with `python -X preloaded`.
HEAVY = ("/cohort", "/transformers", "/default_worker.py", "sweep.py")

heavy = sys.argv[0].endswith(HEAVY) or "preloaded" in sys._xoptions
is_rays = "/ray/" in sys.argv[0] and sys.argv[0].endswith(".py")
if os.environ.get("COHORT_FORK_SERVERS") and (heavy or is_rays):
    import preloading

    preloading.run_in_fork(starts_server=heavy)
