"""What an iterator stores beside tf.data's state: its counts, and the elements that it holds."""

import json
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

NAME = "dlimp"
# Version 2 is for the frames of tables. It holds their `state_dict`, and nothing of tf.data's.
_VERSIONS = (1, 2)


def pack(step: int, largest_size: int, ahead: list[Any], place: Any = None) -> dict[str, tf.Tensor]:
    header = tf.constant([_VERSIONS[bool(place)], step, largest_size, len(ahead)], tf.int64)
    rest = [json.dumps(place)] if place else tf.nest.flatten(ahead, expand_composites=True)
    parts = [header, *rest]
    return {NAME: tf.stack([tf.io.serialize_tensor(part) for part in parts])}


def unpack(tensors: Mapping[str, Any], element_spec: Any) -> tuple[int, int, Any]:
    """The last value is the elements, or in version 2 the state."""
    header, *parts = tf.unstack(tensors[NAME])
    version, *numbers = tf.io.parse_tensor(header, tf.int64).numpy().tolist()
    if version not in _VERSIONS:
        raise ValueError(f"This iterator checkpoint has version {version}. Upgrade dlimp.")
    step, largest_size, count = numbers
    if version == 2:
        return step, largest_size, json.loads(tf.io.parse_tensor(parts[0], tf.string).numpy())
    specs = tf.nest.flatten([element_spec] * count, expand_composites=True)
    values = [tf.io.parse_tensor(p, spec.dtype) for p, spec in zip(parts, specs, strict=True)]
    return step, largest_size, tf.nest.pack_sequence_as([element_spec] * count, values, True)
