"""Things that a user should know, but that stop nothing."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("said", default=None)
_is_muted = contextvars.ContextVar("muted", default=False)
# Python's own record of shown warnings is wiped whenever TensorFlow changes a warning filter.
_shown: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Once for each message, or with a `topic`, once for all the messages about it."""
    if (topic or message) not in _shown and not _is_muted.get():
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
def muted() -> Iterator[None]:
    """For a trial, whose warnings the real run will give."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)
