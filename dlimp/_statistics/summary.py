"""The mergeable summary of one key."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dlimp._statistics.sketch import QuantileSketch


@dataclass
class Summary:
    count: int
    mean: np.ndarray
    # The sum of squared distances from the mean, which stays accurate when the mean is large.
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray
    # None once part of the data is known only from a file.
    sketch: QuantileSketch | None

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Summary":
        zeros = np.zeros(shape)
        return cls(0, zeros, zeros, zeros + np.inf, zeros - np.inf, QuantileSketch())

    @classmethod
    def from_figures(cls, figures: Mapping[str, np.ndarray], count: int) -> "Summary":
        spread = figures["std"] ** 2 * count
        return cls(count, figures["mean"], spread, figures["min"], figures["max"], None)

    def add(self, rows: np.ndarray) -> None:
        """Takes float64 `[count, *shape]`."""
        if len(rows):
            mean = rows.mean(0)
            spread = np.square(rows - mean).sum(0)
            self._add_moments(Summary(len(rows), mean, spread, rows.min(0), rows.max(0), None))
            if self.sketch:
                self.sketch.add(rows.reshape(len(rows), -1))

    def absorb(self, other: "Summary") -> None:
        if other.count:
            self._add_moments(other)
            if self.sketch and other.sketch:
                self.sketch.absorb(other.sketch)
            else:
                self.sketch = None

    def figures(self) -> dict[str, np.ndarray]:
        # Rounding must not give a constant column a deviation to be divided by.
        is_constant = self.low == self.high
        figures = {
            "mean": np.where(is_constant, self.low, self.mean),
            "std": np.where(is_constant, 0.0, np.sqrt(self.spread / self.count)),
            "min": np.array(self.low),
            "max": np.array(self.high),
        }
        if self.sketch:
            q01, q99 = self.sketch.quantiles([0.01, 0.99])
            figures |= {
                "q01": q01.reshape(np.shape(self.mean)),
                "q99": q99.reshape(np.shape(self.mean)),
            }
        return figures

    def _add_moments(self, other: "Summary") -> None:
        total, shift = self.count + other.count, other.mean - self.mean
        self.spread = self.spread + other.spread + shift**2 * (self.count * other.count / total)
        self.mean = self.mean + shift * (other.count / total)
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.count = total
