"""The checks behind `python -m benchmarks.gpu`: each GPU path against a plain twin.

`catalogue` lists them, `run_checks` goes through them, and `isolation` gives each a process.
Those import no torch. The checks themselves are in `kernels`, `memory`, `training` and `speed`.
"""
