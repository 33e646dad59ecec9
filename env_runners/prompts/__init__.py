"""Rows, messages and images, to token ids. Imports `weights` and `rewards`."""
