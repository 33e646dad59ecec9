"""Sharing an update among ranks, replicated or sharded. Imports `samples` and `oom_errors`."""
