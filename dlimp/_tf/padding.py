"""Filler values, and padding of the first axis with them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import NO_EPISODE
from dlimp._base.trees import Path, Tree
from dlimp._base.windows import read_fill


def as_tensor(value: Any) -> Any:
    return value if isinstance(value, tf.RaggedTensor) else tf.convert_to_tensor(value)


def filler(fill: Any, dtype: tf.DType, key: str) -> tf.Tensor:
    """`fill` in `dtype`. Strings take `""` in place of a number."""
    fill = read_fill(fill, np.dtype(dtype.as_numpy_dtype), key)
    if dtype == tf.string:
        return tf.constant(fill)
    exact = tf.convert_to_tensor(fill, dtype_hint=tf.float64 if dtype.is_floating else tf.int64)
    return tf.cast(exact, dtype)


def pad_rows(value: Any, before: Any, after: Any, fill: Any, key: str) -> Any:
    """Adds rows of `fill`, or empty rows to a ragged tensor."""
    value = as_tensor(value)
    if isinstance(value, tf.RaggedTensor):
        lengths = tf.pad(value.row_lengths(), [[before, after]])
        return tf.RaggedTensor.from_row_lengths(value.values, lengths, validate=False)
    constant = filler(fill, value.dtype, key)

    def block(count: Any) -> tf.Tensor:
        return tf.fill(tf.concat([[count], tf.shape(value)[1:]], 0), constant)

    padded = tf.concat([block(before), value, block(after)], 0)
    padded.set_shape(tf.TensorShape([None]).concatenate(value.shape[1:]))
    return padded


def pad_tree(tree: Mapping[str, Any], before: Any, after: Any, fills: Mapping[Path, Any]) -> Tree:
    """Pads every leaf, with zeros unless `fills` has its path."""
    fills = {("_traj_index",): NO_EPISODE, **fills}
    return trees.map_leaves(
        tree,
        lambda path, value: pad_rows(value, before, after, fills.get(path, 0), trees.join(path)),
    )
