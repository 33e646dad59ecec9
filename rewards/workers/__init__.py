"""The processes that run reward functions. Imports `base`, `records` and `specs`."""
