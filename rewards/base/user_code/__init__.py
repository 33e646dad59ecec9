"""Loads users' files, and pickles their code by value. Imports only `rewards.base.errors`."""
