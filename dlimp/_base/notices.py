"""Things that a user should know, but that stop nothing."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator
from typing import Any

_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("said", default=None)
_held: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("held", default=None)
# Python's own record of shown warnings is wiped whenever TensorFlow changes a warning filter.
_shown: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Once for each message, or with a `topic`, once for all the messages about it."""
    if (held := _held.get()) is not None:
        held += [[message, topic]] * ([message, topic] not in held)
    elif (topic or message) not in _shown:
        warnings.warn(f"dlimp: {message}", stacklevel=1)
        _shown.add(topic or message)


def forget() -> None:
    """Lets every warning be given again."""
    _shown.clear()


def notice(message: str) -> None:
    """A warning about the episode in hand. Each is shown once, so leave out what varies."""
    collected = _collected.get()
    if collected is None:
        warn_once(message)
    elif message not in collected:
        collected.append(message)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Gathers notices instead, so that a worker process can send them back with its result."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def holding() -> Iterator[list[Any]]:
    """Keeps back every warning, as the arguments of `warn_once`."""
    held: list[Any] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
