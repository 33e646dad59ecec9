"""Runs in each process that a test starts, to spare its imports and exit the garbage collector."""

import atexit
import gc

gc.set_threshold(20_000, 10, 100)
atexit.register(gc.freeze)
