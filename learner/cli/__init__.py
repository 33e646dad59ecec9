"""The commands and what they print. Imports anything, but only once a command needs it."""

from learner.cli.commands import main

__all__ = ["main"]
