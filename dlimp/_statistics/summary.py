"""The mergeable summary of one key. Each column has its own count, since padding is left out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlimp._statistics.scaling import FARTHEST
from dlimp._statistics.sketch import EXACT_ROWS, QuantileSketch

# Rows wait until each column has this many values, since calls on fewer cost more than their work.
_BLOCK_ROWS, _MOST_WAITING = 2**14, 2**23
_FARTHEST_GLITCH, _TINY = 1000, 1e-300


class Summary:
    def __init__(self, shape: tuple[int, ...], capacity: int = EXACT_ROWS) -> None:
        self.shape, self.capacity, columns = shape, capacity, math.prod(shape)
        self._count, self._mean = np.zeros(columns), np.zeros(columns)
        # The sum of squared distances from the mean, which stays accurate when the mean is large.
        self._spread = np.zeros(columns)
        self._low, self._high = np.full(columns, np.inf), np.full(columns, -np.inf)
        # None once part of the data is known only from a file.
        self.sketches: list[QuantileSketch] | None = [
            QuantileSketch(capacity) for _ in range(columns)
        ]
        self._waiting: list[tuple[np.ndarray, ...]] = []
        self._waiting_rows = 0

    @classmethod
    def from_figures(cls, figures: Mapping[str, np.ndarray], count: int) -> "Summary":
        summary = cls(np.shape(figures["mean"]))
        mean, std, low, high = (np.ravel(figures[n]) for n in ("mean", "std", "min", "max"))
        summary._add_moments(np.full(len(mean), count), mean, std**2 * count, low, high)
        summary.sketches = None
        return summary

    def add(self, rows: np.ndarray, counts: np.ndarray, weights: Any = None) -> None:
        """Takes `[N, columns]`, which values count, as `[N, 1]` or for each, and `[N]` weights."""
        # The narrowest float that holds them exactly is the quickest to sort.
        rows = rows.astype(np.result_type(rows, np.float32), copy=False)
        self._waiting.append((rows, counts, np.ones(len(rows)) if weights is None else weights))
        self._waiting_rows += len(rows)
        if self._waiting_rows >= min(_BLOCK_ROWS, _MOST_WAITING // max(1, len(self._count))):
            self._flush()

    def absorb(self, other: "Summary") -> None:
        other._flush()
        self._add_moments(other._count, other._mean, other._spread, other._low, other._high)
        if self.sketches is None or other.sketches is None:
            self.sketches = None
        else:
            for ours, theirs in zip(self.sketches, other.sketches, strict=True):
                ours.absorb(theirs)

    def figures(self) -> dict[str, np.ndarray]:
        """A column without a value has zeros."""
        self._flush()
        low, high = (np.where(self._count > 0, bound, 0.0) for bound in (self._low, self._high))
        std = np.sqrt(self._spread / np.maximum(self._count, _TINY))
        # Rounding must not give a constant column a deviation to be divided by.
        figures = {
            "mean": np.where(low == high, low, self._mean),
            "std": np.where(low == high, 0.0, std),
            "min": low,
            "max": high,
        }
        if self.sketches is not None:
            q01, q99, *outer = np.reshape(list(map(_quantiles, self.sketches)), (-1, 4)).T
            figures |= {"q01": q01, "q99": q99}
            if (is_rare := _moves_rarely(figures, *outer)).any():
                figures |= {
                    "low": np.where(is_rare, low, q01),
                    "high": np.where(is_rare, high, q99),
                }
        return {name: figure.reshape(self.shape) for name, figure in figures.items()}

    def _flush(self) -> None:
        if not self._waiting:
            return
        assert self.sketches is not None
        blocks, flags, parts = zip(*self._waiting, strict=True)
        self._waiting, self._waiting_rows, weights = [], 0, np.concatenate(parts)
        is_weighted = bool((weights != 1).any())
        rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        width = max(block.shape[1] for block in flags)
        counts = np.concatenate([np.broadcast_to(block, (len(block), width)) for block in flags])
        if width == 1 and not counts.all():
            rows, weights = rows.compress(counts[:, 0], 0), weights[counts[:, 0]]
        moments = np.repeat([[0], [0], [0], [np.inf], [-np.inf]], len(self._count), 1)
        columns, counts = _transposed(rows), _transposed(counts)
        for number, (values, sketch) in enumerate(zip(columns, self.sketches, strict=True)):
            # A copy either way, so that a sketch keeps no other column alive.
            values = values.copy() if width == 1 else values[counts[number]]
            if len(values) and is_weighted:
                own = weights if width == 1 else weights[counts[number]]
                mean = np.average(values, weights=own)
                spread = np.square(values.astype(np.float64) - mean) @ own
                moments[:, number] = own.sum(), mean, spread, values.min(), values.max()
                sketch.add_weighted(values, own)
            elif len(values):
                wide = values.astype(np.float64)
                mean = wide.mean()
                wide -= mean
                spread = np.square(wide, out=wide).sum()
                moments[:, number] = len(values), mean, spread, values.min(), values.max()
                sketch.add(values)
        self._add_moments(*moments)

    def _add_moments(
        self, count: np.ndarray, mean: np.ndarray, spread: np.ndarray, *bounds: np.ndarray
    ) -> None:
        share, shift = count / np.maximum(self._count + count, _TINY), mean - self._mean
        self._spread = self._spread + spread + shift**2 * self._count * share
        self._mean, self._count = self._mean + shift * share, self._count + count
        self._low, self._high = np.minimum(self._low, bounds[0]), np.maximum(self._high, bounds[1])


def _quantiles(sketch: QuantileSketch) -> np.ndarray:
    """q01 and q99, and the least and the greatest value but one."""
    outer = min(0.01, 1 / max(1, sketch.count - 1))
    return sketch.quantiles([0.01, 0.99, outer, 1 - outer])


def _moves_rarely(figures: Mapping[str, np.ndarray], *outer: np.ndarray) -> np.ndarray:
    """The columns whose q01 and q99 span only their rest or its noise, and not their motion.

    Most of their variance then lies far outside. Quantiles are meant to pass over glitches, so one
    value alone counts only if it dwarfs all the others.
    """
    centre, half = (figures["q01"] + figures["q99"]) / 2, (figures["q99"] - figures["q01"]) / 2

    def reach(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.maximum(high - centre, centre - low)

    is_far = reach(*outer) > FARTHEST * half
    is_far |= reach(figures["min"], figures["max"]) > _FARTHEST_GLITCH * half
    return is_far & (figures["std"] > half)


def _transposed(rows: np.ndarray) -> np.ndarray:
    """In blocks that stay in the cache, which is several times as fast."""
    columns, step = np.empty(rows.shape[::-1], rows.dtype), max(64, 2**13 // max(1, rows.shape[1]))
    for start in range(0, len(rows), step):
        columns[:, start : start + step] = rows[start : start + step].T
    return columns
