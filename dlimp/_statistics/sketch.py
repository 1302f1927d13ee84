"""Quantiles of one column in bounded memory."""

import collections

import numpy as np

# Up to this many values are kept as they are. Each doubling beyond it adds one level of as many,
# and moves a quantile's rank by at most 1 / EXACT_ROWS of all values.
EXACT_ROWS = 100_000
# Weights are rounded to whole numbers of this level's.
_FINEST = -8


class QuantileSketch:
    """Levels of values, where a value of level `n` stands for `2**n` of those added.

    A full level is sorted, and every other value moves up.
    """

    def __init__(self, capacity: int = EXACT_ROWS) -> None:
        self.capacity = capacity
        self._levels: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        self._counts, self._compactions = collections.Counter[int](), collections.Counter[int]()

    def add_weighted(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Each goes to the levels that sum to its weight. What rounding takes goes to the next."""
        units = np.diff(np.rint(np.cumsum(weights) * 2.0**-_FINEST).astype(np.int64), prepend=0)
        for bit in range(int(units.max()).bit_length()):
            self.add(values[units >> bit & 1 == 1], _FINEST + bit)

    def add(self, values: np.ndarray, level: int = 0) -> None:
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
        for level, blocks in sorted(other._levels.items()):
            for block in blocks:
                self.add(block, level)

    @property
    def count(self) -> float:
        return sum(count * 2.0**level for level, count in self._counts.items())

    def quantiles(self, shares: list[float]) -> np.ndarray:
        """While exact, as `np.quantile` gives them. With no values, zeros."""
        if not self.count:
            return np.zeros(len(shares))
        values = np.concatenate([block for level in self._levels.values() for block in level])
        order = np.argsort(values)
        weights = np.repeat(np.exp2([*self._levels]), [self._counts[n] for n in self._levels])[
            order
        ]
        centres = np.cumsum(weights) - (weights + 1) / 2
        return np.interp(np.multiply(shares, weights.sum() - 1), centres, values[order])
