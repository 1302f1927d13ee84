"""Things that a user should know, but that stop nothing."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator

_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("said", default=None)


def warn_once(message: str) -> None:
    _warn(message)


def forget() -> None:
    """Lets every warning be given again."""
    _warn.cache_clear()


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


# Python's own record of shown warnings is wiped whenever TensorFlow changes a warning filter.
@functools.cache
def _warn(message: str) -> None:
    warnings.warn(f"dlimp: {message}", stacklevel=2)
