"""Runs in each process that a test starts, a third of whose life would go to the collector."""

import atexit
import gc

gc.set_threshold(20_000, 10, 100)
atexit.register(gc.freeze)
