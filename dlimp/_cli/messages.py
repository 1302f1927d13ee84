"""Keeps standard error to one line for each thing that a user should know."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

# Set in the environment so that worker processes are quiet too.
_QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # oneDNN announces itself at any log level, and speeds up nothing that a command does.
    "TF_ENABLE_ONEDNN_OPTS": "0",
    # Loading data needs no GPU, and looking for one prints errors where there is none.
    "CUDA_VISIBLE_DEVICES": "-1",
}
_STDERR = 2


def import_tensorflow_quietly() -> Any:
    """Its C++ libraries write to standard error as they load, before they read the log level."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    original = os.dup(_STDERR)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        import tensorflow as tf
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
    return tf


def say(problem: Exception | str, prefix: str = "") -> None:
    # These are slow to import.
    from tqdm import tqdm

    from dlimp._base.wording import one_line

    # Through tqdm, which keeps the line clear of a progress bar.
    tqdm.write(f"dlimp: {prefix}{one_line(problem).removeprefix('dlimp: ')}", sys.stderr)


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        say(message, "warning: ")

    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        # What libraries say of each other's interfaces is nothing that a user can act on.
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        for logger in map(logging.getLogger, ("absl", "tensorflow")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.showwarning = show
        yield
