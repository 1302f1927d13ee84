"""Resizes NumPy pixels as `process_images` does, for the writers and for a robot."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from dlimp._media import kernels
from dlimp._numeric import boxes

Size = tuple[int, int]

# Pixels that are measurements or labels, which neither JPEG nor a filter may blend.
EXACT_NAME = re.compile(r"depth|mask|segmentation|(?<![a-z])seg(?![a-z])", re.IGNORECASE)
# For each method: its reach, and its weight at a distance within that.
FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (
        2,
        lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (1 - x) * (x - 2) ** 2 / 2),
    ),
}
# So many outputs share a matrix product, which then skips nearly all the zeros of a whole axis.
_BAND = 16


def is_exact(key: str, dtype: Any) -> bool:
    return dtype != "uint8" or bool(EXACT_NAME.search(key))


def for_storage(pixels: np.ndarray, key: str, size: Size, fit: str) -> np.ndarray:
    """`[H, W, C]` by Lanczos3, or if its values must not be blended, by the nearest pixel."""
    source, box = np.array(pixels.shape[:2]), boxes.WHOLE_IMAGE
    if fit == "pad":
        inner, before = (sides.astype(int) for sides in boxes.letterbox(source, np.array(size)))
        bars = [*zip(before, size - inner - before, strict=True), (0, 0)]
        return np.pad(for_storage(pixels, key, tuple(inner.tolist()), "stretch"), bars)
    box = box if fit == "stretch" else tuple(boxes.fitted(source, size, fit).tolist())
    if is_exact(key, pixels.dtype):
        return _nearest(pixels, size, box)
    if pixels.shape[2] in (1, 3):
        return resampled(pixels, size, box, "lanczos3")
    # Pillow weighs colours by their alpha.
    top, left, bottom, right = np.multiply(box, pixels.shape[:2] * 2).tolist()
    image = Image.fromarray(pixels)
    return np.asarray(
        image.resize(size[::-1], Image.Resampling.LANCZOS, (left, top, right, bottom))
    )


def resampled(pixels: np.ndarray, size: Size, box: tuple[float, ...], method: str) -> np.ndarray:
    """The `box` of `[H, W, C]`, by one of `FILTERS`, with antialiasing and in its own dtype."""
    if size == pixels.shape[:2] and box == boxes.WHOLE_IMAGE:
        return pixels
    if (native := kernels.resampled(pixels, size, box, method)) is not None:
        return native
    height, width, channels = pixels.shape
    rows = pixels.reshape(height, -1)
    tall = np.zeros((size[0], width * channels), np.float32)
    for outputs, inputs, weights in _bands(height, size[0], box[0], box[2], method, 1):
        np.matmul(weights, rows[inputs].astype(np.float32), out=tall[outputs])
    result = np.zeros((size[0], size[1] * channels), np.float32)
    for outputs, inputs, weights in _bands(width, size[1], box[1], box[3], method, channels):
        result[:, outputs] = tall[:, inputs] @ weights.T
    if pixels.dtype.kind == "u":
        result = result.round(out=result).clip(0, np.iinfo(pixels.dtype).max, out=result)
    return result.astype(pixels.dtype).reshape(*size, channels)


@functools.lru_cache(maxsize=32)
def _bands(
    inputs: int, outputs: int, start: float, end: float, method: str, channels: int
) -> list[tuple[slice, slice, np.ndarray]]:
    """The weights of `csrc/taps.c`, as matrices from some values of an axis to some others."""
    (reach, kernel), bands = FILTERS[method], []
    stretch = max((end - start) * inputs / outputs, 1)
    for first in range(0, outputs, _BAND):
        stop = min(first + _BAND, outputs)
        along = start + (np.arange(first, stop)[:, None] + 0.5) * (end - start) / outputs
        distances = abs(np.arange(inputs) + 0.5 - along * inputs) / stretch
        is_near = (distances < reach) & (along >= 0) & (along <= 1)
        if len(used := np.flatnonzero(is_near.any(0))):
            low, high = used[0], used[-1] + 1
            weights = np.where(is_near, kernel(distances), 0)[:, low:high]
            weights /= np.where(is_near.any(1), weights.sum(1), 1)[:, None]
            spans = (slice(a * channels, b * channels) for a, b in ((first, stop), (low, high)))
            bands.append((next(spans), next(spans), np.kron(weights, np.eye(channels)).astype("f")))
    return bands


def _nearest(pixels: np.ndarray, size: Size, box: tuple[float, ...]) -> np.ndarray:
    rows, columns = (
        (2 * new * start + (2 * np.arange(new) + 1) * (end - start)) * old // (2 * new)
        for old, new, start, end in zip(pixels.shape, size, box[:2], box[2:], strict=False)
    )
    return pixels[rows.astype(int)[:, None], columns.astype(int)]
