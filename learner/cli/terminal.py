"""Keeps the terminal for Cohort's own lines, and sends the libraries' output to a log file."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from learner.monitoring import logs
from rewards.base.errors import InputError
from rewards.base.secret_masker import hidden

# Prompts and completions may hold escape sequences, which a terminal would obey.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class Terminal(logging.Handler):
    """Prints results to standard output, and log messages and a progress bar to standard error."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self.verbose = verbose
        self.log: Path | None = None
        self._out, self._err = (os.fdopen(os.dup(fd), "w", errors="replace") for fd in (1, 2))
        self._new_folders: list[Path] = []
        self._activity = ""
        for logger in (logs.logger, logs.activity):
            logger.setLevel(logging.INFO)
            logger.propagate = False
            logger.addHandler(self)

    def redirect_output(self, folder: Path) -> None:
        """Redirects file descriptors 1 and 2 to a new log, so C++ and subprocesses follow too."""
        if self.verbose:
            return
        self._new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        log = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with log.open("a") as file:
                for fd in (1, 2):
                    os.dup2(file.fileno(), fd)
        except OSError as error:
            raise InputError(f"output_dir: can't write to {folder}: {error.strerror}.") from None
        self.log = log

    def discard_log(self) -> None:
        if self.log is not None:
            self.log.unlink()
            self.log = None
            for folder in self._new_folders:
                with suppress(OSError):  # It isn't empty.
                    folder.rmdir()

    def write(self, text: str, error: bool = False) -> None:
        text = hidden(text)
        with tqdm.external_write_mode(self._err):
            print(printable(text), file=self._err if error else self._out, flush=True)
        if self.log is not None:
            print(text, file=sys.stderr, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == logs.activity.name:
            self._activity = record.getMessage()
        else:
            warning = "Warning: " if record.levelno >= logging.WARNING else ""
            self.write(warning + record.getMessage(), error=True)
            if record.exc_text and (self.log or self.verbose):
                print(record.exc_text, file=sys.stderr)

    @contextmanager
    def bar(self, total: int | None = None, initial: int = 0) -> Iterator[tqdm]:
        """Shows a progress bar with the current activity. Its clock runs during long steps too."""
        shape = "{n}/{total} |{bar:20}| {elapsed} {desc}" if total else "{elapsed} {desc}"
        ended = threading.Event()
        options = {"file": self._err, "disable": None, "leave": False, "dynamic_ncols": True}
        with tqdm(total=total, initial=initial, bar_format=shape, **options) as bar:

            def tick() -> None:
                while not ended.wait(0.5):
                    bar.set_description_str(self._activity)

            ticker = threading.Thread(target=tick, daemon=True)
            ticker.start()
            try:
                yield bar
            finally:
                ended.set()
                ticker.join()
