"""Prints a summary of some elements as they pass."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import selection, trees
from dlimp._base.arguments import positive
from dlimp._base.keys import read_globs
from dlimp._base.trees import Tree
from dlimp._tf.graph import without_autograph

_SHOWN_BYTES = 40


def tap(
    dataset: tf.data.Dataset, keys: str | Iterable[str], first: int, every: int | None, file: Any
) -> tf.data.Dataset:
    paths = selection.matching_any(dataset.element_spec, read_globs(keys), "tap")
    period = None if every is None else positive("every", every)

    def write(position: np.ndarray, *arrays: Any) -> bool:
        shapes, values = arrays[: len(paths)], arrays[len(paths) :]
        lines = [f"element {position}"]
        for path, shape, value in zip(paths, shapes, values, strict=True):
            sides = ", ".join("ragged" if side < 0 else str(side) for side in shape)
            lines.append(f"  {trees.join(path)}: {_dtype(value)} [{sides}] {_summary(value)}")
        if isinstance(file, str | os.PathLike):
            with tf.io.gfile.GFile(os.fspath(file), "a") as stream:
                stream.write("\n".join(lines) + "\n")
        else:
            print("\n".join(lines), file=file, flush=True)
        return True

    @without_autograph
    def show(position: tf.Tensor, element: Tree) -> tuple[tf.Tensor, Tree]:
        leaves = dict(trees.leaves(element))
        shapes, values = zip(*(_shape_and_values(leaves[path]) for path in paths), strict=True)
        is_due = position < first
        if period:
            is_due |= position % period == 0
        # Marked stateless, since a stateful op would block checkpoints. Counting by its result
        # keeps it from being pruned.
        written = tf.cond(
            is_due,
            lambda: tf.numpy_function(write, [position, *shapes, *values], tf.bool, False),
            lambda: tf.constant(True),
        )
        return position + tf.cast(tf.reshape(written, []), tf.int64), element

    # A scan runs in order, where tf.data would make a map parallel.
    return dataset.scan(tf.constant(0, tf.int64), show)


def _shape_and_values(value: Any) -> tuple[tf.Tensor, tf.Tensor]:
    if not isinstance(value, tf.RaggedTensor):
        return tf.shape(value), tf.reshape(value, [-1])
    inner = [-1 if side is None else side for side in value.shape[1:]]
    return tf.stack([value.nrows(tf.int32), *inner]), tf.reshape(value.flat_values, [-1])


def _dtype(values: np.ndarray) -> str:
    return "string" if values.dtype == object else values.dtype.name


def _summary(values: np.ndarray) -> str:
    if values.size == 0:
        return "empty"
    if values.dtype == object:
        head = values[0]
        return f"first {head[:_SHOWN_BYTES]!r} ({len(head)} bytes)"
    values = values.astype(np.float64)
    return f"min {values.min():.6g} mean {values.mean():.6g} max {values.max():.6g}"
