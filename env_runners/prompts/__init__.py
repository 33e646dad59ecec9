"""Turns rows, messages and images into token ids. Imports `models` and `rewards`."""
