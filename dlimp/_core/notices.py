"""Warnings for mistakes that working programs may contain."""

import functools
import warnings
from typing import Any

import tensorflow as tf

from dlimp._core.graph import without_autograph

_WARNING_OP = "dlimp_warning"


@without_autograph
def warn_once(message: str) -> None:
    _warn(message)


# Python's own record of shown warnings is wiped whenever TensorFlow changes a warning filter.
@functools.cache
def _warn(message: str) -> None:
    warnings.warn(f"dlimp: {message}", stacklevel=2)


@without_autograph
def warn_once_if(condition: tf.Tensor, message: str) -> tf.Tensor:
    """Returns true. A graph must use that, or the warning is pruned."""
    if not tf.executing_eagerly():
        return tf.cond(condition, lambda: _warner(message)(condition), lambda: tf.constant(True))
    if condition:
        warn_once(message)
    return tf.constant(True)


def is_warning(node: tf.compat.v1.NodeDef) -> bool:
    """Whether it is the Python op of `warn_once_if`, which only passes on its input."""
    return node.name == _WARNING_OP and node.op == "PyFuncStateless"


# Kept for good, since a graph can outlive the Python objects that built it.
@functools.cache
def _warner(message: str) -> Any:
    def warn(true: Any) -> Any:
        warn_once(message)
        return true

    def call(true: tf.Tensor) -> tf.Tensor:
        # Marked stateless, since a stateful op would block checkpoints.
        return tf.reshape(tf.numpy_function(warn, [true], tf.bool, False, _WARNING_OP), [])

    with tf.init_scope():
        return tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([], tf.bool))
