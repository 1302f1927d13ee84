"""Decides which columns are images, and resizes and encodes their frames."""

import functools
import io
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from dlimp._base.episodes import Column
from dlimp._base.keys import is_depth, is_selected
from dlimp._base.limits import require_pixels
from dlimp._base.schema import Encoding, Field
from dlimp._media import kernels, resizing
from dlimp._media.decoding import opened, stored_pixels
from dlimp._media.headers import BIT_DEPTH, COLOUR_TYPE, JPEG, PNG, RAW_MARK, format_of, is_raw

Size = tuple[int, int]
# The dtype and shape of a frame's pixels.
_Pixels = tuple[str, tuple[Any, ...]]

_PNG_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
# Three numbers for each pixel that are no colour.
_GEOMETRY_NAME = re.compile(
    r"point.?(cloud|map)|(?<![a-z])(points|xyz|pcd|normals?|flow)(?![a-z])", re.IGNORECASE
)
# Anything under one JPEG block is a grid of values rather than a picture.
_SMALLEST_JPEG = 8
# Several times as fast as the default level, for files about a tenth larger.
_PNG_LEVEL = 1
_BMP_HEADER = struct.Struct("<2sI4sIIiiHH24x")


@dataclass(frozen=True)
class ImageOptions:
    format: str
    jpeg_quality: int
    sizes: dict[str, Size]
    fit: str = "stretch"
    # 4:2:0, as tf.io.encode_jpeg has it, is smaller, but twice as far off at coloured edges.
    subsampling: str = "420"
    method: str = "lanczos3"

    def size_for(self, key: str) -> Size | None:
        return next((size for glob, size in self.sizes.items() if is_selected(key, [glob])), None)

    def to_json(self) -> dict[str, Any]:
        """Only what shapes the images."""
        jpeg: dict[str, Any] = {"jpeg_quality": self.jpeg_quality} if self.format == "jpeg" else {}
        if jpeg and self.subsampling != "420":
            jpeg["subsampling"] = self.subsampling
        fit = {} if self.fit == "stretch" else {"fit": self.fit}
        fit |= {} if self.method == "lanczos3" else {"method": self.method}
        return {"format": self.format, **jpeg, "sizes": list(self.sizes.items()), **fit}


def holds_images(column: Column) -> bool:
    rows = column.rows
    if rows.dtype != object:
        return array_pixels(rows.dtype, rows.shape[1:], column.key) is not None
    return rows.ndim == 1 and any(
        isinstance(row, np.ndarray) or format_of(row) or is_raw(row) for row in rows
    )


def colour_axis(frames: np.ndarray, key: str) -> int | None:
    """-1 or -3 if an array of any dtype has the shape of colour frames, with channels there."""
    if frames.ndim < 4 or frames.dtype.kind not in "iuf":
        return None
    if resizing.EXACT_NAME.search(key) or _GEOMETRY_NAME.search(key):
        return None
    for axis, sides in ((-1, frames.shape[-3:-1]), (-3, frames.shape[-2:])):
        if frames.shape[axis] in (3, 4) and min(sides) >= _SMALLEST_JPEG:
            return axis
    return None


def encode(column: Column, options: ImageOptions) -> tuple[np.ndarray, Field]:
    """A string for each frame, and what they decode to."""
    pairs = list(encoded(column.rows, column.key, options))
    strings = np.fromiter((string for string, _ in pairs), object, len(pairs))
    first = next(pixels for _, pixels in pairs if pixels)
    formats = {format_of(string) or "" for string in strings if string}
    image_format = formats.pop() if len(formats) == 1 else ""
    return strings, Field(
        column.path,
        "string",
        (),
        "image",
        Encoding(first[0], *first[1]),
        not all(strings),
        image_format,
    )


def encoded(
    frames: Iterable[Any], key: str, options: ImageOptions, *, recodes: bool = False
) -> Iterator[tuple[bytes, _Pixels | None]]:
    """Each frame's string and pixels. Unless `recodes`, only resizing changes an image's format."""
    size, first = options.size_for(key), None
    for step, frame in enumerate(frames):
        if isinstance(frame, bytes) and not frame:
            yield b"", None
            continue
        try:
            string, pixels = _encode_frame(frame, key, size, options, recodes)
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"Key {key!r} has no usable image at step {step}: {error}") from None
        first = first or pixels
        if pixels != first:
            raise ValueError(
                f"Key {key!r} is {pixels[0]} {list(pixels[1])} at step {step}, but "
                f"{first[0]} {list(first[1])} before. Resize or convert the images alike."
            )
        yield string, pixels


def lossless(frame: np.ndarray | bytes) -> bytes:
    """A string that `tf.io.decode_image` reads back exactly. For colour it costs only a copy."""
    if isinstance(frame, bytes):
        return frame
    height, width = frame.shape[:2]
    require_pixels(height, width)
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
        return png(np.ascontiguousarray(np.atleast_3d(frame), frame.dtype.name))
    rows, start = kernels.bmp_rows(frame), _BMP_HEADER.size
    return (
        _BMP_HEADER.pack(b"BM", start + rows.size, RAW_MARK, start, 40, width, height, 1, 24)
        + rows.data
    )


def describe(column: Column) -> Field:
    """Of a column whose images, if it holds any, are strings. The first one stands for all."""
    field = column.describe()
    first = (
        next(filter(None, column.rows), b"") if field.kind == "text" and not field.shape else b""
    )
    pixels = _stated_pixels(first, column.key)
    encoding = pixels and replace(Encoding(pixels[0], *pixels[1]), string_bytes=len(first))
    return replace(field, kind="image", encoding=encoding) if encoding else field


def _encode_frame(
    frame: bytes | np.ndarray, key: str, size: Size | None, options: ImageOptions, recodes: bool
) -> tuple[bytes, _Pixels]:
    if isinstance(frame, bytes) and is_raw(frame):
        frame = np.asarray(opened(frame))
    if isinstance(frame, bytes):
        pixels = _stated_pixels(frame, key)
    else:
        pixels = array_pixels(frame.dtype, frame.shape, key)
    if pixels is None:
        raise ValueError('give JPEG or PNG bytes, a uint8 array [H, W, 3], or "" for no frame.')
    dtype, shape = pixels
    size = size or (shape[0], shape[1])
    require_pixels(*shape[:2])
    require_pixels(*size)
    is_photo = not resizing.is_exact(key, dtype) and shape[2] == 3 and min(size) >= _SMALLEST_JPEG
    wanted = options.format if is_photo or options.format == "raw" else "png"
    if isinstance(frame, bytes):
        is_changed = recodes and wanted != format_of(frame) and (dtype, shape[2]) == ("uint8", 3)
        if size == shape[:2] and not is_changed:
            return frame, pixels
        # So that preparing changes no pixel that training would have seen.
        frame = _decode(frame, dtype, shape[2], is_quick=recodes)
    array = frame.astype(dtype, copy=False).reshape(shape)
    if size != shape[:2]:
        array = resizing.for_storage(array, key, size, options.fit, options.method)
    array = np.ascontiguousarray(array)
    if wanted == "jpeg" and options.subsampling == "444":
        # A robot repeats this loss with Pillow, whose transform rounds otherwise than simplejpeg's.
        file = io.BytesIO()
        Image.fromarray(array).save(file, "JPEG", quality=options.jpeg_quality, subsampling="4:4:4")
        string = file.getvalue()
    elif wanted == "jpeg":
        # It is a third faster than Pillow.
        string = simplejpeg.encode_jpeg(array, options.jpeg_quality, "RGB", options.subsampling)
    else:
        string = lossless(array) if wanted == "raw" else png(array)
    return string, (dtype, array.shape)


@functools.lru_cache
def array_pixels(dtype: np.dtype, shape: tuple[int, ...], key: str) -> _Pixels | None:
    if len(shape) == 2 and is_depth(key):
        shape = (*shape, 1)
    if len(shape) != 3 or 0 in shape:
        return None
    allowed = [
        ("uint8", 1),
        ("uint8", 3),
        ("uint16", 1),
        ("float32", 1) if is_depth(key) else ("uint8", 4),
    ]
    return (dtype.name, shape) if (dtype.name, shape[2]) in allowed else None


def _stated_pixels(frame: bytes, key: str) -> _Pixels | None:
    if frame.startswith(JPEG):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(frame, strict=False)
        return "uint8", (height, width, 1 if colours == "Gray" else 3)
    if is_raw(frame):
        return "uint8", (*opened(frame).size[::-1], 3)
    if not frame.startswith(PNG):
        return None
    width, height = opened(frame).size
    channels = _PNG_CHANNELS[frame[COLOUR_TYPE]]
    if frame[BIT_DEPTH] == 16:
        return "uint16", (height, width, channels)
    if channels == 4 and is_depth(key):
        return "float32", (height, width, 1)
    return "uint8", (height, width, channels)


def _decode(frame: bytes, dtype: str, channels: int, is_quick: bool) -> np.ndarray:
    if dtype != "uint8" and channels > 1:
        raise ValueError("16-bit colour cannot be resized. Leave this key out of resize.")
    pixels = stored_pixels(frame, is_quick=is_quick)
    return pixels.view("<f4") if dtype == "float32" else pixels[..., :channels]


def png(array: np.ndarray) -> bytes:
    # As in TFDS, a float image is the RGBA of its bytes.
    array = array.view(np.uint8) if array.dtype == np.float32 else array
    image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=_PNG_LEVEL)
    return file.getvalue()
