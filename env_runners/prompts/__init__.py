"""Turns rows, messages and images into token ids. Imports `weights` and `rewards`."""
