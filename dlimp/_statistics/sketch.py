"""Quantiles of one column in bounded memory."""

import numpy as np

# Up to this many values are kept as they are. Each doubling beyond it adds one level of as many,
# and moves a quantile's rank by at most 1 / EXACT_ROWS of all values.
EXACT_ROWS = 100_000


class QuantileSketch:
    """Levels of values, where a value of level `n` stands for `2**n` of those added.

    A full level is sorted, and every other value moves up.
    """

    def __init__(self, capacity: int = EXACT_ROWS) -> None:
        self.capacity = capacity
        self._levels: list[list[np.ndarray]] = []
        self._counts: list[int] = []
        self._compactions: list[int] = []

    def add(self, values: np.ndarray, level: int = 0) -> None:
        while len(self._levels) <= level:
            self._levels.append([])
            self._counts.append(0)
            self._compactions.append(0)
        self._levels[level].append(values)
        self._counts[level] += len(values)
        if self._counts[level] > self.capacity:
            ordered = np.concatenate(self._levels[level])
            ordered.sort()
            paired = len(ordered) // 2 * 2
            self._levels[level], self._counts[level] = [ordered[paired:].copy()], len(ordered) % 2
            # Alternating between the lower and the upper of each pair cancels most of the error.
            self._compactions[level] += 1
            self.add(ordered[self._compactions[level] % 2 : paired : 2].copy(), level + 1)

    def absorb(self, other: "QuantileSketch") -> None:
        for level, blocks in enumerate(other._levels):
            for block in blocks:
                self.add(block, level)

    @property
    def count(self) -> int:
        return sum(count * 2**level for level, count in enumerate(self._counts))

    def quantiles(self, shares: list[float]) -> np.ndarray:
        """While exact, as `np.quantile` gives them. With no values, zeros."""
        if not any(self._counts):
            return np.zeros(len(shares))
        values = np.concatenate([block for level in self._levels for block in level])
        order = np.argsort(values)
        weights = np.repeat(2 ** np.arange(len(self._counts)), self._counts)[order]
        centres = np.cumsum(weights) - (weights + 1) / 2
        return np.interp(np.multiply(shares, weights.sum() - 1), centres, values[order])
