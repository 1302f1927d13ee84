"""Resizes NumPy pixels as `process_images` does."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from dlimp._media import kernels
from dlimp._media.augmentation import SAMPLERS
from dlimp._numeric import arrays, boxes

Size = tuple[int, int]

# Pixels that are measurements or labels, which neither JPEG nor a filter may blend.
EXACT_NAME = re.compile(r"depth|mask|segmentation|(?<![a-z])seg(?![a-z])", re.IGNORECASE)


def _lanczos(reach: int) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
    def weight(x: np.ndarray) -> np.ndarray:
        pi, x = np.float32(np.pi), np.maximum(x, np.float32(1e-4))
        waves = reach * arrays.NUMPY.sin(pi * x) * arrays.NUMPY.sin(pi * x / reach)
        return np.where(x <= 1e-3, 1, waves / (pi * pi * x * x))

    return reach, weight


def _cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# For each method: its reach, and its weight at a distance within that.
FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
}


def is_exact(key: str, dtype: Any) -> bool:
    return dtype != "uint8" or bool(EXACT_NAME.search(key))


def for_storage(
    pixels: np.ndarray, key: str, size: Size, fit: str, method: str = "lanczos3"
) -> np.ndarray:
    """`[H, W, C]` by `method`, or if its values must not be blended, by the nearest pixel."""
    source, box = np.array(pixels.shape[:2]), boxes.WHOLE_IMAGE
    if fit == "pad":
        inner, before = (sides.astype(int) for sides in boxes.letterbox(source, np.array(size)))
        bars = [*zip(before, size - inner - before, strict=True), (0, 0)]
        return np.pad(for_storage(pixels, key, tuple(inner.tolist()), "stretch", method), bars)
    box = box if fit == "stretch" else tuple(boxes.fitted(source, size, fit).tolist())
    if is_exact(key, pixels.dtype):
        return _nearest(pixels, size, box)
    if pixels.shape[2] in (1, 3):
        return resampled(pixels, size, box, method)
    # Pillow weighs colours by their alpha.
    top, left, bottom, right = np.multiply(box, pixels.shape[:2] * 2).tolist()
    image = Image.fromarray(pixels)
    return np.asarray(
        image.resize(
            size[::-1],
            Image.Resampling[method.upper().removesuffix("3")],
            (left, top, right, bottom),
        )
    )


def resampled(pixels: np.ndarray, size: Size, box: tuple[float, ...], method: str) -> np.ndarray:
    """The `box` of `[H, W, C]`, by one of `FILTERS`, with antialiasing and in its own dtype."""
    if size == pixels.shape[:2] and box == boxes.WHOLE_IMAGE:
        return pixels
    if pixels.dtype == np.uint8 and method in SAMPLERS:
        out = np.empty((*size, pixels.shape[2]), np.uint8)
        if kernels.render(pixels, out, SAMPLERS[method], box):
            return out
    result = pixels
    for axis in (0, 1):
        taps = _taps(pixels.shape[axis], size[axis], box[axis], box[2 + axis], method)
        result = blended(result, *taps)
    return as_dtype(result, pixels.dtype)


def as_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    is_whole = dtype.kind == "u"
    return (values.round().clip(0, np.iinfo(dtype).max) if is_whole else values).astype(dtype)


def blended(pixels: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sums of some rows, as columns, so that a second call does the other axis."""
    total = np.zeros((rows.shape[1], *pixels.shape[1:]), np.float32)
    for row, weight in zip(rows, weights, strict=True):
        total += pixels[row] * weight[:, None, None]
    return np.ascontiguousarray(total.swapaxes(0, 1))


@functools.lru_cache(maxsize=32)
def _taps(inputs: int, outputs: int, start: float, end: float, method: str) -> tuple[Any, Any]:
    """The inputs and weights `[taps, outputs]` of one axis, rounded as TensorFlow rounds them."""
    (reach, kernel), f = FILTERS[method], np.float32
    extent = f(outputs) / (f(end) - f(start))
    stride = f(1) / (extent / f(inputs))
    stretch, half = max(stride, f(1)), f(0.5)
    centres = (np.arange(outputs, dtype=f) + half) * stride + stride * (f(start) * extent)
    first = np.ceil(centres - f(reach) * stretch - half).clip(0, inputs - 1).astype(int)
    rows = first + np.arange(min(2 * math.ceil(reach * stretch) + 1, inputs))[:, None]
    distances = abs((rows.astype(f) + half - centres) * (f(1) / stretch))
    is_near = (distances < reach) & (rows < inputs) & (centres >= 0) & (centres <= inputs)
    weights = np.where(is_near, kernel(distances), 0).astype(f)
    totals = functools.reduce(np.add, weights)
    return np.minimum(rows, inputs - 1), weights * (f(1) / np.where(totals, totals, f(1)))


def _nearest(pixels: np.ndarray, size: Size, box: tuple[float, ...]) -> np.ndarray:
    rows, columns = (
        (2 * new * start + (2 * np.arange(new) + 1) * (end - start)) * old // (2 * new)
        for old, new, start, end in zip(pixels.shape, size, box[:2], box[2:], strict=False)
    )
    return pixels[rows.astype(int)[:, None], columns.astype(int)]
