"""The checks behind `python -m benchmarks.gpu`: each GPU path against a plain twin.

`catalogue` lists them, `running` goes through them, and `isolation` gives each its own process.
Those import no torch. The checks themselves are in `kernels`, `memory` and `training`.
"""
