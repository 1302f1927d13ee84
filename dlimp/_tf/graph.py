"""Small helpers for code that runs both eagerly and while a graph is traced."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import loky
import tensorflow as tf

from dlimp._base.buckets import FILES_AT_ONCE
from dlimp._base.notices import warn_once

_WARNING_OP = "dlimp_warning"
Function = TypeVar("Function", bound=Callable[..., Any])


def without_autograph(function: Function) -> Function:
    """Spares `function` and its callees AutoGraph's slow rewriting.

    Never use it on a path that calls users' functions, which may branch on tensors.
    """
    return tf.autograph.experimental.do_not_convert(function)


@without_autograph
def checked(value: tf.Tensor, condition: tf.Tensor, *message: Any) -> tf.Tensor:
    """Returns `value` once `condition` holds, else fails with the joined text and integers."""
    if tf.executing_eagerly():
        if not condition:
            raise ValueError(text(*message).numpy().decode(errors="replace"))
        return value
    # The raw op, because tf.debugging wraps it in a branch that costs more than it saves.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[text(*message)])]):
        return tf.identity(value)


def all_finite(value: tf.Tensor, episodes: Any, fault: str, advice: str) -> tf.Tensor:
    """Returns `value`, or fails with a message that names one of its `episodes` if it has any."""

    def message() -> tf.Tensor:
        is_bad, culprit = ~tf.math.is_finite(value), list[Any]()
        if episodes is not None:
            numbers = tf.cast(episodes, tf.int64)
            is_bad = tf.reduce_any(is_bad, tf.range(tf.rank(numbers), tf.rank(is_bad)))
            culprit = [" in episode ", tf.reduce_max(tf.where(is_bad, numbers, -1))]
        return tf.where(tf.reduce_any(is_bad), text(fault, *culprit, advice), "")

    # A sum is much quicker to look at, and is finite unless a value is not, or it overflows.
    found = tf.cond(tf.math.is_finite(tf.reduce_sum(value)), lambda: tf.constant(""), message)
    return checked(value, found == "", found)


@without_autograph
def out_of_line(fn: Callable[[tf.Tensor], tf.Tensor], value: tf.Tensor) -> tf.Tensor:
    """`fn(value)` as a single op. A graph spends time on each op of a branch that it skips."""
    if tf.executing_eagerly():
        return fn(value)
    function = tf.function(fn, autograph=False, experimental_attributes={"_noinline": True})
    traced = function.get_concrete_function(tf.TensorSpec(value.shape, value.dtype))
    traced.add_to_graph()
    (output,) = traced.outputs
    # Not called the usual way, in which its assertions would count as state.
    (result,) = tf.raw_ops.PartitionedCall(args=[value], Tout=[output.dtype], f=traced)
    result.set_shape(output.shape)
    return result


def text(*parts: Any) -> tf.Tensor:
    """Joins strings and integers, as tensors or not, into one scalar string."""
    tensors = [tf.convert_to_tensor(part) for part in parts]
    return tf.strings.join([t if t.dtype == tf.string else tf.as_string(t) for t in tensors])


def first_where(condition: tf.Tensor, values: Any) -> tf.Tensor:
    """The first of `values` whose condition holds, or the very first if none does."""
    return tf.gather(values, tf.argmax(tf.cast(condition, tf.int32)))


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


def waiting_options() -> tf.data.Options:
    """For a pipeline whose Python ops wait for a server, each on one of its threads."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = loky.cpu_count() + 2 * FILES_AT_ONCE
    return options
