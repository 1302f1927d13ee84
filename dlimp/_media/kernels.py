"""The native kernels on NumPy arrays, without TensorFlow. Pillow and NumPy are their fallbacks."""

import ctypes
import functools
import importlib.util
import os
from ctypes import c_bool, c_int64, c_void_p

import numpy as np
from PIL import Image


def lanczos(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """uint8 `[H, W, C]`, as `resize_image` gives it. Pillow weighs colours by their alpha."""
    if (library := _library()) and pixels.shape[2] in (1, 3):
        pixels, resized = np.ascontiguousarray(pixels), np.empty((*size, pixels.shape[2]), np.uint8)
        if library.resize_pixels(pixels.ctypes.data, *pixels.shape, resized.ctypes.data, *size):
            return resized
    image = as_image(pixels).resize(size[::-1], Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(*size, -1)


def bmp_rows(pixels: np.ndarray) -> np.ndarray:
    """RGB as a BMP holds it: from the bottom up, in BGR, each row padded to four bytes."""
    height, width = pixels.shape[:2]
    rows = np.empty((height, (3 * width + 3) // 4 * 4), np.uint8)
    rows[:, 3 * width :] = 0
    if library := _library():
        pixels = np.ascontiguousarray(pixels)
        library.pack_pixels(pixels.ctypes.data, height, width, rows.ctypes.data)
    else:
        for channel in range(3):
            rows[:, channel : 3 * width : 3] = pixels[::-1, :, 2 - channel]
    return rows


def as_image(array: np.ndarray) -> Image.Image:
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def is_switched_off() -> bool:
    return os.environ.get("DLIMP_NATIVE") == "0"


def _library() -> ctypes.CDLL | None:
    return None if is_switched_off() else _loaded()


@functools.cache
def _loaded() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("dlimp._media._pixels")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    library.resize_pixels.argtypes = [c_void_p, *[c_int64] * 3, c_void_p, c_int64, c_int64]
    library.resize_pixels.restype = c_bool
    library.pack_pixels.argtypes = [c_void_p, c_int64, c_int64, c_void_p]
    library.pack_pixels.restype = None
    return library
