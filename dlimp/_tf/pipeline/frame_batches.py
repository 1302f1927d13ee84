"""Runs a function, such as a model, on several frames at a time."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dlimp._tf import encodings, trajectories
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.padding import as_tensor
from dlimp._tf.vectorize import parallel_vmap


def keeping_count(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of a batch, to raise unless it returns a row for each frame."""

    def counted(*batch: Any) -> Any:
        return _require_rows(fn(*batch), trajectories.length_of(tf.nest.flatten(batch)[0]))

    return counted


def along_time(fn: Callable[..., Any], batch_size: int, parallelism: Any) -> Callable[..., Any]:
    """Turns a function of a batch into one of a trajectory, which it sees in consecutive parts."""

    def mapped(*traj: Any) -> Any:
        found: list[Any] = []
        tracked = encodings.tracking(keeping_count(fn), (), found)

        def on_part(steps: tf.Tensor) -> Any:
            return tf.nest.map_structure(_as_one_row, tracked(*trajectories.rows(traj, steps)))

        length = trajectories.length_of(tf.nest.flatten(traj)[0])
        parts = tf.RaggedTensor.from_row_starts(
            tf.range(length), tf.range(0, length, batch_size), validate=False
        )
        result = tf.nest.map_structure(
            lambda rows: rows.values.values, parallel_vmap(on_part, parallelism)(parts)
        )
        encodings.tag(result, found)
        return result

    return mapped


@without_autograph
def _as_one_row(values: Any) -> tf.RaggedTensor:
    """Parts differ in length, so only as ragged rows can they be stacked."""
    count = tf.cast(trajectories.length_of(values), tf.int64)
    return tf.RaggedTensor.from_row_lengths(values, [count], validate=False)


@without_autograph
def _require_rows(result: Any, count: tf.Tensor) -> Any:
    def require(value: Any) -> Any:
        value = as_tensor(value)
        if not value.shape.rank:
            raise ValueError(
                "With batch_size, fn must return values with a batch axis and a known rank, but "
                f"one has shape {value.shape}. Use tf.ensure_shape after a Python op."
            )
        if isinstance(value, tf.RaggedTensor):
            return value
        rows = tf.shape(value)[0]
        message = ("frame_map: fn returned ", rows, " rows for a batch of ", count, " frames.")
        return checked(value, rows == count, *message)

    return tf.nest.map_structure(require, result)
