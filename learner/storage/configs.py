"""Reads a config file, a user's or a stored run's. Imports nothing heavy."""

import os
from pathlib import Path
from typing import Any

from learner.settings.config_files import read_yaml, resolve_paths
from learner.settings.key_hints import refuse_unknown
from learner.settings.validation import KEYS
from learner.storage import migration
from rewards.base.errors import error_context


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a config's keys, and makes their paths absolute."""
    values = migration.upgrade_config(read_yaml(path := Path(path)), path)
    with error_context(path):
        refuse_unknown(values, KEYS)
    return resolve_paths(values, path.resolve().parent)
