"""The training loop, its actors and its outputs. Imports anything but `cli` and `algorithm`."""
