"""Turns an `Image` or a `CompressedImage` into RGB, grey or depth, as `cv_bridge` does."""

import re
import struct
from typing import Any

import numpy as np

from dlimp._base.keys import is_depth
from dlimp._base.limits import require_pixels
from dlimp._base.notices import notice
from dlimp._media.headers import PNG, format_of
from dlimp._media.images import opened

RAW = "sensor_msgs/msg/Image"
TYPES = (RAW, "sensor_msgs/msg/CompressedImage")
_NAMED = re.compile(r"(mono|rgba?|bgra?|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)")
# OpenCV's types, such as 16UC1, say nothing of what the channels mean.
_GENERIC = re.compile(r"(8u|8s|16u|16s|32s|32f|64f)(?:c([1-9]\d*))?")
# This gives the order of the channels for those that are pictures.
_GENERIC_PICTURES = {
    **{("u1", 1): "mono", ("u2", 1): "mono", ("f4", 1): "mono"},
    **{("u1", 3): "bgr", ("u1", 4): "bgra"},
}
_PACKED_YUV = {"yuv422": "uyvy", "uyvy": "uyvy", "yuv422_yuy2": "yuyv", "yuyv": "yuyv"}
_PLANAR_YUV = {"nv12": "uv", "nv21": "vu"}
# compressedDepth puts a format's number and two parameters before the PNG.
_DEPTH_HEADER = struct.Struct("<iff")
# These are OpenCV's weights for BT.601 with luma from 16 to 235, in fixed point.
_BITS = 20
_LUMA = round(1.164 * 2**_BITS)
_CHROMA = np.rint(np.array([[0, -0.391, 2.018], [1.596, -0.813, 0]]) * 2**_BITS).astype(np.int32)
_MEND = "Mend the node that publishes it, or take the topic out of topics=."


def as_frame(message: Any, topic: str, key: str) -> np.ndarray | bytes:
    is_raw = message.__msgtype__ == RAW
    frame = _raw(message, topic, key) if is_raw else _compressed(message, topic, key)
    # A float image is stored as the RGBA of its bytes, and only its key tells the two apart.
    if isinstance(frame, np.ndarray) and frame.dtype.kind == "f" and not is_depth(key):
        raise ValueError(f"{topic} holds float depth, so its key {key!r} must contain 'depth'.")
    if isinstance(frame, np.ndarray) and frame.shape[2] == 4 and is_depth(key):
        raise ValueError(f"{topic} holds RGBA, so its key {key!r} must not contain 'depth'.")
    return frame


def _generic(encoding: str) -> tuple[str, int] | None:
    """NumPy's code for the numbers of one of OpenCV's types, and how many a pixel has."""
    if not (match := _GENERIC.fullmatch(encoding)):
        return None
    return f"{match[1][-1].replace('s', 'i')}{int(match[1][:-1]) // 8}", int(match[2] or 1)


def _raw(message: Any, topic: str, key: str) -> np.ndarray:
    encoding = message.encoding.lower()
    if encoding in _PACKED_YUV or encoding in _PLANAR_YUV:
        return _yuv(message, topic, encoding)
    if named := _NAMED.fullmatch(encoding):
        order, code = named[1], f"u{int(named[2]) // 8}"
    elif (generic := _generic(encoding)) and generic in _GENERIC_PICTURES:
        order, code = _GENERIC_PICTURES[generic], generic[0]
        if order != "mono":
            _say_order_is_open(topic, key, message.encoding, "as BGR, which is OpenCV's order")
    else:
        raise ValueError(
            f"{topic} has the encoding {message.encoding!r}. Pictures are read from rgb, bgr, "
            "rgba, bgra, mono and bayer_* of 8 or 16 bits, from 8UC1, 8UC3, 8UC4, 16UC1 and 32FC1, "
            f"and from {', '.join([*_PACKED_YUV, *_PLANAR_YUV])}. For its bytes, take {topic}:data."
        )
    if order == "mono":
        return _grid(message, topic, code, 1)
    if order.startswith("bayer"):
        return _demosaiced(_grid(message, topic, code, 1)[..., 0], order, topic)
    channels = [order.index(letter) for letter in "rgba"[: len(order)]]
    return _in_8_bits(_grid(message, topic, code, len(order))[..., channels])


def _grid(message: Any, topic: str, code: str, channels: int, rows: int = 0) -> np.ndarray:
    dtype = np.dtype((">" if message.is_bigendian else "<") + code)
    rows, width, step = rows or message.height, message.width, message.step
    row, size = width * channels * dtype.itemsize, len(message.data)
    what = f"An image on {topic}, of {message.height}x{width} in {message.encoding},"
    if not rows or not width:
        raise ValueError(f"{what} has no pixels. {_MEND}")
    require_pixels(message.height, width)
    if step < row:
        raise ValueError(f"{what} has a step of {step} bytes, but a row takes {row}. {_MEND}")
    # Spare bytes show that the step or the size is wrong. Only the last row may lack its padding.
    if size not in (rows * step, (rows - 1) * step + row):
        raise ValueError(
            f"{what} has {size} bytes of data, but its step of {step} makes {rows * step}. {_MEND}"
        )
    strides = (step, channels * dtype.itemsize, dtype.itemsize)
    return np.ndarray((rows, width, channels), dtype, message.data, strides=strides).astype(code)


def _yuv(message: Any, topic: str, encoding: str) -> np.ndarray:
    height, is_planar = message.height, encoding in _PLANAR_YUV
    if message.width % 2 or (is_planar and height % 2):
        raise ValueError(
            f"An image on {topic} is {height}x{message.width}, but {encoding} has pixels only in "
            f"pairs. {_MEND}"
        )
    if is_planar:
        planes = _grid(message, topic, "u1", 1, height * 3 // 2)[..., 0]
        u, v = (planes[height:, _PLANAR_YUV[encoding].index(letter) :: 2] for letter in "uv")
        return _from_yuv(planes[:height], u, v)
    rows, order = _grid(message, topic, "u1", 2).reshape(height, -1), _PACKED_YUV[encoding]
    u, v = (rows[:, order.index(letter) :: 4] for letter in "uv")
    return _from_yuv(rows[:, order.index("y") :: 2], u, v)


def _from_yuv(luma: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """`u` and `v` have half the width of `luma`, and its height or half of that."""
    brightness = (luma.astype(np.int32) - 16).clip(0) * _LUMA + 2 ** (_BITS - 1)
    u, v = (plane.astype(np.int32)[..., None] - 128 for plane in (u, v))
    tint = (u * _CHROMA[0] + v * _CHROMA[1]).repeat(2, 1).repeat(len(luma) // len(u), 0)
    return ((brightness[..., None] + tint) >> _BITS).clip(0, 255).astype(np.uint8)


def _from_bayer(mosaic: np.ndarray, pattern: str) -> np.ndarray:
    """Bilinear. `pattern`, such as "rggb", has the colours of the first 2 by 2 pixels."""
    rgb = np.empty((mosaic.shape[0] - 2, mosaic.shape[1] - 2, 3), mosaic.dtype)
    for channel, colour in enumerate("rgb"):
        known = np.zeros(mosaic.shape, np.int32)
        for place in (n for n, letter in enumerate(pattern) if letter == colour):
            cells = np.s_[place // 2 :: 2, place % 2 :: 2]
            known[cells] = mosaic[cells]
        # The weights of the neighbours that have this colour add up to 4 at every pixel.
        across = known[:, :-2] + 2 * known[:, 1:-1] + known[:, 2:]
        if colour == "g":
            total = across[1:-1] + 2 * known[1:-1, 1:-1] + known[:-2, 1:-1] + known[2:, 1:-1]
        else:
            total = across[:-2] + 2 * across[1:-1] + across[2:]
        rgb[..., channel] = (total + 2) >> 2
    return np.pad(rgb, [(1, 1), (1, 1), (0, 0)], "edge")


def _in_8_bits(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    return ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def _demosaiced(mosaic: np.ndarray, encoding: str, topic: str) -> np.ndarray:
    if min(mosaic.shape) < 3:
        raise ValueError(f"A Bayer image on {topic} is too small for colours: {mosaic.shape}.")
    return _in_8_bits(_from_bayer(mosaic, encoding.removeprefix("bayer_")))


def _compressed(message: Any, topic: str, key: str) -> np.ndarray | bytes:
    """`format` is a codec alone, or reads as "ORIGINAL; CODEC compressed STORED"."""
    data, described = message.data.tobytes(), message.format
    original, has_parts, rest = (part.strip() for part in described.lower().partition(";"))
    named, generic = _NAMED.fullmatch(original), _generic(original)
    if "compresseddepth" in described.lower() and data.startswith(PNG, _DEPTH_HEADER.size):
        is_float = original.startswith("32f")
        return _float_depth(data) if is_float else data[_DEPTH_HEADER.size :]
    if not format_of(data):
        cause = "is no JPEG or PNG" if data else "is empty, as when its publisher fails to encode"
        raise ValueError(
            f"An image on {topic}, of the format {described!r}, {cause}. Record the raw topic, "
            "or take this one out of topics=."
        )
    if generic and generic[0] != "u1" and format_of(data) == "jpeg":
        raise ValueError(
            f"{topic} holds {described!r}, but a JPEG has 8 bits, so the values are lost. Record "
            "the raw topic or its compressedDepth, or take this one out of topics=."
        )
    if not has_parts or "compressed bgr" in rest:
        return data
    if named and named[1].startswith("bayer"):
        # The publisher stores the mosaic as it is, unless it says that it has made it grey.
        if "mono" not in rest and len((image := opened(data)).getbands()) == 1:
            mosaic = np.asarray(image)
            return _demosaiced(mosaic.astype("u1" if image.mode == "L" else "u2"), named[1], topic)
    elif (named and named[1] != "mono") or "compressed rgb" in rest or original in ("8uc3", "8uc4"):
        # Given RGB, OpenCV writes a file with red and blue swapped, and other encoders do not.
        _say_order_is_open(topic, key, described, "as any viewer shows them")
    return data


def _float_depth(data: bytes) -> np.ndarray:
    """The PNG holds inverse depths, with 0 where there is none."""
    _, scale, offset = _DEPTH_HEADER.unpack_from(data)
    inverse = np.asarray(opened(data[_DEPTH_HEADER.size :])).astype(np.float32)
    inverse[inverse == 0] = np.nan
    return (np.float32(scale) / (inverse - np.float32(offset)))[..., None]


def _say_order_is_open(topic: str, key: str, described: str, how: str) -> None:
    notice(
        f"{topic} holds {described!r}, which is ambiguous: it leaves the order of red and blue "
        f"open. Its frames are read {how}. If the colours of {key!r} look swapped, name that "
        "key in bgr=."
    )
