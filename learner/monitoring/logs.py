"""Where Cohort's messages go."""

import logging

logger = logging.getLogger("cohort")

# What the run is doing just now. Only the command line's progress bar shows it.
activity = logging.getLogger("cohort.activity")
activity.propagate = False
activity.addHandler(logging.NullHandler())


def show_by_default() -> None:
    """A script that hasn't set logging up should still see which engine it got."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
