"""Sharing an update among ranks, by samples or by tokens. Imports `samples` and `oom_errors`."""
