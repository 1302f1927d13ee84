"""Encoded strings to images, without losing depth, and with `""` as padding."""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dlimp import _native
from dlimp._base.keys import is_depth
from dlimp._base.limits import MAX_PIXELS
from dlimp._media.decoding import sniff
from dlimp._media.headers import (
    BIT_DEPTH,
    COLOUR_TYPE,
    JPEG,
    PNG,
    RAW_MARK,
    RAW_MARK_AT,
    SIDES,
    SIGNATURES,
)
from dlimp._tf.encodings import Encoding, encoding_of
from dlimp._tf.graph import checked, first_where, out_of_line, without_autograph
from dlimp._tf.vectorize import map_rows, vmap

_RGBA = 6
_HEADER_SIZE = 26
# A loop and its scatter cost a third as much as an image, but unrolling takes time to trace.
_LONGEST_UNROLLED = 3


@without_autograph
def find_encoding(encoded: tf.Tensor, key: str, dtype: Any = None) -> Encoding | None:
    """What the loader or the bytes say that `encoded` holds, unless `dtype` overrules them."""
    encoding = encoding_of(encoded)
    if encoding and encoding.is_padding:
        encoding = None
    if encoding is None and not tf.is_symbolic_tensor(encoded):
        encoding = sniff(tf.reshape(encoded, [-1]).numpy(), key)
    if dtype is None or (encoding and encoding.dtype == tf.as_dtype(dtype).name):
        return encoding
    if dtype not in (tf.uint8, tf.uint16, tf.float32):
        raise ValueError(f"Images decode to uint8, uint16 or float32, not {dtype}.")
    return Encoding(tf.as_dtype(dtype).name, channels=1 if dtype == tf.float32 else None)


def _fault(encoded: tf.Tensor, key: str, encoding: Encoding | None) -> tf.Tensor:
    """What is wrong with any of the strings, or `""`."""
    strings = tf.strings.substr(tf.reshape(encoded, [-1]), 0, _HEADER_SIZE)
    header = tf.io.decode_raw(strings, tf.uint8, fixed_length=_HEADER_SIZE)
    signatures = [list(signature[:2]) for signature in SIGNATURES]
    is_image = tf.reduce_any(tf.reduce_all(header[:, None, :2] == signatures, -1), -1)
    is_png = header[:, 0] == PNG[0]
    digits = tf.cast(tf.reshape(header[:, SIDES:BIT_DEPTH], [-1, 2, 4]), tf.float64)
    pixels = tf.reduce_prod(tf.reduce_sum(digits * [2**24, 2**16, 2**8, 1], -1), -1)
    is_deep = header[:, BIT_DEPTH] == 16
    if is_depth(key) and (
        encoding is None or (encoding.dtype == "uint8" and encoding.channels != 4)
    ):
        is_deep |= header[:, COLOUR_TYPE] == _RGBA
    faults = {
        f"Key {key} holds a string that is not an encoded image. Narrow `match` to leave it out, "
        "or after lazy=True, call fetch() first. Tables leave images to their loader.": ~is_image
        & (strings != ""),
        f"Key {key} holds a PNG that states over 2^27 pixels, which is the limit. It is most "
        "likely damaged: find it with `dlimp verify`.": is_png & (pixels > MAX_PIXELS),
    }
    if encoding is None or encoding.dtype == "uint8":
        faults[
            f"Key {key} holds a PNG with more than 8 bits of depth. Decode it with decode_images"
            "(x, match, dtype=tf.uint16), or tf.float32 for a float image from TFDS."
        ] = is_png & is_deep
    elif encoding.dtype == "float32":
        faults[_unlike(key, encoding)] = is_png & is_deep
    return first_where([*map(tf.reduce_any, faults.values()), True], [*faults, ""])


@without_autograph
def decode(encoded: tf.Tensor, key: str, encoding: Encoding, known: Encoding | None) -> tf.Tensor:
    """One image. Only its channel count is static: stored sizes are not always as declared.

    `encoding` is what to decode it to, and `known` what its loader said.
    """

    def any_image(encoded: tf.Tensor) -> tf.Tensor:
        fault = _fault(encoded, key, known)
        return _decode_any(checked(encoded, fault == "", fault), key, encoding)

    def rare() -> tf.Tensor:
        return out_of_line(any_image, encoded)

    unpack = _native.op("dlimp_unpack")
    if encoding.dtype != "uint8" or encoding.channels not in (3, None):
        return any_image(encoded)

    def jpeg() -> tf.Tensor:
        return tf.raw_ops.DecodeImage(
            contents=encoded,
            channels=encoding.channels or 0,
            expand_animations=False,
            name=_op_name(key),
        )

    def other() -> tf.Tensor:
        at = tf.minimum(tf.strings.length(encoded), RAW_MARK_AT)
        is_raw = tf.strings.substr(encoded, at, len(RAW_MARK)) == RAW_MARK
        return tf.cond(is_raw, lambda: unpack(encoded, name=_op_name(key)), rare)

    # Most images are JPEG or raw, whose decoders limit their size, and are spared the checks.
    is_jpeg = tf.strings.substr(encoded, 0, 2) == JPEG[:2]
    image = tf.cond(is_jpeg, jpeg, rare if unpack is None else other)
    image.set_shape([None, None, encoding.channels])
    return image


def _op_name(key: str) -> str:
    """It is all that TensorFlow's error says about a corrupt image."""
    return "decode_" + re.sub(r"[^\w.]", "_", key, flags=re.ASCII)


def _decode_any(encoded: tf.Tensor, key: str, encoding: Encoding) -> tf.Tensor:
    name = _op_name(key)

    def read(dtype: tf.DType) -> tf.Tensor:
        image = tf.raw_ops.DecodeImage(
            contents=encoded,
            channels=encoding.channels if encoding.is_forced else 0,
            dtype=dtype,
            expand_animations=False,
            name=name,
        )
        image.set_shape([None, None, encoding.channels if encoding.is_forced else None])
        return image

    if encoding.dtype == "float32":
        image = read(tf.uint8)
        image = checked(image, tf.shape(image)[2] == 4, _unlike(key, encoding))
        image.set_shape([None, None, 4])
        return tf.bitcast(image, tf.float32)[..., None]
    if encoding.dtype == "uint16":
        # Asked for 16 bits, TensorFlow would stretch the values of an 8-bit image.
        header = tf.io.decode_raw(
            tf.strings.substr(encoded, 0, _HEADER_SIZE), tf.uint8, fixed_length=_HEADER_SIZE
        )
        is_deep = (header[0] == PNG[0]) & (header[BIT_DEPTH] == 16)
        image = tf.cond(
            is_deep, lambda: read(tf.uint16), lambda: tf.cast(read(tf.uint8), tf.uint16)
        )
    else:
        image = read(encoding.dtype)
    if encoding.channels is None or encoding.is_forced:
        return image
    fits = tf.shape(image)[2] == encoding.channels
    result = tf.cond(fits, lambda: image, lambda: _with_channels(image, key, encoding))
    result.set_shape([None, None, encoding.channels])
    return result


def _with_channels(image: tf.Tensor, key: str, encoding: Encoding) -> tf.Tensor:
    """Between grey and colour, with or without alpha, if no value is lost."""
    wanted, given, opaque = encoding.channels or 3, tf.shape(image)[2], image.dtype.max
    values = tf.cast(image, tf.int32)
    colour = tf.gather(values, tf.where(given >= 3, [0, 1, 2], 0), axis=2)
    alpha = tf.where(given % 2 == 0, values[..., -1:], opaque)
    keeps_colour = (wanted >= 3) | tf.reduce_all(colour == colour[..., :1])
    keeps_alpha = (wanted % 2 == 0) | tf.reduce_all(alpha == opaque)
    parts = [colour if wanted >= 3 else colour[..., :1], *([] if wanted % 2 else [alpha])]
    converted = tf.cast(tf.concat(parts, 2), image.dtype)
    return checked(converted, keeps_colour & keeps_alpha, _unlike(key, encoding))


def _unlike(key: str, encoding: Encoding) -> str:
    return (
        f"Key {key} holds {encoding.dtype} images of {encoding.channels} channel(s), and one "
        "of another type that cannot be converted exactly. Find it with `dlimp verify`, and store "
        "all alike."
    )


def decode_each(
    encoded: tf.Tensor,
    key: str,
    encoding: Encoding,
    known: Encoding | None,
    size: Any = None,
    then: Callable[..., tf.Tensor] | None = None,
    extras: tuple[tf.Tensor, ...] = (),
) -> tf.Tensor:
    """`then(image, *extras)` for each string of `encoded`, stacked under the same leading axes.

    `extras` share those axes. `size` is that of a result, if `then` fixes one. Padding gives zeros
    of that size, else of its neighbours' or the dataset's, else an image with no pixels.
    """
    sides = (encoding.height, encoding.width) if size is None else size

    def decoded(string: tf.Tensor, *row: tf.Tensor) -> tf.Tensor:
        image = decode(string, key, encoding, known)
        if size is None:
            image = _as_declared(image, key, encoding)
        return image if then is None else then(image, *row)

    def blank() -> tf.Tensor:
        known = zip((*sides, encoding.channels), encoding.sample_shape, strict=True)
        shape = [sampled if side is None else side for side, sampled in known]
        return tf.zeros(tf.concat([tf.shape(encoded), shape], 0), encoding.dtype)

    def one(string: tf.Tensor, *row: tf.Tensor) -> tf.Tensor:
        return decode_each(string, key, encoding, known, size, then, row)

    if encoded.shape.rank is None:
        raise ValueError(f"Key {key!r} has an unknown rank. Set it with tf.ensure_shape.")
    is_short = encoded.shape.rank == 1 and 0 < (encoded.shape[0] or 0) <= _LONGEST_UNROLLED
    if is_short and all(isinstance(side, int) for side in (*sides, encoding.channels)):
        return vmap(one)(encoded, *extras)
    present = tf.strings.length(encoded) > 0

    def scattered() -> tf.Tensor:
        if encoded.shape.rank == 0:
            return decoded(encoded, *extras)
        places = tf.where(present)
        rows = [tf.gather_nd(tensor, places) for tensor in (encoded, *extras)]
        return _scatter(map_rows(decoded)(*rows), present)

    return tf.cond(tf.reduce_any(present) if present.shape.rank else present, scattered, blank)


@without_autograph
def _scatter(images: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    """Puts `images` where `present` holds, and zeros elsewhere."""
    flat = tf.cast(tf.reshape(present, [-1]), tf.int32)
    rows = tf.reshape(tf.cumsum(flat) * flat, tf.shape(present))
    rows.set_shape(present.shape)
    return tf.gather(tf.concat([tf.zeros_like(images[:1]), images], 0), rows)


@without_autograph
def _as_declared(image: tf.Tensor, key: str, encoding: Encoding) -> tf.Tensor:
    if encoding.height is None or encoding.width is None:
        return image
    shape = tf.shape(image)
    image = checked(
        image,
        tf.reduce_all(shape[:2] == [encoding.height, encoding.width]),
        f"Key {key} holds an image that is not {encoding.height}x{encoding.width}, as its dataset "
        "declares or begins with. Use process_images with a size, or correct features.json.",
    )
    image.set_shape(encoding.shape)
    return image
