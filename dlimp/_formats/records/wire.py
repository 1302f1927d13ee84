"""The bytes of a `tf.train.Example`.

TensorFlow has all this, but takes seconds and hundreds of megabytes to import in each worker.
A message is a list of pieces, so that nesting it copies no image.
"""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from dlimp._base.limits import MAX_RECORD_BYTES
from dlimp._formats.records.framing import framed, varint

Message = list[bytes]

# Bounds the scratch memory, which is many times the values.
_VARINTS_AT_ONCE = 2**16
# From TensorFlow's types.proto. Strings are NumPy objects.
DTYPE_NUMBERS = {
    **{"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "object": 7},
    **{"int64": 9, "bool": 10, "uint16": 17, "float16": 19, "uint32": 22, "uint64": 23},
}


def size(message: Message) -> int:
    return sum(map(len, message))


def bytes_feature(values: Iterable[bytes]) -> Message:
    return _nested(1, _repeated(1, values))


def float_feature(values: np.ndarray) -> Message:
    return _nested(2, _repeated(1, [values.astype("<f4", copy=False).tobytes()]))


def int_feature(values: np.ndarray) -> Message:
    flat, step = values.ravel(), _VARINTS_AT_ONCE
    return _nested(3, _nested(1, [_varints(flat[i : i + step]) for i in range(0, flat.size, step)]))


def tensor_feature(values: np.ndarray) -> Message:
    """One serialized TensorProto, as `dlimp.utils.tensor_feature` gives."""
    shape = _repeated(2, (b"\x08" + varint(side) for side in values.shape))
    content = _repeated(8, values.flat) if values.dtype == object else _repeated(4, [raw(values)])
    tensor = [bytes([0x08, DTYPE_NUMBERS[values.dtype.name]]), *_nested(2, shape), *content]
    return _nested(1, _nested(1, tensor))


def raw(values: np.ndarray) -> bytes:
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()


def example(features: Mapping[str, Message]) -> Message:
    entries = []
    for key in sorted(features):
        entries += _nested(1, [*_repeated(1, [key.encode()]), *_nested(2, features[key])])
    return _nested(1, entries)


def _nested(number: int, message: Message) -> Message:
    return [_header(number, size(message)), *message]


def _repeated(number: int, values: Iterable[bytes]) -> Message:
    return [piece for value in values for piece in (_header(number, len(value)), value)]


@functools.lru_cache
def _header(number: int, length: int) -> bytes:
    return varint(number << 3 | 2) + varint(length)


def _varints(values: np.ndarray) -> bytes:
    """`varint` of each value. Negative ones wrap around, as protobuf has it."""
    if values.dtype == bool:
        return (values != 0).tobytes()
    rest = values.astype(np.int64).view(np.uint64)
    width = len(varint(int(rest.max(initial=0))))
    digits = np.empty((rest.size, width), np.uint8)
    is_used = np.ones((rest.size, width + 1), bool)
    for place in range(width):
        digits[:, place] = rest & np.uint64(0x7F)
        rest >>= np.uint64(7)
        is_used[:, place + 1] = rest > 0
    digits[is_used[:, 1:]] |= 0x80
    return digits[is_used[:, :-1]].tobytes()


def record(features: Mapping[str, Message]) -> bytes:
    """The Example of these features, as it lies in a shard."""
    message = example(features)
    if size(message) > MAX_RECORD_BYTES:
        largest = max(features, key=lambda key: size(features[key]))
        raise too_large(largest.removeprefix("steps/"), size(features[largest]))
    return framed(message)


def too_large(key: str, count: int) -> ValueError:
    return ValueError(
        f"It is over the 2 GB that a record can hold, and key {key!r} takes {count / 1e9:.2f} GB. "
        "Split the episode, or resize its images."
    )
