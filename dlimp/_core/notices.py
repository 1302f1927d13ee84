"""Warnings for mistakes that working programs may contain."""

import functools
import warnings

from dlimp._core.graph import without_autograph


@without_autograph
def warn_once(message: str) -> None:
    _warn(message)


# Python's own record of shown warnings is wiped whenever TensorFlow changes a warning filter.
@functools.cache
def _warn(message: str) -> None:
    warnings.warn(f"dlimp: {message}", stacklevel=2)
