"""Parses a `tf.train.Example` so that every failure says which record it was."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._tf.graph import checked


def parse(record: tf.Tensor, features: Mapping[str, Any], where: tf.Tensor) -> dict[str, tf.Tensor]:
    # A batch of one, because only the batched parser puts names in its errors.
    parsed = tf.io.parse_example(record[None], features, example_names=where[None])
    return {key: tf.squeeze(value, 0) for key, value in parsed.items()}


def list_of(dtype: tf.DType, shape: Any = ()) -> tf.io.FixedLenSequenceFeature:
    return tf.io.FixedLenSequenceFeature(shape, dtype, allow_missing=True)


def require_example(record: tf.Tensor, where: tf.Tensor) -> tf.Tensor:
    """Checks the outermost tag and length. The parser's error for those is the record's bytes."""
    head = tf.io.decode_raw(tf.strings.substr(record, 0, 6), tf.uint8, fixed_length=6)
    tag, digits = head[0], tf.cast(head[1:], tf.int64)
    in_length = tf.math.cumprod(digits // 128, exclusive=True)
    length = tf.reduce_sum(in_length * (digits % 128) * [128**i for i in range(5)])
    size = tf.cast(tf.strings.length(record), tf.int64)
    is_whole = (tag == 0x0A) & (1 + tf.reduce_sum(in_length) + length <= size)
    return checked(record, is_whole, where, " is not a tf.train.Example. Write the file again.")


def stored_keys(record: tf.Tensor) -> tf.Tensor:
    for message, field in [("Example", "features"), ("Features", "feature")]:
        record = _field(tf.reshape(record, []), message, field)
    return tf.reshape(_field(record, "Features.FeatureEntry", "key"), [-1])


def _field(messages: tf.Tensor, message: str, field: str) -> tf.Tensor:
    return tf.io.decode_proto(messages, f"tensorflow.{message}", [field], [tf.string]).values[0]
