"""Quantiles of many columns in bounded memory."""

import numpy as np

# Up to this many rows are kept as they are. Each doubling beyond it adds one level of as many rows,
# and moves a quantile's rank by at most 1 / EXACT_ROWS of all rows.
EXACT_ROWS = 100_000


class QuantileSketch:
    """Levels of rows, where a row of level `n` stands for `2**n` of those added.

    A full level is sorted, column by column, and every other row moves up.
    """

    def __init__(self) -> None:
        self._levels: list[list[np.ndarray]] = []
        self._counts: list[int] = []
        self._compactions: list[int] = []

    def add(self, rows: np.ndarray, level: int = 0) -> None:
        while len(self._levels) <= level:
            self._levels.append([])
            self._counts.append(0)
            self._compactions.append(0)
        self._levels[level].append(rows)
        self._counts[level] += len(rows)
        if self._counts[level] > EXACT_ROWS:
            ordered = np.concatenate(self._levels[level])
            ordered.sort(axis=0)
            paired = len(ordered) // 2 * 2
            self._levels[level], self._counts[level] = [ordered[paired:].copy()], len(ordered) % 2
            # Alternating between the lower and the upper of each pair cancels most of the error.
            self._compactions[level] += 1
            self.add(ordered[self._compactions[level] % 2 : paired : 2].copy(), level + 1)

    def absorb(self, other: "QuantileSketch") -> None:
        for level, blocks in enumerate(other._levels):
            for block in blocks:
                self.add(block, level)

    def quantiles(self, shares: list[float]) -> np.ndarray:
        """`[len(shares), columns]`. While exact, as `np.quantile` gives them."""
        blocks = [block for level in self._levels for block in level]
        weights = np.repeat(2 ** np.arange(len(self._counts)), self._counts)
        ranks = np.multiply(shares, weights.sum() - 1)
        result = np.empty((len(shares), blocks[0].shape[1]))
        for number in range(result.shape[1]):
            column = np.concatenate([block[:, number] for block in blocks])
            order = np.argsort(column)
            sorted_weights = weights[order]
            centres = np.cumsum(sorted_weights) - (sorted_weights + 1) / 2
            result[:, number] = np.interp(ranks, centres, column[order])
        return result
