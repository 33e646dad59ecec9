"""Cohort's loggers, which mask secrets."""

import logging
import traceback

from rewards.base.secret_masker import hidden


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = hidden(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = hidden("".join(traceback.format_exception(record.exc_info[1])))
        record.exc_info = None
    return True


logger = logging.getLogger("cohort")
logger.addFilter(_hide_secrets)

# What the run is doing just now. Only the command line's progress bar shows it.
activity = logging.getLogger("cohort.activity")
activity.propagate = False
activity.addHandler(logging.NullHandler())


def show_by_default() -> None:
    """Shows messages from INFO up, unless the script has set up logging itself."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
