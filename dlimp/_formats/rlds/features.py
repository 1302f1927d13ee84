"""One leaf of an RLDS dataset's features: how it is stored, parsed and decoded."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dlimp._base import limits, trees
from dlimp._base.keys import METADATA
from dlimp._base.schema import Encoding
from dlimp._formats.records import examples
from dlimp._formats.records.examples import list_of
from dlimp._formats.rlds.tfds import tfds
from dlimp._tf import trajectories
from dlimp._tf.vectorize import parallel_vmap


@dataclass(frozen=True)
class Feature:
    stored_path: trees.Path
    feature: Any
    # A TFDS TensorInfo, or a dict of them for a feature that is stored in parts.
    stored: Any

    @property
    def is_step(self) -> bool:
        return self.stored_path[0] == "steps"

    @property
    def path(self) -> trees.Path:
        return self.stored_path[1:] if self.is_step else (METADATA, *self.stored_path)

    @property
    def cost(self) -> float:
        """Ranks fields by the work of parsing them."""
        if isinstance(self.stored, dict) or self.stored.tf_dtype == tf.string:
            return math.inf
        return math.prod(side or math.inf for side in self.stored.shape[1:])

    @property
    def encoding(self) -> Encoding | None:
        if not isinstance(self.feature, tfds.features.Image):
            # How write_rlds declares a camera that is missing in places.
            pattern = r"Encoded (uint8|uint16|float32) images of shape \[(\d+), (\d+), (\d+)\]"
            found = re.match(pattern, self.feature.doc.desc or "")
            if not found:
                return None
            height, width, channels = map(int, found.groups()[1:])
            return Encoding(found[1], height, width, channels)
        return Encoding(self.feature.tf_dtype.name, *self.feature.shape)

    def require_within_limits(self) -> None:
        """TensorFlow allocates what a shape declares before it looks at a record."""
        limits.require_nesting(self.stored_path[self.is_step :])
        if self.encoding:
            limits.require_pixels(self.encoding.height or 1, self.encoding.width or 1)
        shapes = [info.shape for _, info in trees.leaves({"": self.stored})]
        for shape in [*shapes, self.feature.shape] if self.packing else shapes:
            sides = [side for side in shape if side is not None]
            if min(sides, default=0) < 0 or math.prod(filter(None, sides)) > limits.MAX_VALUES:
                raise ValueError(
                    f"Key {trees.join(self.path)!r} has the shape {shape}, which is negative or "
                    f"over the limit of {limits.MAX_VALUES:,} values."
                )

    def parse_specs(self) -> dict[str, Any]:
        specs = {}
        for path, info in trees.leaves({trees.join(self.stored_path): self.stored}):
            specs.update(_parse_specs(trees.join(path), info))
        return specs

    def read(self, parsed: Mapping[str, tf.Tensor], *, decode_tensors: bool) -> Any:
        key = trees.join(self.stored_path)
        restored = trees.map_leaves(
            {key: self.stored}, lambda path, info: _restore(parsed, trees.join(path), info)
        )
        return self.decode(restored[key]) if decode_tensors and self.packing else restored[key]

    @property
    def packing(self) -> str | None:
        """`bytes` or `zlib` for a tensor that is stored as a string."""
        if type(self.feature) not in (tfds.features.Tensor, tfds.features.Scalar):
            return None
        packing = self.feature.to_json_content().encoding
        return None if packing == "none" else packing

    def decode(self, value: Any) -> Any:
        strings = value["value"] if isinstance(value, dict) else value
        if strings.shape.rank == 0:
            return self.feature.decode_example(value)
        if None in self.feature.shape:
            return self._decode_ragged(value)
        return tf.ragged.map_flat_values(self._decode_all, strings)

    def _decode_all(self, strings: tf.Tensor) -> tf.Tensor:
        if self.packing == "zlib":
            strings = tf.io.decode_compressed(strings, "ZLIB")
        dtype = self.feature.tf_dtype
        # decode_raw lacks the wide unsigned types.
        raw_dtype = {tf.uint32: tf.int32, tf.uint64: tf.int64}.get(dtype, dtype)
        values = tf.io.decode_raw(strings, raw_dtype)
        values = values if raw_dtype == dtype else tf.bitcast(values, dtype)
        return tf.reshape(values, [tf.size(strings), *self.feature.shape])

    def _decode_ragged(self, value: Any) -> tf.RaggedTensor:
        shape = self.feature.shape
        ragged_rank = 1 + max(axis for axis, side in enumerate(shape) if side is None)

        def decode_step(step: Any) -> tf.RaggedTensor:
            # Only with a leading axis can a step's first one be ragged.
            dense = self.feature.decode_example(step)[None]
            return tf.RaggedTensor.from_tensor(dense, ragged_rank=ragged_rank)

        return parallel_vmap(decode_step)(value).values


def list_fields(features: Any) -> list[Feature]:
    def walk(feature: Any, stored: Any, path: trees.Path) -> Iterator[Feature]:
        while isinstance(feature, tfds.features.Sequence):
            feature = feature.feature
        if isinstance(feature, tfds.features.FeaturesDict):
            for key, child in sorted(feature.items()):
                yield from walk(child, stored[key], (*path, key))
        else:
            yield Feature(path, feature, stored)

    return list(walk(features, features.get_serialized_info(), ()))


def parse_fields(
    record: tf.Tensor, where: tf.Tensor, fields: Sequence[Feature], decode_tensors: bool
) -> tuple[dict[trees.Path, Any], tf.Tensor]:
    """The values by path, and the episode's length, which one of `fields` must show."""
    specs = {key: spec for field in fields for key, spec in field.parse_specs().items()}
    parsed = examples.parse(record, specs, where)
    values = {field.path: field.read(parsed, decode_tensors=decode_tensors) for field in fields}
    lengths = {
        trees.join(field.path): trajectories.length_of(tf.nest.flatten(values[field.path])[0])
        for field in fields
        if field.is_step
    }
    return values, trajectories.common_length(
        lengths, where, "The record does not fit features.json."
    )


def _parse_specs(key: str, info: Any) -> dict[str, Any]:
    dtype = info.tf_dtype
    wire_dtype = dtype if dtype == tf.string else tf.float32 if dtype.is_floating else tf.int64
    if 0 in info.shape:
        raise ValueError(
            f"Key {key!r} has the empty shape {info.shape} in features.json, which TensorFlow "
            "cannot parse. Leave it out with `keys=`."
        )
    unknown_axes = info.shape.count(None)
    if unknown_axes == 0:
        return {key: tf.io.FixedLenFeature(info.shape, wire_dtype, info.default_value)}
    if _is_ragged(info):
        values_key, length_keys = _ragged_keys(key, info)
        values = list_of(wire_dtype, info.shape[info.sequence_rank :])
        return {values_key: values, **dict.fromkeys(length_keys, list_of(tf.int64))}
    if unknown_axes > 1:
        raise ValueError(
            f"Key {key!r} has the shape {info.shape}, which TFDS stores without its lengths. "
            "Leave it out with `keys=`, or write it with encoding='zlib'."
        )
    return {key: list_of(wire_dtype, [side for side in info.shape if side is not None])}


def _restore(parsed: Mapping[str, tf.Tensor], key: str, info: Any) -> Any:
    if _is_ragged(info):
        values_key, length_keys = _ragged_keys(key, info)
        lengths = [parsed[length_key] for length_key in length_keys]
        value = tf.RaggedTensor.from_nested_row_lengths(parsed[values_key], lengths)
    elif None in info.shape[1:]:
        value = tf.reshape(parsed[key], [-1 if side is None else side for side in info.shape])
    else:
        value = parsed[key]
    return tf.cast(value, info.tf_dtype)


def _is_ragged(info: Any) -> bool:
    return info.sequence_rank > 1


def _ragged_keys(key: str, info: Any) -> tuple[str, list[str]]:
    lengths = [f"{key}/ragged_row_lengths_{i}" for i in range(info.sequence_rank - 1)]
    return f"{key}/ragged_flat_values", lengths
