"""Reads datasets as validated rows and numbered tasks. Imports `records` and `settings`."""
