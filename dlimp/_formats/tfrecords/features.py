"""The fields of dlimp's record format: one `tf.train.Example` per trajectory, with flat keys."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import tensorflow as tf
from google.protobuf.message import DecodeError

from dlimp._base.keys import RESERVED
from dlimp._base.schema import Encoding
from dlimp._base.trees import Tree
from dlimp._formats.records import examples
from dlimp._media.decoding import sniff
from dlimp._tf import trajectories
from dlimp._tf.graph import checked, first_where
from dlimp._tf.private import TensorProto

_LIST_DTYPES = {"int64_list": tf.int64, "float_list": tf.float32}
_NUMBER_DTYPES = [tf.bool, tf.bfloat16, tf.float16, tf.float32, tf.float64] + [
    tf.as_dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
]
_SAME_FIELDS = "Every record needs the same fields."


@dataclass(frozen=True)
class Feature:
    """Two fields are equal if they give the same output, whatever their length."""

    dtype: tf.DType
    step_shape: tuple[int, ...]
    is_number_list: bool = False
    # What the sampled record held.
    length: int = field(default=1, compare=False)
    size: int = field(default=0, compare=False)
    first_string: bytes = field(default=b"", compare=False, repr=False)

    def __str__(self) -> str:
        kind = "list" if self.is_number_list else "tensor"
        return f"{self.dtype.name} {kind} with steps of shape {list(self.step_shape)}"

    def encoding(self, key: str) -> Encoding | None:
        return sniff([self.first_string], key)


def describe(record: bytes, path: str) -> dict[str, Feature]:
    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise ValueError(f"The first record of {path} is not a tf.train.Example.") from None
    keys = sorted(key for key in features if key not in RESERVED)
    return {key: _describe_feature(features[key]) for key in keys}


def _describe_feature(feature: tf.train.Feature) -> Feature:
    kind, size = feature.WhichOneof("kind"), feature.ByteSize()
    if kind in _LIST_DTYPES:
        return Feature(_LIST_DTYPES[kind], (), True, len(getattr(feature, kind).value), size)
    strings, dtype = feature.bytes_list.value, tf.string
    shape = [len(strings)]
    tensor = _as_tensor(strings[0]) if len(strings) == 1 else None
    if tensor is not None:
        strings, dtype = tensor.string_val, tf.as_dtype(tensor.dtype)
        shape = [axis.size for axis in tensor.tensor_shape.dim] or [1]
    return Feature(dtype, tuple(shape[1:]), False, shape[0], size, next(filter(None, strings), b""))


def _as_tensor(value: bytes) -> TensorProto | None:
    try:
        tensor = TensorProto.FromString(value)
        return tensor if value.startswith(_tensor_prefix(tf.as_dtype(tensor.dtype))) else None
    except (DecodeError, TypeError):
        return None


def _tensor_prefix(dtype: tf.DType) -> bytes:
    """A serialized tensor starts with its dtype and the tag of its shape. No text or image does."""
    return bytes([0x08, dtype.as_datatype_enum, 0x12])


def require_same(
    fields: Mapping[str, Feature], path: str, expected: Mapping[str, Feature], expected_path: str
) -> None:
    for key in sorted({*fields, *expected}):
        if fields.get(key) != expected.get(key):
            raise ValueError(
                f"Key {key!r} is {fields.get(key, 'missing')} in {path}, but "
                f"{expected.get(key, 'missing')} in {expected_path}. {_SAME_FIELDS} "
                "Leave the key out with `keys=`, or load the files separately."
            )


def timing_keys(fields: Mapping[str, Feature], selected: Collection[str]) -> list[str]:
    """Keys to parse, selected or not, for a trajectory's length."""
    timed = [key for key in fields if fields[key].length != 1]
    if not timed:
        return list(fields)

    def rank(key: str) -> tuple[bool, bool, int]:
        # Strings come last: a missing camera or a constant text has length 1 in some episodes.
        return fields[key].dtype == tf.string, key not in selected, fields[key].size

    return [min(timed, key=rank)]


def parse(
    record: tf.Tensor, where: tf.Tensor, fields: Mapping[str, Feature], *, refuse_others: bool
) -> tuple[Tree, tf.Tensor]:
    record = _require_keys(record, where, list(fields), refuse_others)
    lists = {
        key: examples.list_of(field.dtype if field.is_number_list else tf.string)
        for key, field in fields.items()
    }
    values = {
        key: _to_steps(stored, key, fields[key], where)
        for key, stored in examples.parse(record, lists, where).items()
    }
    # A field of length 1 belongs to the episode, and fits any length.
    lengths = tf.stack([tf.shape(value)[0] for value in values.values()])
    guess = first_where(lengths != 1, lengths)
    fitted = dict(zip(values, tf.unstack(tf.where(lengths == 1, guess, lengths)), strict=True))
    length = trajectories.common_length(fitted, where, "Each needs the same length, or length 1.")
    return {key: trajectories.stretched(value, length) for key, value in values.items()}, length


def _require_keys(
    record: tf.Tensor, where: tf.Tensor, keys: list[str], refuse_others: bool
) -> tf.Tensor:
    stored = examples.stored_keys(record)
    missing = ~tf.reduce_any(tf.equal(tf.constant(keys)[:, None], stored), 1)
    message = (where, " lacks key ", first_where(missing, keys), f". {_SAME_FIELDS}")
    record = checked(record, ~tf.reduce_any(missing), *message)
    if not refuse_others:
        return record
    extra = ~tf.reduce_any(tf.equal(stored[:, None], [*keys, *RESERVED]), 1)
    message = (where, " has the extra key ", first_where(extra, stored), f". {_SAME_FIELDS}")
    return checked(record, ~tf.reduce_any(extra), *message)


def _to_steps(stored: tf.Tensor, key: str, field: Feature, where: tf.Tensor) -> tf.Tensor:
    """The field as `[length, *step_shape]`, where a scalar has length 1."""
    if field.is_number_list:
        return stored
    message = (where, f": key {key} is not a {field}. {_SAME_FIELDS}")
    prefix = tf.strings.substr(stored[:1], 0, 3)
    is_tensor = tf.reduce_any(prefix == _tensor_prefix(field.dtype)) & (tf.size(stored) == 1)

    def tensor() -> tf.Tensor:
        return tf.io.parse_tensor(tf.reshape(stored, []), field.dtype)

    if field.dtype == tf.string:
        others = [_tensor_prefix(dtype) for dtype in _NUMBER_DTYPES]
        is_numbers = tf.reduce_any(prefix[:, None] == others) & (tf.size(stored) == 1)
        stored = checked(stored, ~is_numbers, *message)
        value = tf.cond(is_tensor, tensor, lambda: stored)
    else:
        stored = checked(stored, is_tensor, *message)
        value = tensor()
    shape, rank = tf.shape(value), len(field.step_shape)
    padded_shape = tf.concat([shape, tf.ones([rank + 1], tf.int32)], 0)
    fits = tf.size(shape[1:]) == rank
    fits &= tf.reduce_all(padded_shape[1 : rank + 1] == tf.constant(field.step_shape, tf.int32))
    return tf.reshape(checked(value, fits, *message), [padded_shape[0], *field.step_shape])
