"""The native kernels on NumPy arrays, without TensorFlow. NumPy is their fallback."""

import ctypes
import functools
import importlib.util
import os
from ctypes import c_bool, c_float, c_int64, c_void_p
from typing import Any

import numpy as np

# As in csrc/render.h.
_SAMPLERS = {"lanczos3": 2, "bilinear": 3}


def resampled(pixels: np.ndarray, size: tuple[int, int], box: Any, method: str) -> Any:
    """`[H, W, C]` as `process_images` gives it, or None if the kernel cannot."""
    library = _library()
    if library is None or pixels.dtype != np.uint8 or method not in _SAMPLERS:
        return None
    pixels, resized = np.ascontiguousarray(pixels), np.empty((*size, pixels.shape[2]), np.uint8)
    source, target = (pixels.ctypes.data, *pixels.shape), (resized.ctypes.data, *size)
    is_done = library.resize_pixels(*source, *target, _SAMPLERS[method], (c_float * 4)(*box))
    return resized if is_done else None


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
    image: list[Any] = [c_void_p, c_int64, c_int64]
    library.resize_pixels.argtypes = [*image, c_int64, *image, c_int64, c_void_p]
    library.resize_pixels.restype = c_bool
    library.pack_pixels.argtypes = [c_void_p, c_int64, c_int64, c_void_p]
    library.pack_pixels.restype = None
    return library
