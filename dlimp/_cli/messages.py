"""Keeps standard error to one line for each thing that a user should know."""

import contextlib
import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from dlimp._base.extras import needing_tensorflow

# Set in the environment so that worker processes are quiet too.
_QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # oneDNN announces itself at any log level, and speeds up nothing that a command does.
    "TF_ENABLE_ONEDNN_OPTS": "0",
    # Loading data needs no GPU, and looking for one prints errors where there is none.
    "CUDA_VISIBLE_DEVICES": "-1",
}
_STDERR = 2
# The flag for each argument of `from_path`.
_GENERAL = ("bgr", "flip", "format", "last_action", "on_error", "rotate")
_OF_ONE_KIND = ("aspect_ratio", "captions", "depth", "label_path", "max_age", "rate", "reference")
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in (*_GENERAL, *_OF_ONE_KIND)}
_FLAGS["topics"] = "--topic"
# Fixes for which a command has another way: what to say in their place, and its flag.
_PHRASES = {
    r"(?<=eave it out )with keys=": ("with", "--drop"),
    r"store it under traj_metadata": ("name it with", "--metadata"),
    r"name it captions\.csv": ("pass it as", "--captions"),
    r"Restore what is missing[^.]*": ("Restore what is missing, or go on with", "--skip-missing"),
}
# Those of the command that is running.
own_flags: set[str] = set()


def quieten() -> None:
    """This also holds for workers, and for a TensorFlow that is imported only later."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def import_tensorflow_quietly(what: str) -> None:
    """Its C++ libraries write to standard error as they load, before they read the log level."""
    original = os.dup(_STDERR)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        with needing_tensorflow(what):
            importlib.import_module("tensorflow")
    finally:
        os.dup2(original, _STDERR)
        os.close(original)


def _with_flags(text: str) -> str:
    """The library's messages name the arguments of Python, for which a command has flags."""

    def flag(name: str, value: str = "") -> str:
        name = own if (own := f"--dlimp.{name[2:]}") in own_flags else name
        both = f"{name} {value}".strip()
        return both if name in own_flags else f"`dlimp convert {both}`"

    def of_argument(match: re.Match[str]) -> str:
        value = match[2] or ""
        # A shell needs the quotation marks only around such as a glob.
        return flag(_FLAGS[match[1]], re.sub(r"^'(\w+)'$", r"\1", value))

    for phrase, (words, name) in _PHRASES.items():
        text = re.sub(phrase, f"{words} {flag(name)}", text)
    return re.sub(rf"(?<![\w/'.-])({'|'.join(_FLAGS)})=('[^']*'|\w+)?", of_argument, text)


def say(problem: Exception | str, prefix: str = "") -> None:
    # These are slow to import.
    from tqdm import tqdm

    from dlimp._base.wording import one_line

    # Through tqdm, which keeps the line clear of a progress bar.
    text = _with_flags(one_line(problem).removeprefix("dlimp: "))
    tqdm.write(f"dlimp: {prefix}{text}", sys.stderr)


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
