"""What an iterator stores beside tf.data's state: its counts, and the elements that it holds."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

NAME = "dlimp"
_VERSION = 1


def pack(step: int, largest_size: int, ahead: list[Any]) -> dict[str, tf.Tensor]:
    header = tf.constant([_VERSION, step, largest_size, len(ahead)], tf.int64)
    parts = [header, *tf.nest.flatten(ahead, expand_composites=True)]
    return {NAME: tf.stack([tf.io.serialize_tensor(part) for part in parts])}


def unpack(tensors: Mapping[str, Any], element_spec: Any) -> tuple[int, int, list[Any]]:
    header, *parts = tf.unstack(tensors[NAME])
    version, *numbers = tf.io.parse_tensor(header, tf.int64).numpy().tolist()
    if version != _VERSION:
        raise ValueError(f"This iterator checkpoint has version {version}. Upgrade dlimp.")
    step, largest_size, count = numbers
    specs = tf.nest.flatten([element_spec] * count, expand_composites=True)
    values = [tf.io.parse_tensor(p, spec.dtype) for p, spec in zip(parts, specs, strict=True)]
    return step, largest_size, tf.nest.pack_sequence_as([element_spec] * count, values, True)
