"""Keeps AutoGraph out of a function whose module must load without TensorFlow."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def never_converted(function: Function) -> Function:
    """For a function that builds no `tf.cond` or loop. Without the mark it only traces slower."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function
