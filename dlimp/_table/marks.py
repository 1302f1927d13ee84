"""The frames of a table that `where=` lets be drawn."""

from typing import Any

import numpy as np

from dlimp._base import trees
from dlimp._table.frame_table import FrameTable


class Marks:
    """Kept as runs of marked frames, of which an episode has only a few."""

    def __init__(self, table: FrameTable, key: Any, number: int) -> None:
        columns = {trees.join(column.path): column for column in table._columns}
        usable = [name for name, c in columns.items() if c.dtype == bool and not c.shape]
        if not isinstance(key, str) or key not in usable:
            raise ValueError(
                f"where must name a key with one bool for each frame, and the table has {usable}. "
                f"Got {key!r}. Add it with the table's map, as T.non_idle gives it."
            )
        flags = table._store.whole(columns[key].section, bool)
        edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
        if not len(edges):
            raise ValueError(
                f"where: {key!r} marks no frame of table {number}. Loosen what sets it, such as "
                "the threshold or min_run of T.non_idle, or leave that table out."
            )
        self.key, self._stops = key, edges[1::2]
        # How many frames are marked up to the end of each run.
        self._counts = np.cumsum(edges[1::2] - edges[::2])

    def __len__(self) -> int:
        return int(self._counts[-1])

    def rows(self, ranks: np.ndarray) -> np.ndarray:
        """The table's rows of the marked frames with these numbers."""
        runs = np.searchsorted(self._counts, ranks, "right")
        return self._stops[runs] - (self._counts[runs] - ranks)
