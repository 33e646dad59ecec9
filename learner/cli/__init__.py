"""The `cohort` commands and their output. May import anything, once a command needs it."""

from learner.cli.commands import main

__all__ = ["main"]
