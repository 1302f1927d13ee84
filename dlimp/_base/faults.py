"""Tells damaged data, which may be skipped, from the failures that no episode is to blame for."""

import contextlib
import errno
import sys
import traceback
from collections.abc import Callable, Iterator

from dlimp._base.buckets import BucketError

_OF_THE_MACHINE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
# Libraries meet damage with these too, but from dlimp's own code they show a mistake in it.
_MISTAKES = (AssertionError, AttributeError, NameError, TypeError)


class ChangedError(ValueError):
    """A file is no longer what it was when its dataset was opened."""


def is_damage(error: BaseException) -> bool:
    """For an error that was raised while an episode was read."""
    if isinstance(error, _MISTAKES) and _package_of(error) == "dlimp":
        return False
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, SystemError | MemoryError):
            return False
        if isinstance(cause, OSError) and cause.errno in _OF_THE_MACHINE:
            return False
        cause = cause.__context__
    return not isinstance(error, BucketError | ChangedError | ImportError | Warning)


def _package_of(error: BaseException) -> str:
    """The one whose code raised it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


@contextlib.contextmanager
def noting(note: Callable[[], str]) -> Iterator[None]:
    """Adds to an error of a user's function, which keeps its type and its traceback."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("__notes__", []).append(note())
        raise


def or_tensorflows(*kinds: type[Exception], name: str = "OpError") -> tuple[type[Exception], ...]:
    """For an `except`. Nothing can raise an error of TensorFlow's before that is imported."""
    return (*kinds, getattr(tf.errors, name)) if (tf := sys.modules.get("tensorflow")) else kinds
