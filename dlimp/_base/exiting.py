"""Lets a script end while a pipeline reads ahead.

A thread of TensorFlow that is inside Python when the interpreter ends never returns, and the
process then waits for it for ever.
"""

import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator

# After this long with no call, the pipelines' buffers are taken to be full.
_QUIET_SECONDS = 0.2
_running: set[object] = set()
_is_exiting, _last_end = threading.Event(), 0.0

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


class ExitingError(BaseException):
    """Not an `Exception`, for which an episode would be blamed."""


@contextlib.contextmanager
def awaited() -> Iterator[None]:
    """For slow work in a Python op. At exit, what has begun is awaited, and the rest fails."""
    global _last_end
    _register()
    _running.add(call := object())
    try:
        if _is_exiting.is_set():
            raise ExitingError
        yield
    finally:
        _last_end = time.monotonic()
        _running.discard(call)


@functools.cache
def _register() -> None:
    """Late, so that it runs before the handlers that close the clients."""
    atexit.register(_wait)


def _wait() -> None:
    _is_exiting.set()
    while _running or time.monotonic() < _last_end + _QUIET_SECONDS:
        time.sleep(0.01)
    _is_exiting.clear()
