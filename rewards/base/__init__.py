"""Errors, secrets, processes and users' code, for all three packages. Imports none of them."""
