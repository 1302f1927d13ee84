"""LeRobot's statistics. Numbers are summarised exactly, and cameras by histograms of pixels."""

from collections.abc import Iterable
from typing import Any

import numpy as np

Summary = dict[str, list[Any]]

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# A frame's pixels are counted on a grid with at least this many on its longer side.
_GRID = 128
_MILLIMETRES = 1000


def of_numbers(rows: np.ndarray) -> Summary:
    """For each place on the last axis, as in LeRobot. NaN and infinities are not counted."""
    values = rows.reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1)
    # A few columns at a time, since the rows may be those of a whole dataset.
    width = max(1, 2**24 // len(values))
    blocks = (values[:, start : start + width] for start in range(0, values.shape[1], width))
    table = np.concatenate([_summarised(block.astype(np.float64)) for block in blocks], axis=1)
    return _named(table, len(rows))


def of_summary(summary: Any, count: int) -> Summary:
    """From one of `_statistics`, which has seen more rows than memory holds."""
    figures, shares = summary.figures(), list(_QUANTILES.values())
    quantiles = np.transpose([sketch.quantiles(shares) for sketch in summary.sketches])
    rows = [*(figures[name] for name in ("min", "max", "mean", "std")), *quantiles]
    return _named(np.array([np.reshape(row, summary.shape or 1) for row in rows]), count)


def histogram(frames: Iterable[np.ndarray], stands_for: int) -> np.ndarray:
    """For each channel, the pixels at each level, as if there were `stands_for` such frames."""
    total: Any = 0
    for count, frame in enumerate(frames, 1):  # noqa: B007
        stride = max(1, max(frame.shape[:2]) // _GRID)
        pixels = frame[::stride, ::stride]
        if pixels.dtype.kind == "f":
            pixels = np.rint(np.nan_to_num(pixels, posinf=0, neginf=0) * _MILLIMETRES)
        levels = 2**8 if pixels.dtype == np.uint8 else 2**16
        pixels = pixels if pixels.dtype == np.uint8 else pixels.clip(0, levels - 1).astype(int)
        channels = np.moveaxis(pixels, -1, 0)
        total += np.stack([np.bincount(one.ravel(), minlength=levels) for one in channels])
    return total * (stands_for / count)


def of_histogram(counts: np.ndarray, frames: int, *, in_metres: bool) -> Summary:
    """`[C, 1, 1]`. Eight bits are scaled to 0 to 1, and depth keeps its unit."""
    columns = []
    for weights in counts:
        levels = np.flatnonzero(weights)
        shares = weights[levels] / weights.sum()
        mean = shares @ levels
        spread = np.sqrt(shares @ (levels - mean) ** 2)
        quantiles = levels[np.searchsorted(np.cumsum(shares), list(_QUANTILES.values()))]
        columns.append([levels[0], levels[-1], mean, spread, *quantiles])
    scale = 255 if counts.shape[1] == 2**8 else _MILLIMETRES if in_metres else 1
    return _named(np.transpose(columns)[..., None, None] / scale, frames)


def _summarised(values: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(values)
    if not is_finite.all():
        kept = (one[finite] for one, finite in zip(values.T, is_finite.T, strict=True))
        return np.hstack([_summarised((one if len(one) else np.zeros(1))[:, None]) for one in kept])
    quantiles = np.quantile(values, list(_QUANTILES.values()), axis=0)
    return np.stack([values.min(0), values.max(0), values.mean(0), values.std(0), *quantiles])


def _named(table: np.ndarray, count: int) -> Summary:
    rows = table.tolist()
    moments = dict(zip(("min", "max", "mean", "std"), rows[:4], strict=True))
    return {**moments, "count": [count], **dict(zip(_QUANTILES, rows[4:], strict=True))}
