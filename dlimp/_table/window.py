"""Windows in time around many frames of a table, cut off at the ends of their episodes."""

import numpy as np

from dlimp._table.columns import Column
from dlimp._table.store import Store


class Window:
    """Most windows lie inside their episode, so only the others are worked out step by step."""

    def __init__(
        self, rows: np.ndarray, first: np.ndarray, last: np.ndarray, shifts: np.ndarray
    ) -> None:
        """`first` and `last` bound the steps that each of `rows` reaches without a gap."""
        self._rows, self._shifts = rows, shifts
        self._is_whole = (rows + shifts.min() >= first) & (rows + shifts.max() <= last)
        self._cut = np.flatnonzero(~self._is_whole)
        now, low, high = (self._as_column(values[self._cut]) for values in (rows, first, last))
        wanted = now + shifts
        self._nearest = np.minimum(np.maximum(wanted, low), high)
        self.inside = np.ones((len(rows), *shifts.shape), bool)
        self.inside[self._cut] = self._nearest == wanted

    def take(self, column: Column, store: Store) -> np.ndarray:
        """The column's values, with the nearest in place of those outside the episode."""
        shifts = self._shifts
        is_run = shifts.size > 1 and (np.diff(shifts) == 1).all()
        if not is_run or 2 * len(self._cut) >= len(self._rows):
            steps = self._as_column(self._rows) + shifts
            steps[self._cut] = self._nearest
            return column.take(store, steps)
        # Each is copied as one block. Those that are cut take a whole one's, and are overwritten.
        starts = np.where(self._is_whole, self._rows, self._rows[self._is_whole.argmax()])
        values = column.take(store, starts + shifts[0], run=shifts.size)
        values[self._cut] = column.take(store, self._nearest)
        return values

    def _as_column(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), *[1] * self._shifts.ndim)
