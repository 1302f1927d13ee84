"""Decodes images without TensorFlow, to the pixels that TensorFlow gives."""

import contextlib
import io
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from dlimp._base.autograph import never_converted
from dlimp._base.keys import is_depth
from dlimp._base.limits import TooManyPixelsError, require_pixels
from dlimp._base.schema import Encoding
from dlimp._media.headers import BIT_DEPTH, JPEG, PNG, SIGNATURES

_MODES = ("L", "LA", "RGB", "RGBA")
# What Pillow raises for a string that is no whole image.
FAULTS = (EOFError, OSError, SyntaxError, ValueError)


def opened(string: bytes) -> Image.Image:
    """The image with only its header read, if it is within the limit on pixels."""
    try:
        image = Image.open(io.BytesIO(string))
    except Image.DecompressionBombError:
        # Pillow's own limit is the higher one.
        raise TooManyPixelsError from None
    require_pixels(image.height, image.width)
    return image


def sniff(strings: Iterable[bytes], key: str) -> Encoding | None:
    """The dtype and channels of the first string that is not padding, if it is an image."""
    try:
        pixels = stored_pixels(next(filter(None, strings), b""))
    except FAULTS:
        return None
    height, width, channels = shape = pixels.shape
    if pixels.dtype == np.uint16:
        return Encoding("uint16", channels=channels, sample_shape=shape)
    if channels == 4 and is_depth(key):
        return Encoding("float32", channels=1, sample_shape=(height, width, 1))
    # Forcing later images to grey would lose their colour.
    return Encoding(channels=channels if channels >= 3 else None, sample_shape=shape)


@never_converted
def rgb_unless_known(encoding: Encoding | None) -> Encoding:
    encoding = encoding if encoding and not encoding.is_padding else Encoding()
    return encoding if encoding.channels else replace(encoding, channels=3, is_forced=True)


def decoded(string: bytes, key: str, encoding: Encoding) -> np.ndarray:
    """`[H, W, C]` in the dtype and channels of `encoding`, unless that would lose values."""
    pixels, wanted = stored_pixels(string), encoding.channels
    is_deep, given = pixels.dtype == np.uint16, pixels.shape[2]
    if encoding.dtype == "float32" and given == 4 and not is_deep:
        # As in TFDS, a float image is the RGBA of its bytes.
        return pixels.view("<f4")
    is_deep |= given == 4 and is_depth(key) and encoding.dtype == "uint8" and wanted != 4
    is_exact = encoding.dtype == "uint16" or (encoding.dtype == "uint8" and not is_deep)
    if wanted not in (None, given):
        colour, opaque = (
            pixels[..., [0, 1, 2] if given >= 3 else [0] * 3],
            65535 if is_deep else 255,
        )
        alpha = np.full_like(pixels[..., :1], opaque) if given % 2 else pixels[..., -1:]
        keeps_colour = wanted in (3, 4) or bool((colour == colour[..., :1]).all())
        keeps_alpha = wanted in (2, 4) or bool((alpha == opaque).all())
        is_exact &= encoding.is_forced or (keeps_colour and keeps_alpha)
        pixels = np.concatenate([colour[..., : 3 if wanted in (3, 4) else 1], alpha], 2)
        pixels = np.ascontiguousarray(pixels[..., :wanted])
    if not is_exact:
        raise ValueError(f"it has another dtype or other channels than the other {encoding}")
    return pixels.astype(encoding.dtype, copy=False)


def stored_pixels(string: bytes, *, is_quick: bool = True) -> np.ndarray:
    """`[H, W, C]`. A JPEG gets TensorFlow's quick transform, or one a few levels more exact."""
    if not string.startswith(SIGNATURES):
        raise ValueError("it is not an encoded image")
    image: Any = opened(string)
    if is_quick and string.startswith(JPEG):
        # A robot may have only Pillow, whose quick transform also widens the colours roughly.
        with contextlib.suppress(ImportError):
            return _quick_jpeg(string, image)
        if len({layer[1:3] for layer in image.layer}) == 1:
            image.decoderconfig = (1, True)
    if image.mode.startswith("I"):
        return np.asarray(image, np.uint16)[..., None]
    if string.startswith(PNG) and string[BIT_DEPTH] == 16:
        # Pillow keeps one byte of each colour, and takes the other if told that it comes first.
        low: Any = opened(string)
        low.tile = [(*tile[:3], tile[3].replace("16B", "16L")) for tile in low.tile]
        return np.asarray(image, np.uint16) << 8 | np.asarray(low)
    if image.mode not in _MODES:
        has_alpha = string.startswith(PNG) and "transparency" in image.info
        image = image.convert("L" if image.mode == "1" else "RGBA" if has_alpha else "RGB")
    return np.atleast_3d(np.asarray(image))


def _quick_jpeg(string: bytes, image: Image.Image) -> np.ndarray:
    import simplejpeg

    colours = "GRAY" if image.mode == "L" else "RGB"
    with contextlib.suppress(ValueError):
        return simplejpeg.decode_jpeg(string, colours, fastdct=True)
    # Like TensorFlow, Pillow takes the slight faults that cameras make, but no file that is cut.
    image.load()
    return simplejpeg.decode_jpeg(string, colours, fastdct=True, strict=False)
