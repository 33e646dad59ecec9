"""Trains on a verifiers taskset. Its pins differ from Cohort's, so it has a Python of its own."""

import json
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
PYTHON = Path(os.environ.get("VERIFIERS_PYTHON", HERE / ".venv/bin/python"))


def ask(*arguments, **variables):
    """Runs bridge.py, which prints its result last. Its harness needs the `uv` beside PYTHON."""
    path = {"PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    command = [PYTHON, HERE / "bridge.py", *map(str, arguments)]
    printed = subprocess.check_output(command, env=os.environ | path | variables, text=True)
    return json.loads(printed.splitlines()[-1])


def tasks():
    return [{"index": index} for index in range(ask())]


def play(row, base_url, api_key):
    return ask(row["index"], base_url, POLICY_API_KEY=api_key)
