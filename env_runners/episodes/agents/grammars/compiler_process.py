"""What `GrammarCompiler` runs in its process."""

import os
import threading
import time
from typing import Any

import xgrammar

THREADS = 4

_compilers: list[Any] = []


def begin(vocabulary: str) -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    tokens = xgrammar.TokenizerInfo.deserialize_json(vocabulary)
    _compilers.append(xgrammar.GrammarCompiler(tokens, max_threads=THREADS, cache_enabled=False))


def compile_tag(text: str) -> str:
    try:
        return str(_compilers[0].compile_structural_tag(text).serialize_json())
    except Exception as error:  # Its errors are of several classes, and not all can be pickled.
        raise RuntimeError(str(error)) from None


def _end_with(runner: int) -> None:
    while os.getppid() == runner:
        time.sleep(0.5)
    os._exit(1)
